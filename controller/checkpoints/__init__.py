"""Writing, finding, keeping and reading checkpoints."""
