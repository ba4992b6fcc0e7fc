"""Writes, finds, keeps and reads checkpoints.

A checkpoint is TensorFlow's own files of `tensors`, and a JSON `manifest` that commits them.

- `store` saves and deletes the checkpoints of one directory, so that a crash leaves it usable.
- `frozen_weights` writes a checkpoint that links to an earlier one's file of unchanged tensors.
- `shared_files` sees to it that there are two independent copies of such a file.
- `nests` encodes Python values and arrays as JSON, for the state that a manifest holds.
- `positions` keeps the positions of tf.data pipelines apart, in private stores of their own.
- `warm_start` chooses which weights a new run takes from another run's checkpoint.
- `standalone` offers the store to users who write their own loop.

Of these modules, only `manifest` and `shared_files` can be imported without TensorFlow.
"""
