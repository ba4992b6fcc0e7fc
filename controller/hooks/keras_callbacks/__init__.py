"""Runs Keras callbacks, of either Keras library, as `fit` would.

`adapter.KerasCallbacks` is the one hook that holds them all. It also listens to the loop, and turns
its steps and evaluations into Keras's batches and epochs. `callback_states` saves and restores
each callback, so that it goes on after a restart, and `own_attributes` finds the state of a user's,
with `additions`, `attribute_reads`, `growth`, `private_values` and `script_variables`. `effects`
reads what a callback's code changes, and `renames` knows it under other names. `model_saves` and
`log_files` follow the files that it writes.
`missing_results` stands in for what no launch could give back to it.
`callback_optimizer` gives callbacks a `model.optimizer` whose rate they can set.
"""
