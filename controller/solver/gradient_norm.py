"""Measures the norm of the gradients, for `Solver.log_gradient_norm`."""

import tensorflow as tf

from controller.solver.gradients import Gradient, without_repeats


class GradientNorm:
    """Averages the global norm over the updates since `reset`, except those that float16 skips.

    Attributes:
      sums: The sum of the norms, and their count.
    """

    def __init__(self) -> None:
        self.sums = tf.Variable([0, 0], dtype=tf.float64, trainable=False)

    def add(self, gradients: list[Gradient]) -> None:
        """Adds one update. Each replica calls it with its share of the gradients."""
        context = tf.distribute.get_replica_context()
        norms = []
        for gradient in context.all_reduce("SUM", gradients):
            norm = tf.linalg.global_norm([without_repeats(gradient)])
            norms.append(tf.cast(norm, tf.float64))
        global_norm = tf.norm(tf.stack(norms))
        is_finite = tf.math.is_finite(global_norm)
        self.sums.assign_add(tf.where(is_finite, tf.stack([global_norm, 1]), 0))

    def result(self) -> float | None:
        """Returns the mean norm, or None if there has been no update."""
        total, count = self.sums.numpy().tolist()
        return total / count if count else None

    def reset(self) -> None:
        self.sums.assign(tf.zeros_like(self.sums))
