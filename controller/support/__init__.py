"""Files, locks, checks on settings, and signals. Nothing here needs TensorFlow."""
