"""The Orbit trainer for a Task, which runs a traced step in an inner loop.

Begin with `trainer`. Its `TaskTrainer` asks `xla_choice` how to run the step, and `loop_choice` for
a loop over that: `graph_loop` on a CPU or a TPU, and `device_loop` on GPUs. Either loop keeps each
step's loss in `recent_losses`. A step that is heavy on a CPU needs no loop in its graph, and is
taken by `python_loop`. One that has no graph at all is taken by `eager_loop`.

- When a loop goes wrong, `faults` says why. It finds the step with `divergence`, and the examples
  with `example_ranking`.
- `conditions` and `op_threads` record what else the last bits of a run depend on.
- `step_checks` looks over the traced step. With `tpu` it refuses what a TPU cannot run, and with
  `deterministic_ops` what a GPU cannot repeat.
- `traced_constants` finds changes that come too late for the traced step, and `reuse` state that
  carries over from an earlier run in the process.
"""
