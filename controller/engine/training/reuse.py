"""Says what carries over when a process uses a model or a hook again, as a notebook may."""

import logging
import weakref
from collections.abc import Iterable, Mapping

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
_used: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def require_no_lone_variables(task: Task) -> None:
    """Raises if the Task already holds variables that are not mirrored across the replicas."""
    namer = VariableNamer()
    variables = namer.name_task(task) | namer.name_helpers()
    lone = [
        key
        for key, variable in variables.items()
        if not isinstance(variable, tf.distribute.DistributedValues)
    ]
    if lone:
        raise ConfigError(
            f"The Task made {some(lone)} before the strategy started, so the replicas cannot each "
            "have a copy. Make them in build_model."
        )


def has_trained(parts: ModelParts) -> bool:
    """Returns whether this process has trained or loaded any of these variables before."""
    return any(id(variable) in _used for variable in parts.variables.values())


def note_training(trainer: TaskTrainer, hooks: Iterable[Hook]) -> None:
    """Notes what a run is about to change, and warns if a new run inherits any of it."""
    written = handles_of(tf_private.variables_used_by(trainer.built.step.function, written=True))
    old_hooks = [hook for hook in hooks if id(hook) in _used]
    _used.update({id(hook): hook for hook in hooks})
    old_weights = _mark(_among(trainer.state.weights, written))
    if trainer.built_from is not None:
        return
    inherited = [some(old_weights)] if old_weights else []
    inherited += [f"{type(hook).__name__}'s state" for hook in old_hooks if hook.state_dict()]
    if inherited:
        _log.warning(
            "This run inherits %s from an earlier one. Make the Task and the hooks afresh for "
            "each run, and the model in build_model.",
            " and ".join(inherited),
        )


def note_trained_in_place(trainer: TaskTrainer) -> None:
    """Notes the weights with no warning, since `fit` is meant to go on with those it is given."""
    _mark(trainer.state.weights)


def note_loading(parts: ModelParts) -> None:
    """Notes the weights that a load changes, and warns of those that were already in use."""
    layers = [layer for layer in parts.layers.values() if layer.built]
    trainable = handles_of(weight for layer in layers for weight in layer.trainable_weights)
    old_weights = _mark(_among(parts.variables, trainable))
    if old_weights:
        _log.warning(
            "The Task did not make %s afresh, so loading also changes them wherever else they "
            "are in use.",
            some(old_weights),
        )


def _among(variables: Mapping[str, tf.Variable], handles: set[int]) -> dict[str, tf.Variable]:
    """Returns those of the variables that have one of the handles."""
    return {
        key: variable for key, variable in variables.items() if handles & handles_of([variable])
    }


def _mark(variables: Mapping[str, tf.Variable]) -> list[str]:
    """Marks the variables as used, and returns the keys of those that were marked before."""
    old = [key for key, variable in variables.items() if id(variable) in _used]
    _used.update({id(variable): variable for variable in variables.values()})
    return old
