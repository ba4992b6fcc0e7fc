"""Takes back a step whose loss or update is bad, so that the run can get past it."""

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from controller.cluster.workers import Channel, Workers
from controller.compat import tf_private
from controller.engine.step.train_step import TrainStep, Update
from controller.errors import ConfigError
from controller.support import checks
from controller.types import Batch

_LEVEL_STEPS = 50  # The recent level is a mean over about this many good steps.


@dataclasses.dataclass(frozen=True)
class BadStepLimits:
    """The Experiment's settings for bad steps. It is false if neither is set.

    Attributes:
      max_bad_steps: How many bad steps a run may get past.
      spike_factor: A loss is bad if it is more than this many times the recent level.
    """

    max_bad_steps: int = 0
    spike_factor: float | None = None

    @classmethod
    def checked(cls, max_bad_steps: int, spike_factor: float | None) -> "BadStepLimits":
        """Returns the limits, or raises if a setting is not valid."""
        factor = checks.optional_positive("Experiment.spike_factor", spike_factor)
        if factor and factor <= 1:
            raise checks.reject("Experiment.spike_factor", spike_factor, "more than 1, or None")
        allowed = checks.integer("Experiment.max_bad_steps", max_bad_steps, minimum=0)
        return cls(max_bad_steps=allowed, spike_factor=factor)

    def __bool__(self) -> bool:
        return bool(self.max_bad_steps or self.spike_factor)


class BadStepGuard:
    """Undoes a bad step, and gives it a loss of NaN, which ends its loop.

    Attributes:
      variables: Its state, which goes into each checkpoint.
    """

    def __init__(self, limits: BadStepLimits, workers: Workers) -> None:
        self.limits = limits
        self._workers = workers
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._level = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        self._good_steps = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        self._loss = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        self.variables = {
            "bad_steps/count": self._count,
            "bad_steps/level": self._level,
            "bad_steps/good_steps": self._good_steps,
        }

    def around(
        self, update: Update, *, undone: Sequence[tf.Variable], finite: Sequence[tf.Variable]
    ) -> Update:
        """Returns an update that takes itself back if it turns out bad.

        Args:
          undone: The variables to put back.
          finite: The weights and slots that must stay finite. A bad gradient shows in them.
        """
        copies = [copy for variable in undone for copy in tf_private.copies_of(variable)]

        def guarded(batch: Batch) -> tf.Tensor:
            before = [copy.read_value() for copy in copies]
            own_loss = update(batch)
            loss = self._workers.total(own_loss, Channel.GUARDED_LOSS)
            self._loss.assign(loss)
            is_good = self._is_good(loss, finite)

            def undo() -> None:
                for copy, value in zip(copies, before, strict=True):
                    copy.assign(value)

            tf.cond(is_good, lambda: self._update_level(loss), undo)
            return tf.where(is_good, own_loss, math.nan)

        return guarded

    def begin_from(self, mean_loss: float) -> None:
        """Sets the recent level, if the checkpoint is from before the run had a guard."""
        if not float(self._good_steps) and mean_loss:
            self._level.assign(abs(mean_loss))
            self._good_steps.assign(_LEVEL_STEPS / 5)

    def count_bad_step(self) -> int:
        """Counts one more bad step, and returns how many the run has had."""
        return int(self._count.assign_add(1))

    def describe_fault(self) -> str:
        """Returns what was wrong with the step just taken."""
        loss = float(self._loss)
        level = float(self._level)
        factor = self.limits.spike_factor
        if not math.isfinite(loss):
            return "its loss was not finite"
        if factor and loss > factor * level > 0:
            return f"its loss was {loss:.4g}, where the recent level is {level:.4g}"
        return "its gradient or update was not finite"

    def _is_good(self, loss: tf.Tensor, finite: Sequence[tf.Variable]) -> tf.Tensor:
        # A value times zero is NaN unless it is finite, and a sum of zeros cannot overflow.
        zeros = [tf.reduce_sum(tf_private.copies_of(variable)[0] * 0) for variable in finite]
        total = tf.add_n([tf.cast(term, tf.float64) for term in (loss, *zeros)])
        is_good = tf.math.is_finite(total)
        if factor := self.limits.spike_factor:
            is_good &= (loss <= factor * self._level) | (self._level == 0)
        return is_good

    def _update_level(self, loss: tf.Tensor) -> None:
        count = tf.minimum(self._good_steps.assign_add(1), _LEVEL_STEPS)
        size = tf.abs(loss)
        factor = self.limits.spike_factor or math.inf
        # Nothing came before the first step, so only the second can show that it was a spike.
        began_with_spike = (count == 2) & (self._level > factor * size)
        count = tf.where(began_with_spike, tf.ones_like(count), count)
        self._level.assign_add((size - self._level) / count)


def for_step(step: TrainStep, limits: BadStepLimits, workers: Workers) -> BadStepGuard | None:
    """Returns a guard for the step, or None if no limit is set."""
    if limits.spike_factor and not step.gives_own_loss:
        raise ConfigError(
            "Experiment.spike_factor needs each batch's own loss, and a Keras model's train_step "
            "may return a running mean. Move that step into a Task.",
            setting="Experiment.spike_factor",
        )
    return BadStepGuard(limits, workers) if limits else None
