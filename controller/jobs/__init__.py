"""The work behind each `--mode`, one module to a mode. `controller.api` calls them.

- `train` builds an Experiment's trainer and Controller, and runs them. `provenance` describes
  that launch, and finds what has been edited since its checkpoint.
- `evaluate` scores saved checkpoints once, and `continuous_eval` as a trainer writes them.
- `predict` writes a model's outputs, through `tables`, and `export` writes the model itself.
- `plan` says what training would do, and `tune` suggests settings for it. Its trials, like a
  sweep's, run in forked `children`.
- `replay` rebuilds a past step, and `blame` finds where a run went wrong. Both have a `replayer`
  take the steps again, as the `run_history` records them.
- `inspection` says what each layer was doing at a past step, and `diff` why two runs differ. Both
  replay too, and look inside a step through `measuring`.

`destination` puts the output of any of them in place. This file imports nothing, so that the API
can use `tables` and `export.formats` without loading TensorFlow.
"""
