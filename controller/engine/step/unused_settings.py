"""Warns of what Keras's `fit` would take from a model, and a Task's steps leave unused."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

import keras
import tf_keras

from controller.compat import keras_private, tf_private
from controller.compat.variables import MODELS, handles_of
from controller.task import Task, overrides
from controller.types import ConcreteFunction, Model

_log = logging.getLogger("epicycle")

_TRAINING_METHODS = ("train_step", "compute_loss", "compute_metrics")


class UnusedSettings:
    """Notes which of the model's methods a trace calls, to warn of what it passes over."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._called: set[str] = set()
        self._is_compiled = isinstance(model, MODELS) and keras_private.is_compiled(model)
        self._overridden = _overridden_methods(model)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the calls of the model's methods within the block, which traces the step."""
        attributes = vars(self._model)
        watched = _TRAINING_METHODS if self._overridden or self._is_compiled else ()
        with contextlib.ExitStack() as cleanup:
            for name in watched:
                if name in attributes:
                    cleanup.callback(attributes.update, {name: attributes[name]})
                else:
                    cleanup.callback(attributes.pop, name)
                attributes[name] = self._noting(name, getattr(self._model, name))
            yield

    def warn(self, task: Task, step: ConcreteFunction) -> None:
        """Warns of the model's own methods and compiled settings that the Task does not use."""
        unused = [f"own {name}" for name in self._unused_methods(task)]
        unused += [f"compiled {name}" for name in self._unused_compiled(step)]
        if not unused:
            return
        *others, last = unused
        _log.warning(
            "%s does not use the model's %s. To train as fit would, return "
            "model.train_step(inputs) from the Task's train_step, model.test_step(inputs) "
            "from its validation_step, and model.optimizer from its build_optimizer.",
            type(task).__name__,
            f"{', '.join(others)} or {last}" if others else last,
        )

    def _unused_methods(self, task: Task) -> Iterator[str]:
        for name in _TRAINING_METHODS:
            if name in self._overridden and name not in self._called:
                yield name
        is_evaluated_by_default = task.eval_splits and not overrides(task, "validation_step")
        if "test_step" in self._overridden and is_evaluated_by_default:
            yield "test_step"

    def _unused_compiled(self, step: ConcreteFunction) -> Iterator[str]:
        if not self._is_compiled or "train_step" in self._called:
            return
        model = self._model
        used = handles_of(tf_private.variables_used_by(step))
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and used.isdisjoint(handles_of([optimizer.iterations])):
            yield "optimizer"
        if getattr(model, "loss", None) and "compute_loss" not in self._called:
            yield "loss"
        if keras_private.has_compiled_metrics(model) and "compute_metrics" not in self._called:
            yield "metrics"

    def _noting(self, name: str, method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            self._called.add(name)
            return method(*args, **kwargs)

        return call


def _overridden_methods(model: Model) -> set[str]:
    """Returns the names of the methods for `fit` that the model or its class has replaced."""
    if not isinstance(model, MODELS):
        return set()
    base = keras.Model if isinstance(model, keras.Model) else tf_keras.Model
    return {
        name
        for name in (*_TRAINING_METHODS, "test_step")
        if name in vars(model) or getattr(type(model), name) is not getattr(base, name)
    }
