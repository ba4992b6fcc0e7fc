"""Writes a checkpoint's model in a form that other programs can load, and proves what it wrote.

`formats` lists the formats. Each has a module with a function `write`, which is imported only when
it is used: `saved_model`, `keras_file`, `trained_weights`, and those in `converters`. `write` loads
the export again, and returns it as a `runtime.Runtime`.

`exporting` does all that the formats share:

- `preprocessing` looks for layers that are outside the model.
- `portable` has the model compute as any CPU can.
- `proof` runs the export on the validation split. `agreement` compares its outputs with those of
  the `model_call`, and `scoring` puts them through the Task's own losses and metrics.
- `export_note` records the result, and `report` prints it.

`export_shapes` finds which input sizes a signature can leave open.

This file imports nothing, so that the command line can list the formats without TensorFlow.
"""
