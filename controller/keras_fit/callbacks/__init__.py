"""Calls a `fit`'s callbacks as Keras would, and keeps what they make.

`sequence` makes the calls in Keras's order. `history` adds the History, and gives callbacks their
results after a restart. `callback_files` keeps the files that they write, and `backups` fits
`BackupAndRestore` in beside the run's own checkpoints.
"""
