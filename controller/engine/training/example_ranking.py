"""Ranks a batch's examples by the loss and the gradient that each has by itself."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.engine import microbatches
from controller.engine.inputs.bad_input import Suspect
from controller.engine.rollback import Rollback
from controller.engine.step import model_metrics
from controller.engine.step.train_step import TrainStep
from controller.engine.tracer import Argument
from controller.policy import spikes
from controller.solver import steps, weighted
from controller.solver.gradients import without_repeats
from controller.support.messages import describe_failure
from controller.types import Batch, ConcreteFunction, Optimizer, Variable

_log = logging.getLogger("epicycle")

_COPIES = 2  # A step may squeeze a batch of one.

_Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


@dataclasses.dataclass(frozen=True)
class Example:
    """What the step gives for one example by itself.

    Attributes:
      gradient: The norm of its gradient.
      stands_out: Whether its loss or its gradient is far beyond those of the rest of its batch.
    """

    name: str
    loss: float
    gradient: float
    stands_out: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient)


class ExampleRanker:
    """Runs the Task's own step on copies of one example, and changes nothing.

    Batch norm only infers, or it would take an example's own oddness out of it.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        self._traced: dict[bytes, ConcreteFunction] = {}  # By the serialized spec of a batch.

    def rank(self, suspect: Suspect) -> list[Example]:
        """Returns the batch's examples, the worst first."""
        size = int(steps.count_examples(suspect.batch))
        try:
            losses, gradients = self._measure(suspect.batch, size, copies=_COPIES)
        except (ValueError, tf.errors.InvalidArgumentError):  # It takes one size of batch only.
            losses, gradients = self._measure(suspect.batch, size, copies=size)
        name_of = suspect.name_of_row or "row {} of the batch".format
        outliers = spikes.standing_out(losses) | spikes.standing_out(gradients)
        shares = np.maximum(_shares(losses), _shares(gradients))
        worst_first = sorted(range(size), key=lambda row: (row not in outliers, -shares[row]))
        return [
            Example(
                name=name_of(row),
                loss=losses[row],
                gradient=gradients[row],
                stands_out=row in outliers,
            )
            for row in worst_first
        ]

    def names(self, suspect: Suspect, wanted: Callable[[Example], bool]) -> list[str]:
        """Returns the names of the `wanted` examples, or none if all of several are wanted.

        They are for an error's message, so a failure here is logged and does not replace that.
        """
        try:
            ranked = self.rank(suspect)
        except Exception as error:
            _log.warning("Cannot try the examples one by one: %s", describe_failure(error))
            return []
        names = [example.name for example in ranked if wanted(example)]
        are_all_alike = len(names) == len(ranked) > 1
        return [] if are_all_alike else list(dict.fromkeys(names))

    def _measure(self, batch: Batch, size: int, copies: int) -> tuple[list[float], list[float]]:
        """Returns each example's loss, and the norm of each example's gradient."""
        argument = Argument.like(microbatches.take(batch, [0] * copies))
        key = tf_private.serialize_specs(argument.spec)
        if key not in self._traced:
            self._traced[key] = self._step.tracer.trace(self._trace, argument)
        function = self._traced[key]
        rollback = Rollback(function, zeroed=model_metrics.sums_of(self._step.accumulator.of_model))
        measured = []
        for row in range(size):
            with rollback.undoing():
                measured.append(function(microbatches.take(batch, [row] * copies)).numpy())
        losses, gradients = np.transpose(measured).tolist()
        return losses, gradients

    def _trace(self, batch: Batch) -> tf.Tensor:
        """Returns a vector of the batch's loss and the norm of its gradient."""
        step = self._step
        parts = step.parts
        squares = [tf.constant(0, tf.float64)]

        def measure(pairs: Iterable[tuple[_Gradient, Variable]], *_: object, **__: object) -> None:
            for gradient, _variable in pairs:
                if gradient is not None:
                    squares.append(_squared_norm(gradient))

        trainable = parts.trainable()
        norms = [
            path
            for path, layer in parts.layers.items()
            if isinstance(layer, keras_compat.BATCH_NORMS)
        ]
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
def _only_measuring(
    optimizers: Sequence[Optimizer], measure: Callable[..., None]
) -> Iterator[None]:
    """Has the optimizers hand their gradients to `measure`, in case the model applies them."""
    stand_ins = {
        "apply_gradients": measure,
        "apply": lambda gradients, *_, **__: measure((gradient, None) for gradient in gradients),
        "scale_loss": lambda loss: loss,
    }
    distinct = {id(optimizer): optimizer for optimizer in optimizers}.values()
    for optimizer in distinct:
        vars(optimizer).update(stand_ins)
    try:
        yield
    finally:
        for optimizer in distinct:
            for name in stand_ins:
                del vars(optimizer)[name]


def _squared_norm(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    gradient = without_repeats(gradient)
    values = getattr(gradient, "values", gradient)
    return tf.reduce_sum(tf.cast(values, tf.float64) ** 2)


def _shares(values: Sequence[float]) -> np.ndarray:
    """Returns each value's share of the finite total, or infinity for one that is not finite."""
    is_finite = np.isfinite(values)
    total = np.abs(values).sum(where=is_finite)
    return np.where(is_finite, np.divide(values, total or 1), np.inf)
