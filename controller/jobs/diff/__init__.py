"""Says why two runs differ: `--mode=diff`.

- `diffing` puts the report together.
- `run_records` reads what a run has on record, and `differences` lists where two such differ.
- `parting` finds the first step at which the weights part. It has each run replayed by `passes`,
  in this process or, through `processes`, in one with that run's own threads and code.
- `causes` says what differed first in that step. `batch_rows` names the examples, and `closeness`
  tells rounding from a real difference.
"""
