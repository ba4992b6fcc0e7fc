"""What happens between inner loops: one hook a file."""
