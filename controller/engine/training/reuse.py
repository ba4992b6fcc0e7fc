"""Says what carries over when a process uses a model or a hook again, as a notebook may."""

import logging
import weakref
from collections.abc import Mapping

import tensorflow as tf

from controller.checkpoints import nests
from controller.compat import tf_private
from controller.compat.variables import VariableNamer, handles_of
from controller.engine import checksums
from controller.engine.parts import ModelParts
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError
from controller.hooks import dispatch, steering
from controller.hooks.hook_set import HookSet
from controller.records.acceptance import Acceptance
from controller.support.messages import some
from controller.task import Task

_log = logging.getLogger("epicycle")

# By id, the variables that training or a load has changed.
_used: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
# By id, a hook's state or a variable's checksum, which is None if a checkpoint gave it its value.
_first_values: dict[int, object] = {}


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


def note_training(trainer: TaskTrainer, hooks: HookSet, acceptance: Acceptance) -> None:
    """Notes what a run is about to change, and refuses a new run that another has trained for."""
    written = handles_of(tf_private.variables_used_by(trainer.built.step.function, written=True))
    weights = _among(trainer.state.weights, written)
    _mark(weights)
    is_new = trainer.built_from is None
    inherited = []

    changed = []
    for key, variable in weights.items():
        checksum = checksums.of_tensors([tf_private.read_to_host(variable)]) if is_new else None
        is_overwritten = trainer.warm_start and key.startswith("model/")
        if _has_changed(variable, checksum) and not is_overwritten:
            changed.append(key)
    if changed:
        inherited.append(some(changed))

    for name in hooks.other_names:
        hook = hooks.by_name[name]
        if dispatch.overrides(hook, "on_start"):  # That is where a hook makes its state anew.
            continue
        state = nests.encode(hook.state_dict(), f"{name}.state_dict()")
        if not (_has_changed(hook, state) and is_new):
            continue
        if name in steering.describe(hooks).digests:
            inherited.append(f"{name}'s state")
        else:
            _log.warning("%s, which only watches, keeps its state from an earlier run.", name)

    if inherited and is_new:
        acceptance.require(
            f"This run would inherit {' and '.join(inherited)} from an earlier one.",
            "Make the Task and the hooks afresh for each run, and the model in build_model. To "
            "begin with another run's weights, use WarmStart.",
        )


def _has_changed(holder: object, value: object) -> bool:
    """Returns whether a variable or a hook had another value when a run first took it up."""
    if id(holder) not in _first_values:
        _first_values[id(holder)] = value
        weakref.finalize(holder, _first_values.pop, id(holder))
    return _first_values[id(holder)] != value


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
