"""Tells the hooks and callbacks that can steer training from those that only watch it."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Set

import numpy as np

from controller.fingerprints import arguments, bytecode, digests, python_code
from controller.hooks import dispatch
from controller.hooks.base import Hook
from controller.hooks.hook_set import HookSet
from controller.hooks.keras_callbacks import callback_states
from controller.hooks.keras_callbacks.effects import Effects
from controller.types import Callback

_HOOK_METHODS = ("__call__", "on_start", "on_summary", "on_checkpoint", "on_evaluation", "on_end")
_STEERING_CALLS = frozenset(
    {
        "adapt",
        "apply_gradients",
        "assign_add",
        "assign_sub",
        "load_weights",
        "request_stop",
        "reset_state",
        "reset_states",
        "set_rate_multiplier",
        "set_value",
        "set_vocabulary",
        "set_weights",
        "train_on_batch",
    }
)
_STEERING_ASSIGNMENTS = frozenset({"stop_training", "learning_rate", "lr", "trainable"})
_STEERING_CALLBACKS = (
    "EarlyStopping",
    "LearningRateScheduler",
    "ReduceLROnPlateau",
    "SwapEMAWeights",
)


@dataclasses.dataclass
class Steering:
    """What a launch records of its hooks and callbacks.

    Attributes:
      digests: What each one that can steer does, by name.
      arguments: The arguments of those.
      observers: The arguments of the others.
      readings: The code of those others, by name.
    """

    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    arguments: dict[str, str] = dataclasses.field(default_factory=dict)
    observers: dict[str, str] = dataclasses.field(default_factory=dict)
    readings: dict[str, python_code.Reading] = dataclasses.field(default_factory=dict)

    def digests_given(self, used_by_the_data: Set[Hashable]) -> dict[str, str]:
        """Returns `digests`, with those of any others that change what the data's code reads."""
        readings = self.readings.items()
        writers = {name: each.digest() for name, each in readings if each.writes & used_by_the_data}
        return self.digests | writers


def describe(hooks: HookSet) -> Steering:
    """Returns what a launch records of the user's hooks and callbacks.

    Call it before they have run, since they keep their state beside their arguments.
    """
    steering = Steering()
    for name, hook in _users_hooks_and_callbacks(hooks):
        given = arguments.of(name, hook)
        if isinstance(hook, Hook):
            reading = _read_hook(hook)
            digest = _digest_of_hook(hook, reading)
        else:
            effects = Effects(hook)
            reading = effects.reading
            digest = _digest_of_callback(hook, effects)
        if digest:
            steering.digests[name] = digest
            steering.arguments.update(given)
        else:
            steering.observers.update(given)
            steering.readings[name] = reading
    return steering


def _users_hooks_and_callbacks(hooks: HookSet) -> Iterator[tuple[str, Hook | Callback]]:
    """Yields each one with its name."""
    for name in hooks.other_names:
        hook = hooks.by_name[name]
        if hook is not hooks.callbacks and hook._is_a_setting:
            yield name, hook
    if not hooks.callbacks:
        return
    seen: collections.Counter[str] = collections.Counter()
    for callback in hooks.callbacks.callbacks:
        class_name = type(callback).__name__
        seen[class_name] += 1
        name = class_name if seen[class_name] == 1 else f"{class_name}#{seen[class_name]}"
        yield name, callback


def _read_hook(hook: Hook) -> python_code.Reading:
    """Reads the methods that the user has written."""
    methods = [name for name in _HOOK_METHODS if dispatch.overrides(hook, name)]
    return python_code.read_methods(hook, methods, except_of=[Hook])


def _digest_of_hook(hook: Hook, reading: python_code.Reading) -> str | None:
    """Returns a digest of what a hook does and when, or None if it only watches."""
    if not _steers(reading):
        return None
    cadence = hook._cadence if dispatch.overrides(hook, "__call__") else None
    return digests.of_parts(reading.digest(), cadence)


def digest_of_callback(callback: Callback) -> str | None:
    """Returns a digest of what a Keras callback does, or None if it only watches."""
    return _digest_of_callback(callback, Effects(callback))


def _digest_of_callback(callback: Callback, effects: Effects) -> str | None:
    reading = effects.reading
    if callback_states.is_a(callback, "ModelCheckpoint") and callback.save_best_only:
        # It counts as steering, since the script may go on with the file that it chooses.
        return digests.of_parts(reading.digest(), callback.monitor, _mode_of(callback))
    for kind in _STEERING_CALLBACKS:
        if callback_states.is_a(callback, kind):
            settings = arguments.values_of(callback, callback_states.stock_bases(callback)[0])
            settings.pop("verbose", None)
            if "monitor" in settings:
                settings["mode"] = _mode_of(callback)
            return digests.of_parts(reading.digest(), kind, python_code.read(settings).digest())
    # The script may go on with the file that a callback saves the model to.
    shapes_the_result = effects.changes_logs or effects.saves_the_model or _steers(reading)
    return reading.digest() if shapes_the_result else None


def _mode_of(callback: Callback) -> str:
    """Returns whether a stock callback looks for a "min" or a "max", where its settings tell."""
    mode = getattr(callback, "mode", None)
    if mode is None:  # Some of tf_keras's keep only the comparison.
        return "min" if callback.monitor_op is np.less else "max"
    if mode == "auto" and callback.monitor.endswith(("loss", "acc", "accuracy")):
        return "min" if callback.monitor.endswith("loss") else "max"
    return str(mode)


def _steers(reading: python_code.Reading) -> bool:
    """Returns whether some code can change the course of training."""
    acts = reading.called & _STEERING_CALLS or reading.assigned & _STEERING_ASSIGNMENTS
    return bool(acts or reading.changes_batches or any(map(_assigns_a_variable, reading.bodies)))


def _assigns_a_variable(body: bytecode.Body) -> bool:
    """Returns whether code calls a variable's `assign`. A DataFrame's takes only keywords."""
    for place, instruction in enumerate(body.instructions):
        if instruction.is_lookup and instruction.argument == "assign":
            keywords = bytecode.keywords_of_call(body.instructions[place + 1 :])
            if keywords is None or "value" in keywords:
                return True
    return False
