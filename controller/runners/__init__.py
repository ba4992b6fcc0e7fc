"""The interfaces between the loop and whatever trains and evaluates for it.

`base` extends Orbit's trainer and evaluator with what the Controller needs, such as snapshots. The
engine implements them for a Task, and `loop.orbit_adapters` for a user's own Orbit classes.
`listener` is the interface through which Keras callbacks follow the loop and the evaluator.

Those implementations share two tools. `summaries` lets the `tf.summary` calls of a traced step
through on chosen steps, and `finite` finds weights that have diverged.
"""
