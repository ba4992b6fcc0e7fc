"""Says what carries over when a process uses a model or a hook again, as a notebook may."""

import logging
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.compat.variables import VariableNamer, handles_of
from controller.engine.parts import ModelParts
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.hooks.base import Hook
from controller.support.messages import some
from controller.task import Task

_log = logging.getLogger("epicycle")

# By id, the variables and hooks that training or a load has changed.
_used: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def require_no_lone_variables(task: Task) -> None:
    namer = VariableNamer()
    early = (namer.name_task(task) | namer.name_helpers()).items()
    if lone := [
        key for key, each in early if not isinstance(each, tf.distribute.DistributedValues)
    ]:
        raise ConfigError(
            f"The Task made {some(lone)} before the strategy started, so the replicas cannot each "
            "have a copy. Make them in build_model."
        )


def has_trained(parts: ModelParts) -> bool:
    """Returns whether this process has trained or loaded any of these variables before."""
    return any(id(each) in _used for each in parts.variables.values())


def note_training(trainer: TaskTrainer, hooks: Iterable[Hook]) -> None:
    written = handles_of(tf_private.variables_used_by(trainer.built.step.function, written=True))
    trained = {k: v for k, v in trainer.state.weights.items() if written & handles_of([v])}
    old_hooks = [hook for hook in hooks if id(hook) in _used]
    _used.update({id(hook): hook for hook in hooks})
    old = _mark(trained)
    if trainer.built_from is None:
        carried = [some(old)] * bool(old)
        carried += [f"{type(hook).__name__}'s state" for hook in old_hooks if hook.state_dict()]
        if carried:
            _log.warning(
                "This run inherits %s from an earlier one. Make the Task and the hooks afresh for "
                "each run, and the model in build_model.",
                " and ".join(carried),
            )


def note_trained_in_place(trainer: TaskTrainer) -> None:
    """With no warning, since `fit` is meant to go on with the weights that the model has."""
    _mark(trainer.state.weights)


def note_loading(parts: ModelParts) -> None:
    layers = [layer for layer in parts.layers.values() if layer.built]
    trainable = handles_of(each for layer in layers for each in layer.trainable_weights)
    if old := _mark({k: v for k, v in parts.variables.items() if trainable & handles_of([v])}):
        _log.warning(
            "The Task did not make %s afresh, so loading also changes them wherever else they "
            "are in use.",
            some(old),
        )


def _mark(variables: dict[str, tf.Variable]) -> list[str]:
    """Returns the keys of those that were marked before."""
    old = [key for key, each in variables.items() if id(each) in _used]
    _used.update({id(each): each for each in variables.values()})
    return old
