"""Builds optimizers from the same Keras library as the model."""

from collections.abc import Callable
from typing import TypeAlias

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, optimizers_private
from controller.errors import ConfigError
from controller.solver.schedules import Schedule
from controller.support import checks
from controller.types import Model, Optimizer

# A name, an optimizer, or anything that makes one from a `learning_rate`.
OptimizerChoice: TypeAlias = str | Optimizer | Callable[..., Optimizer]

_NAMES = ("adam", "adamw", "sgd")
_MOMENTUM = 0.9
_SETTING = "Solver.optimizer"


def checked(choice: OptimizerChoice) -> OptimizerChoice:
    """Returns the value of `Solver.optimizer`, and refuses one that is no `OptimizerChoice`."""
    if callable(choice) or hasattr(choice, "apply_gradients"):
        return choice
    return checks.choice(_SETTING, choice, _NAMES)


def is_made(choice: OptimizerChoice) -> bool:
    """Returns whether the choice is an optimizer already, and so has a rate of its own."""
    return not isinstance(choice, str) and not callable(choice)


def follows_a_solver(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer's rate is a schedule that `build` gave it."""
    rates = map(optimizers_private.configured_learning_rate, keras_compat.parts_of(optimizer))
    return any(isinstance(rate, _Delegating) for rate in rates)


def build(choice: OptimizerChoice, schedule: Schedule, model: Model) -> Optimizer:
    """Returns an optimizer that follows `schedule`. One that is made already keeps its own rate."""
    is_keras3 = isinstance(model, keras.layers.Layer)
    rate = as_keras_schedule(schedule, is_keras3=is_keras3)
    if isinstance(choice, str):
        return _build_by_name(choice, rate, is_keras3=is_keras3)
    _require_same_library(choice, is_keras3=is_keras3)
    return choice(learning_rate=rate) if callable(choice) else choice


def _build_by_name(name: str, rate: Schedule, *, is_keras3: bool) -> Optimizer:
    # tf_keras's legacy optimizers use fused kernels. Its newer ones compile with XLA unasked.
    library = keras.optimizers if is_keras3 else tf_keras.optimizers.legacy
    if name == "sgd":
        return library.SGD(rate, momentum=_MOMENTUM)
    # AdamW is Adam here: the decay is applied around it, in the same way for both libraries.
    return library.Adam(rate, name="adam") if is_keras3 else library.Adam(rate)


def _require_same_library(choice: OptimizerChoice, *, is_keras3: bool) -> None:
    kind = choice if callable(choice) else type(choice)
    if isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer) != is_keras3:
        library_name = "keras" if is_keras3 else "tf_keras"
        raise ConfigError(
            f"The model is from {library_name}, so {_SETTING} must be from "
            f"{library_name}.optimizers, not {kind.__module__}.",
            setting=_SETTING,
        )


def as_keras_schedule(schedule: Schedule, *, is_keras3: bool) -> Schedule:
    """Wraps a function of the step in that library's `LearningRateSchedule`."""
    return _Keras3Schedule(schedule) if is_keras3 else _TfKerasSchedule(schedule)


class _Delegating:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule(step)


class _Keras3Schedule(_Delegating, keras.optimizers.schedules.LearningRateSchedule):
    pass


class _TfKerasSchedule(_Delegating, tf_keras.optimizers.schedules.LearningRateSchedule):
    pass
