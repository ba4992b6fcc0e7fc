"""Reads the runs of earlier releases, so that the rest of the source knows only today's format.

Release 0.1 wrote format 1, and 0.2 wrote format 2. A run is upgraded in memory as it is read, and
nothing here changes a file. This package lies below `records`, so it works on plain JSON and text.

- `names` is the table of the gin configurables and hooks whose names have changed.
- `journal`, `checkpoint_state`, `stop`, `stored_config`, `timeline`, `events` and `comparison`
  each serve the module of `records` that has the same name.
- `format_2_fit` fills in what format 2 did not record of a call of `fit`.
- `format_1_tensors` renames the tensors of a checkpoint. It alone imports TensorFlow.
"""
