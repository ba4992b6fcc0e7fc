"""Runs a Task on TensorFlow. `controller.loop` decides when to train, save and evaluate.

- `inputs` turns whatever `build_inputs` returns into a reader of batches.
- `model` builds the model, starts or restores it, and says what a checkpoint holds.
- `step` traces the Task's `train_step` or `validation_step` for one batch.
- `kernels` gives that step quicker ops than Keras and TensorFlow would.
- `training` has the Orbit trainer, whose inner loop runs that step on a reader's batches.
- `evaluation` has the Orbit evaluator, which does so for a pass over a split, and the predictor.
- `eager` stands in for the traces, in a run whose steps are to have no graph.

They share the modules beside this one. `parts` gives each variable and layer its key,
`microbatches` cuts a batch, `rollback` undoes what a traced function writes, and `checksums`
compares values. A `tracer` turns a step into a graph. `multi_worker` stands above them all, and
keeps several workers in step.
"""
