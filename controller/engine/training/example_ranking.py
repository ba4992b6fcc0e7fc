"""Ranks a batch's examples by the loss and the gradient that each has by itself."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.engine import microbatches
from controller.engine.inputs.bad_input import Suspect
from controller.engine.rollback import Rollback
from controller.engine.step import model_metrics
from controller.engine.step.train_step import TrainStep
from controller.policy import spikes
from controller.solver import steps, weighted
from controller.solver.gradients import without_repeats
from controller.support.messages import describe_failure

_log = logging.getLogger("epicycle")

_COPIES = 2  # A step may squeeze a batch of one.


@dataclasses.dataclass(frozen=True)
class Example:
    name: str
    loss: float
    gradient: float  # Its norm.
    stands_out: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient)


class Examiner:
    """Runs the Task's own step on copies of one example, and changes nothing.

    Batch norm only infers, or it would take an example's own oddness out of it.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step, self._function = step, tf.function(self._trace, autograph=False)

    def rank(self, suspect: Suspect) -> list[Example]:
        size = int(steps.count_examples(suspect.batch))
        try:
            losses, gradients = self._measure(suspect.batch, size, _COPIES)
        except (ValueError, tf.errors.InvalidArgumentError):  # It takes one size of batch only.
            losses, gradients = self._measure(suspect.batch, size, size)
        name = suspect.name_of_row or "row {} of the batch".format
        odd = spikes.standing_out(losses) | spikes.standing_out(gradients)
        shares = np.maximum(_shares(losses), _shares(gradients))
        return [
            Example(name(row), losses[row], gradients[row], row in odd)
            for row in sorted(range(size), key=lambda row: (row not in odd, -shares[row]))
        ]

    def names(self, suspect: Suspect, wanted: Callable[[Example], bool]) -> list[str]:
        """For a message, which a failure here must not replace. It names none if all are alike."""
        try:
            ranked = self.rank(suspect)
        except Exception as error:
            _log.warning("Cannot try the examples one by one: %s", describe_failure(error))
            return []
        found = [each.name for each in ranked if wanted(each)]
        return list(dict.fromkeys(found)) if len(found) < max(len(ranked), 2) else []

    def _measure(self, batch: Any, size: int, copies: int) -> tuple[list[float], list[float]]:
        step = self._step
        function = self._function.get_concrete_function(
            microbatches.spec_of(microbatches.take(batch, [0] * copies))
        )
        rollback, found = (
            Rollback(function, zeroed=model_metrics.sums_of(step.accumulator.of_model)),
            [],
        )
        for row in range(size):
            with rollback.undoing():
                found.append(function(microbatches.take(batch, [row] * copies)).numpy())
        losses, gradients = np.transpose(found).tolist()
        return losses, gradients

    def _trace(self, batch: Any) -> tf.Tensor:
        step, parts, squares = self._step, self._step.parts, [tf.constant(0, tf.float64)]

        def measure(pairs: Iterable[tuple[Any, Any]], *_: Any, **__: Any) -> None:
            for gradient in (without_repeats(each) for each, _ in pairs if each is not None):
                values = getattr(gradient, "values", gradient)
                squares.append(tf.reduce_sum(tf.cast(values, tf.float64) ** 2))

        trainable = parts.trainable()
        norms = [k for k, v in parts.layers.items() if isinstance(v, keras_compat.BATCH_NORMS)]
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(parts.set_trainable, trainable)
            parts.set_trainable(dict.fromkeys(norms, False))
            cleanup.enter_context(_only_measuring(step.optimizers, measure))
            cleanup.enter_context(tf.summary.record_if(False))
            cleanup.enter_context(weighted.collecting())
            train_step = tf_private.with_autograph(parts.task.train_step)
            logs = train_step(batch, parts.model, step.optimizer_that_only_calls(measure))
        names = ["loss"] if "loss" in logs else [name for name in logs if "loss" in name]
        loss = sum(tf.reduce_sum(tf.cast(logs[name], tf.float64)) for name in names)
        return tf.stack([tf.cast(loss, tf.float64), tf.sqrt(tf.add_n(squares))])


@contextlib.contextmanager
def _only_measuring(optimizers: Sequence[Any], measure: Callable[..., None]) -> Iterator[None]:
    """For those that a model applies itself."""
    stand_ins = {
        "apply_gradients": measure,
        "apply": lambda gradients, *_, **__: measure((each, None) for each in gradients),
        "scale_loss": lambda loss: loss,
    }
    distinct = {id(each): each for each in optimizers}.values()
    for each in distinct:
        vars(each).update(stand_ins)
    try:
        yield
    finally:
        for each in distinct:
            for name in stand_ins:
                del vars(each)[name]


def _shares(values: Sequence[float]) -> np.ndarray:
    is_finite = np.isfinite(values)
    total = np.abs(values).sum(where=is_finite)
    return np.where(is_finite, np.divide(values, total or 1), np.inf)
