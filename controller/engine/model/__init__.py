"""Builds a Task's model, and gives it its values: those of step 0, or a checkpoint's.

`builder` calls the Task's build methods, and `built_model` holds what they made. Then either
`starting` initializes and warm-starts it, or `loader` loads a checkpoint. Both return an `origin`.

- `training_state` names every tensor of a checkpoint, and `trainer_record` holds the rest.
- `scored_weights` puts moving averages, or a mean of checkpoints, in place of the weights.
- `adaptation` makes a checkpoint's vocabularies and statistics win over freshly adapted ones.
- `leftovers` refuses a load that would lose the value of a renamed variable.
- `probe` records the model's outputs for inputs from `made_up`, and checks them at each load.
- `computations`, `initial_weights` and `outlying` give the digests that show a later edit.
  `initial_kernels`, `recent_seeds` and `numpy_draws` leave out what a script drew with no seed.
"""
