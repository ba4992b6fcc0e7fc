"""Each split's folder, which holds its metrics twice, so that either copy can mend the other.

- `metrics` defines a `Row`, and the file metrics.jsonl, which has a row on each line.
- `events` has the same rows as TensorBoard's events.
- `split_log` writes both, and cuts them back when a run resumes from an earlier step.
- `curves` reads a split's rows, and takes those that are lost from the events.
"""
