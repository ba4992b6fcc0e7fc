"""Learning rate schedules. Each gives the rate for the update that follows `step` others."""

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf

POLICIES = ("poly", "cosine", "constant", "wsd")

Schedule = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Decay:
    """Lowers the rate over the run, by one of the `POLICIES`.

    Attributes:
      base: The first rate.
      power, end: The exponent and the last rate of "poly".
      decay_steps: How many steps at the end of the run "wsd" (warm-up, stable, decay) decays over.
    """

    policy: str
    base: float
    total_steps: int
    power: float
    end: float
    decay_steps: int = 0

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        # float32 cannot tell steps apart beyond 2^24.
        progress = tf.minimum(tf.cast(step, tf.float64) / self.total_steps, 1.0)
        if self.policy == "poly":
            return (self.base - self.end) * (1 - progress) ** self.power + self.end
        if self.policy == "cosine":
            return self.base * (1 + tf.cos(math.pi * progress)) / 2
        if self.policy == "wsd":
            steps_left = tf.cast(self.total_steps - step, tf.float64)
            return self.base * tf.clip_by_value(steps_left / self.decay_steps, 0, 1)
        return tf.constant(self.base, tf.float64)


@dataclasses.dataclass(frozen=True)
class WarmedUp:
    """Climbs from 0 towards the decay's first rate, then follows the decay, unshifted."""

    decay: Schedule
    warmup_steps: int

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.int64)
        rate = tf.cast(self.decay(step), tf.float32)
        if not self.warmup_steps:
            return rate
        base = tf.cast(self.decay(tf.zeros_like(step)), tf.float32)
        climbing = base * tf.cast(step / self.warmup_steps, tf.float32)
        return tf.where(step < self.warmup_steps, climbing, rate)
