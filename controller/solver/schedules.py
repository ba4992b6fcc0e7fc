"""Learning rate schedules."""

import dataclasses
import math

import tensorflow as tf

POLICIES = ("poly", "cosine", "constant")


@dataclasses.dataclass(frozen=True)
class Schedule:
    policy: str
    base: float
    total_steps: int
    power: float
    end: float

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        """The rate for the update that follows `step` earlier ones."""
        # float32 cannot tell steps apart beyond 2^24.
        progress = tf.minimum(tf.cast(step, tf.float64) / self.total_steps, 1.0)
        if self.policy == "poly":
            rate = (self.base - self.end) * (1 - progress) ** self.power + self.end
        elif self.policy == "cosine":
            rate = self.base * (1 + tf.cos(math.pi * progress)) / 2
        else:
            rate = tf.constant(self.base, tf.float64)
        return tf.cast(rate, tf.float32)
