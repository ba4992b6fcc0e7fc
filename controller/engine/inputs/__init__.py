"""Turns what `build_inputs` returns into batches for the loops, and keeps track of that data.

`kinds` wraps the returned value in an `Input` (see `base`), which makes a `reader` for training or
for one pass. The loops know only readers. Each kind of input is one module:

- `sources` reads Epicycle's own sources, whose position is just the step.
- `pipelines` reads tf.data. `dataset_position` and `recent_position` save where it has got to, and
  `rereading` finds that place again where they cannot.
- `py_datasets` reads Keras's PyDataset, which `seeded_batches` makes repeatable.

Readers share `blocks`, which stacks batches for XLA, and `input_wait`, which lets a stop leave a
read that hangs. `epoch` measures a pass, and `sharding` sees whether workers read the same data.
`data_record` and `leaks` compare the data with a checkpoint's. `bad_input` and `read_errors`
explain a failure that the data caused.
"""
