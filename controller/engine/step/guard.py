"""Takes back a step whose loss or update is bad, so that the run can get past it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from controller.cluster.workers import Line, Workers
from controller.compat import tf_private
from controller.engine.step.train_step import TrainStep
from controller.engine.training.graph_loop import Update
from controller.errors import ConfigError
from controller.support import checks

_LEVEL_STEPS = 50  # The recent level is a mean over about this many good steps.


@dataclasses.dataclass(frozen=True)
class BadStepLimits:
    max_bad_steps: int = 0
    spike_factor: float | None = None

    @classmethod
    def checked(cls, max_bad_steps: Any, spike_factor: Any) -> "BadStepLimits":
        factor = checks.optional_positive("Experiment.spike_factor", spike_factor)
        if factor and factor <= 1:
            raise checks.reject("Experiment.spike_factor", spike_factor, "more than 1, or None")
        return cls(checks.integer("Experiment.max_bad_steps", max_bad_steps, minimum=0), factor)

    def __bool__(self) -> bool:
        return bool(self.max_bad_steps or self.spike_factor)


class Guard:
    """A bad step ends its loop with a loss of NaN. `variables` go into each checkpoint."""

    def __init__(self, limits: BadStepLimits, workers: Workers) -> None:
        self.limits, self._workers = limits, workers
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._level, self._good_steps, self._loss = (
            tf.Variable(0.0, dtype=tf.float64, trainable=False) for _ in range(3)
        )
        self.variables = {
            "bad_steps/count": self._count,
            "bad_steps/level": self._level,
            "bad_steps/good_steps": self._good_steps,
        }

    def around(
        self, update: Update, undone: Sequence[tf.Variable], finite: Sequence[tf.Variable]
    ) -> Update:
        """A bad gradient shows in `finite`, the weights and slots."""
        copies = [copy for each in undone for copy in tf_private.copies_of(each)]

        def guarded(batch: Any) -> tf.Tensor:
            before = [each.read_value() for each in copies]
            loss = self._workers.total(own := update(batch), Line.GUARDED_LOSS)
            self._loss.assign(loss)
            zeros = [tf.reduce_sum(tf_private.copies_of(each)[0] * 0) for each in finite]
            probe = tf.add_n([tf.cast(each, tf.float64) for each in (loss, *zeros)])
            is_good = tf.math.is_finite(probe)
            if factor := self.limits.spike_factor:
                is_good &= (loss <= factor * self._level) | (self._level == 0)

            def undo() -> None:
                for copy, value in zip(copies, before, strict=True):
                    copy.assign(value)

            tf.cond(is_good, lambda: self._follow(loss), undo)
            return tf.where(is_good, own, math.nan)

        return guarded

    def begin_from(self, mean_loss: float) -> None:
        """For a checkpoint from before there was a guard."""
        if not float(self._good_steps) and mean_loss:
            self._level.assign(abs(mean_loss))
            self._good_steps.assign(_LEVEL_STEPS / 5)

    def count_bad_step(self) -> int:
        """Returns how many the run has had."""
        return int(self._count.assign_add(1))

    def describe_fault(self) -> str:
        """That of the step just taken."""
        loss, level, factor = float(self._loss), float(self._level), self.limits.spike_factor
        if not math.isfinite(loss):
            return "its loss was not finite"
        if factor and loss > factor * level > 0:
            return f"its loss was {loss:.4g}, where the recent level is {level:.4g}"
        return "its gradient or update was not finite"

    def _follow(self, loss: tf.Tensor) -> None:
        count = tf.minimum(self._good_steps.assign_add(1), _LEVEL_STEPS)
        size, factor = tf.abs(loss), self.limits.spike_factor or math.inf
        # Nothing came before the first step, so only the second can show that it was a spike.
        count = tf.where((count == 2) & (self._level > factor * size), tf.ones_like(count), count)
        self._level.assign_add((size - self._level) / count)


def for_step(step: TrainStep, limits: BadStepLimits, workers: Workers) -> Guard | None:
    if limits.spike_factor and not step.gives_own_loss:
        raise ConfigError(
            "Experiment.spike_factor needs each batch's own loss, and a Keras model's train_step "
            "may return a running mean. Move that step into a Task.",
            setting="Experiment.spike_factor",
        )
    return Guard(limits, workers) if limits else None
