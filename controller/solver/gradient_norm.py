"""The curve of `Solver.log_gradient_norm`."""

from typing import Any

import tensorflow as tf

from controller.solver.gradients import without_repeats


class GradientNorm:
    """The mean over the updates since `reset`, without those that float16 skips."""

    def __init__(self) -> None:
        self.sums = tf.Variable([0, 0], dtype=tf.float64, trainable=False)

    def add(self, gradients: list[Any]) -> None:
        """Takes each replica's share of the gradients."""
        context = tf.distribute.get_replica_context()
        whole = map(without_repeats, context.all_reduce("SUM", gradients))
        norms = [tf.cast(tf.linalg.global_norm([each]), tf.float64) for each in whole]
        norm = tf.norm(tf.stack(norms))
        self.sums.assign_add(tf.where(tf.math.is_finite(norm), tf.stack([norm, 1]), 0))

    def result(self) -> float | None:
        total, count = self.sums.numpy().tolist()
        return total / count if count else None

    def reset(self) -> None:
        self.sums.assign(tf.zeros_like(self.sums))
