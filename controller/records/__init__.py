"""The files of a run directory other than its checkpoints. Reading them needs no TensorFlow.

A launch writes through one `directory.RunDirectory`, which keeps these in agreement:

- `journal` is run.json: how the run stands. `timesheet` keeps it current, `stop` is the early stop
  in it, and `lost_journal` rebuilds it.
- `config` is the format of config.gin, and `stored_config` decides which text a run has.
- `timeline` holds what shaped the weights at each step, so that steps can be replayed.
- `logs` has each split's metrics, and `ranking` finds the best checkpoints from them.
- `checkpoint_state` and `provenance` are what a checkpoint holds beside its tensors.

`status` and `comparison` report on runs. `fork`, `replays`, `acceptance` and `sweep_folder` keep
the files of those features. What earlier releases wrote is read with `controller.migration`.
"""
