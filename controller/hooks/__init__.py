"""What users subclass to run code between inner loops, and the hooks that they can bind."""
