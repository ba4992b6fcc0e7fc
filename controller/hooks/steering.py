"""Tells the hooks and callbacks that can steer training from those that only watch it."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from controller.compat import keras_compat
from controller.fingerprints import arguments, digests, python_code
from controller.hooks import dispatch
from controller.hooks.base import Hook
from controller.hooks.hook_set import HookSet
from controller.hooks.keras_callbacks import callback_states

_HOOK_METHODS = ("__call__", "on_start", "on_summary", "on_checkpoint", "on_evaluation", "on_end")
_CALLBACK_METHODS = tuple(
    f"on_{event}_{moment}"
    for event in ("train", "epoch", "batch", "train_batch", "test", "test_batch")
    for moment in ("begin", "end")
)
_STEERING_CALLS = frozenset(
    {
        *("request_stop", "set_rate_multiplier", "apply_gradients", "train_on_batch"),
        *("assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights"),
        *("reset_state", "reset_states"),
    }
)
_STEERING_ASSIGNMENTS = frozenset({"stop_training", "learning_rate", "lr"})
_STEERING_CALLBACKS = ("EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau")


@dataclasses.dataclass
class Steering:
    """What a launch records of its hooks and callbacks.

    Attributes:
      digests: What each one that can steer does, by name.
      arguments: The arguments of those.
      observers: The arguments of the others.
    """

    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    arguments: dict[str, str] = dataclasses.field(default_factory=dict)
    observers: dict[str, str] = dataclasses.field(default_factory=dict)


def describe(hooks: HookSet) -> Steering:
    """Call it before the hooks have run, since they keep their state beside their arguments."""
    found = Steering()
    for name, each in _users(hooks):
        given = arguments.of(name, each)
        digest = _digest_of_hook(each) if isinstance(each, Hook) else digest_of_callback(each)
        if digest:
            found.digests[name] = digest
        (found.arguments if digest else found.observers).update(given)
    return found


def _users(hooks: HookSet) -> Iterator[tuple[str, Any]]:
    for name in hooks.other_names:
        hook = hooks.by_name[name]
        if hook is not hooks.callbacks and hook._is_a_setting:
            yield name, hook
    seen: collections.Counter[str] = collections.Counter()
    for callback in hooks.callbacks.callbacks if hooks.callbacks else ():
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}", callback


def _digest_of_hook(hook: Hook) -> str | None:
    methods = [name for name in _HOOK_METHODS if dispatch.overrides(hook, name)]
    reading = python_code.read_methods(hook, methods, except_of=[Hook])
    if not _steers(reading):
        return None
    return digests.of_parts(reading.digest(), hook._cadence if "__call__" in methods else None)


def digest_of_callback(callback: Any) -> str | None:
    """Returns None for one that only watches."""
    stock = [each for each in type(callback).__mro__ if keras_compat.is_stock_class(each)]
    reading = python_code.read_methods(callback, _CALLBACK_METHODS, except_of=stock)
    kind = next(
        (name for name in _STEERING_CALLBACKS if callback_states.is_a(callback, name)), None
    )
    if callback_states.is_a(callback, "ModelCheckpoint") and callback.save_best_only:
        # The script may go on with the file that it chooses.
        mode = getattr(callback, "mode", None) or callback.monitor_op.__name__
        return digests.of_parts(reading.digest(), callback.monitor, mode)
    if kind is None:
        return reading.digest() if _steers(reading) else None
    settings = arguments.values_of(callback, stock[0])
    settings.pop("verbose", None)
    return digests.of_parts(reading.digest(), kind, python_code.read(settings).digest())


def _steers(reading: python_code.Reading) -> bool:
    """What a callback puts in `logs` reaches the history, and the callbacks after it."""
    acts = reading.called & _STEERING_CALLS or reading.assigned & _STEERING_ASSIGNMENTS
    return bool(acts or reading.changes_batches or "logs" in reading.mutated)
