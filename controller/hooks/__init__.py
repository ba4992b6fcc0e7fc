"""What users subclass to run code between inner loops, and the hooks that they can bind.

`base` defines `Hook` and the `State` that it is given. `dispatch` names a run's hooks, calls them
and keeps their state. `hook_set` completes the user's list with the five built-in hooks, which
hold settings that the loop acts on: `summary`, `checkpoint`, `evaluation`, `early_stopping` and
`plateau`.

`action`, `profile` and `mlflow` (with `mlflow_mirror`) are ordinary hooks that a user may add.
`keras_callbacks` runs all of a run's Keras callbacks as one hook.

`steering` digests the hooks that can change training, so that a restart notices an edit. It reads
the bytecode of `__call__` and the `on_*` methods, inherited ones too, so an edit to those methods
in this package changes the digests that stored runs hold.
"""
