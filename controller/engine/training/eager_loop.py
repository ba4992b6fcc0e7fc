"""The inner loop for a step that runs eagerly, which takes each step on the caller's thread."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import eager_private, keras_compat, keras_private
from controller.compat.variables import OPTIMIZERS, handles_of
from controller.engine.eager import python_state
from controller.engine.inputs.reader import TrainingReader
from controller.engine.parts import ModelParts
from controller.engine.step.train_step import TrainStep, Update
from controller.engine.training.graph_loop import LoopResult
from controller.errors import ConfigError
from controller.types import Batch


class EagerLoop:
    """An inner loop in Python. It ends early on a NaN loss, or on `is_halted`.

    Only the batches are read on another thread, so that a stop can leave a read that hangs.

    Args:
      update: Takes one step on a batch, and returns the loss.
    """

    def __init__(
        self, *, update: Update, step: TrainStep, reader: TrainingReader, is_halted: tf.Variable
    ) -> None:
        self._update = update
        self._step = step
        self._reader = reader
        self._is_halted = is_halted
        read = tf.function(lambda *arguments: reader.read(*arguments), autograph=False)
        self._read = read.get_concrete_function(reader.iterator, tf.TensorSpec([], tf.int64))

    def __call__(self, num_steps: int) -> LoopResult:
        """Takes up to `num_steps` steps. It raises Abandoned if a stop comes while input hangs."""
        first = int(self._step.count)
        losses = []
        for step in range(first + 1, first + num_steps + 1):
            loss = self._take_step(step, self._batch_for(step))
            losses.append(loss)
            if not math.isfinite(loss) or self._is_halted or self._reader.pauses_after(step):
                break
        rates = {name: float(rate) for name, rate in self._step.rates_and_scales().items()}
        return LoopResult(
            first=first,
            last=first + len(losses),
            loss=losses[-1] if losses else 0.0,
            losses=np.array(losses, np.float64),
            rates=rates,
        )

    def _batch_for(self, step: int) -> Batch:
        reader = self._reader
        read = functools.partial(self._read, reader.iterator, tf.constant(step - 1, tf.int64))
        batch = reader.wait.finish_read(reader.wait.start_read(read), can_be_abandoned=True)
        reader.remember(batch)
        return batch

    def _take_step(self, step: int, batch: Batch) -> float:
        for optimizer in self._step.optimizers:
            for part in keras_compat.parts_of(optimizer):
                eager_private.align_nadam(part)
        with _noting_new_variables() as made:
            loss = float(self._update(batch))
        alive = [variable for reference in made if (variable := reference()) is not None]
        if alive:
            self._require_none_kept(alive, step)
        return loss

    def _require_none_kept(self, made: list[tf.Variable], step: int) -> None:
        """Refuses a variable that outlasts the step which made it, since no checkpoint has it."""
        parts = ModelParts(self._step.parts.model, self._step.parts.task)
        kept = [*parts.variables.values(), *python_state.outer_variables(parts).values()]
        for optimizer in [*self._step.optimizers, *parts.optimizers.values()]:
            if isinstance(optimizer, OPTIMIZERS):
                kept += keras_private.optimizer_variables(optimizer)
        handles = handles_of(kept)
        for variable in made:
            if id(variable.handle) in handles:
                raise ConfigError(
                    f"Step {step} made the variable {variable.name}, which no checkpoint would "
                    "hold. Make every variable before training: call each layer once, and call "
                    "build(variables) on an optimizer that not every step applies."
                )


@contextlib.contextmanager
def _noting_new_variables() -> Iterator[list[weakref.ref[tf.Variable]]]:
    """Yields a list that gains a weak reference to each variable that is made in the block."""
    made = []

    def note(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        variable = create(**options)
        made.append(weakref.ref(variable))
        return variable

    with tf.variable_creator_scope(note):
        yield made
