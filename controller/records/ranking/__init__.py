"""Ranks a run's checkpoints by their scores, to decide which stay and which one a job uses.

- `scores` gathers the evaluations in the logs, and `measures` decides which of them compete.
- `best` is best.json, which lists the checkpoints that are kept for their scores.
- `claim` keeps the checkpoints that a separate evaluator has yet to score.
- `selection` finds the checkpoint that a user means by best, latest or a step.
"""
