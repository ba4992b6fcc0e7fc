"""Warns of what Keras's `fit` would take from a model, and a Task's steps leave unused."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import keras
import tf_keras

from controller.compat import keras_private, tf_private
from controller.compat.variables import MODELS, handles_of
from controller.task import Task, overrides

_log = logging.getLogger("epicycle")

_METHODS = ("train_step", "compute_loss", "compute_metrics")


class UnusedSettings:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._called: set[str] = set()
        self._is_compiled = isinstance(model, MODELS) and keras_private.is_compiled(model)
        base = keras.Model if isinstance(model, keras.Model) else tf_keras.Model
        self._overridden = [
            name
            for name in (*_METHODS, "test_step")
            if isinstance(model, MODELS)
            if name in vars(model) or getattr(type(model), name) is not getattr(base, name)
        ]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the tracing of the training step."""
        attributes = vars(self._model)
        with contextlib.ExitStack() as cleanup:
            for name in _METHODS if self._overridden or self._is_compiled else ():
                if name in attributes:
                    cleanup.callback(attributes.update, {name: attributes[name]})
                else:
                    cleanup.callback(attributes.pop, name)
                attributes[name] = self._noting(name, getattr(self._model, name))
            yield

    @property
    def has_delegated(self) -> bool:
        return "train_step" in self._called

    def warn(self, task: Task, step: Any) -> None:
        unused = [name for name in self._overridden if name not in {*self._called, "test_step"}]
        is_evaluated_by_default = task.eval_splits and not overrides(task, "validation_step")
        unused += ["test_step"] * bool("test_step" in self._overridden and is_evaluated_by_default)
        unused = [f"own {name}" for name in unused]
        if self._is_compiled:
            unused += [f"compiled {name}" for name in self._unused_compiled(step)]
        if unused:
            _log.warning(
                "%s does not use the model's %s. To train as fit would, return "
                "model.train_step(inputs) from the Task's train_step, model.test_step(inputs) "
                "from its validation_step, and model.optimizer from its build_optimizer.",
                type(task).__name__,
                " or ".join(filter(None, [", ".join(unused[:-1]), unused[-1]])),
            )

    def _unused_compiled(self, step: Any) -> Iterator[str]:
        model, used = self._model, handles_of(tf_private.variables_used_by(step))
        optimizer = getattr(model, "optimizer", None)
        if self.has_delegated:
            return
        if optimizer is not None and used.isdisjoint(handles_of([optimizer.iterations])):
            yield "optimizer"
        if getattr(model, "loss", None) and "compute_loss" not in self._called:
            yield "loss"
        if keras_private.has_compiled_metrics(model) and "compute_metrics" not in self._called:
            yield "metrics"

    def _noting(self, name: str, method: Any) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._called.add(name)
            return method(*args, **kwargs)

        return call
