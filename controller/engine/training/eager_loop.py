"""The inner loop for a step that runs eagerly, which takes each step on the caller's thread."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from controller.compat import eager_private, keras_compat, optimizers_private
from controller.compat.variables import OPTIMIZERS, handles_of
from controller.engine.eager import python_state
from controller.engine.parts import ModelParts
from controller.engine.training.python_loop import PythonLoop
from controller.errors import ConfigError
from controller.types import Batch


class EagerLoop(PythonLoop):
    """A loop in Python that also checks what each step has made, since no trace has shown that."""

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
                kept += optimizers_private.optimizer_variables(optimizer)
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
