"""Traces one step of training or evaluation around a Task's own function.

Begin with `train_step`, which cuts a batch into microbatches and calls the Task on each.
`task_step` gives it an ordinary Task's optimizers, `validation_step` is its counterpart for
evaluation, and `factory` makes both steps, so that another kind of Task can bring its own.
The engine's `tracer` turns either into a graph.

- Metrics: `metric_accumulator` adds up the logs, with `metric_updates` for the Task's metrics and
  `model_metrics` for the model's. `merging` tells whether the sums of several devices add up.
- Freezing: `freezing` applies `Solver.freeze`, `first_steps` says when each variable began to
  train, and `optimizer_state` keys the slots so that freezing moves none.
- XLA: `compilation` says whether a step suits it. `multi_step`, `compiled_gradients` and
  `vectorising` compile many steps in one call, a part of a step, and a quicker update.
- Around each step: `ema` averages the weights, and `guard` takes back a bad step.
- `ignored_settings` finds what the config asks for and the step does not do, which a run refuses.
  `unused_settings` warns of what the model was compiled with, where the Task has its own.
"""
