"""The training loop. It drives any Orbit trainer, and knows nothing of Tasks or models.

`controller.Controller` resumes from the newest checkpoint, opens the run directory and starts the
`outer_loop`. That has the trainer run an inner loop up to the next step at which anything is due,
and there, at the boundary, it calls these parts:

- `summariser` writes the training curves, `saver` the checkpoints, and `scoring` the evaluations.
- `patience` judges early stopping, and `rate` adjusts the learning rate.
- `timeline_recorder` records what a replay needs, and `testing` scores the test splits at the end.

`progress` is how far the loop has come. `launch` owns the stop token and all that must be closed,
and its `watchdog` notices a stall. `edits` describes what has changed since the checkpoint, and
`orbit_adapters` fits a hand-written trainer or evaluator to the loop.
"""
