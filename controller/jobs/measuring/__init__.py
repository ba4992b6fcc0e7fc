"""Looks inside one step of a replay, for `inspection` and `diff`.

The replay takes each step with the run's own graph, so its bits are the run's. To measure a step,
the variables are put back, a second graph rehearses it on the same batch, and all is undone.

- `meter` does that, and returns a `StepRecord`, which `record` defines.
- `outputs` and `gradients` add the ops by which the second graph shows its values.
- `layers` names the layers, and finds the weights of each. `batches` names the parts of a batch.
"""
