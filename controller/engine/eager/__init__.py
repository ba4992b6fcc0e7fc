"""Runs a Task's steps without a graph, for `Experiment.eager` and Keras's `run_eagerly`.

The rest of the engine learns what a step does from its trace. Here one call of the step, which
`trials` watches and undoes, takes the place of that. Begin with `tracer`, which makes an
`EagerFunction` of such a trial, in `function`. That calls the user's code as it is, and has a graph
that only shows which variables it uses. `engine.training.eager_loop` takes the steps.

- `places` finds the attributes and globals that a step uses, and `marks` undoes changes to them.
- `counters` saves the numbers in those places, and `generator_states` the random generators.
  `python_state` saves the variables that are there, and warns of the rest.
- `draws` has `tf.random` draw from the run's generator, as it does in a trace.
- `digests` tells an edited step by its Python, since no graph shows what it computes.
- `probe` and `predictor` are the eager kinds of the Probe and the Predictor.
"""
