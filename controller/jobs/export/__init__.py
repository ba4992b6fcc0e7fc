"""Writes a checkpoint's model in a form that other programs can load.

`formats` lists the formats, and imports a format's module only when it is used. Each such module,
`saved_model` or `keras_file`, has a function `export(scored, directory, output)`. `export_shapes`
finds which input sizes a signature can leave open, `preprocessing` refuses a model without the
layers that prepare its inputs, and `export_note` writes into each export whether its model was
scored.

This file imports nothing, so that the command line can list the formats without TensorFlow.
"""
