"""`controller.fit`, which is Keras's `Model.fit` on a run directory, and `KerasTask`.

A `KerasTask` (`keras_task`) trains a compiled model by its own `train_step` (`step`), on any data
that Keras takes (`inputs`, `readers`). It also works in an ordinary Experiment.

`fitting.fit` checks its `arguments` and hands them to a `FitCall` (`call`). A script may call `fit`
several times, and may be run again, so `matching` first decides whether this call is a new one, an
unfinished one or a finished one. It goes by the `call_records` in the run's checkpoints, and by
what this process remembers (`script_calls`, `attempts`). Then `planning` decides what is left to
train, and from which weights. The call loads or trains through a `FitExperiment` (`experiment`),
whose `trainer` works on the script's own model. Its `epochs` follow the data as Keras's do, and its
`callbacks` keep the History. `fit` returns that History, with a `FitRun` (`run`).

A model's own `fit`, `evaluate` and `predict` run around all this (`overrides`). A model that was
made in a strategy's scope trains on its replicas and workers (`replicated`). The `FitRun` takes
the call's steps again, and a call can be a fork of another (`replaying`).

Importing this package or `fitting` does not load TensorFlow.
"""
