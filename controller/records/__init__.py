"""The files of a run directory other than its checkpoints."""
