"""Turns a model's outputs into a loss, and that loss into an update of the weights.

`solver.Solver` holds the user's settings, and `steps` has the default steps that apply them.

From outputs to a loss: `losses` reduces each named loss to a scalar and sums them. It computes
those of `comparisons` itself, and takes the mean by the rule in `weighted`. `masks` decides which
Keras mask applies to a loss, with the help of `positions`.

From a loss to an update: `optimizers` builds a Keras optimizer on one of the `schedules`. A step is
given an `updater.Updater` in its place, which accumulates, decays and clips the `gradients`, and
keeps the `loss_scale` and the `gradient_norm`. While a step is traced, `rate_multiplier` and
`late_start` adjust the optimizer. `sparse_updates` makes the updates of embeddings faster.

`keras_names` lets a gin file name Keras's own optimizers and schedules.
"""
