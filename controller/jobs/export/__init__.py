"""Writes a checkpoint's model in a form that other programs can load.

`formats` lists the formats. Each has a module with a function `write`, such as `saved_model`, which
is imported only when it is used. `exporting` does all that the formats share. With `preprocessing`
it warns of layers that are outside the model, and with `export_note` it records
whether the model was scored. `export_shapes` finds which input sizes a signature can leave open.

This file imports nothing, so that the command line can list the formats without TensorFlow.
"""
