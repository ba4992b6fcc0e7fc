"""The attributes that an object was set up with, apart from the state that it gathers."""

import argparse
import copy
import dataclasses
import functools
import inspect
import types
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat.variables import LAYERS, METRICS, OPTIMIZERS
from controller.fingerprints import bytecode

NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

_CLOCKS = frozenset(
    {"monotonic", "now", "perf_counter", "strftime", "time", "time_ns", "uuid4", "mkdtemp"}
)
_SECS_UNTIL_2020, _SECS_UNTIL_2100 = 1.6e9, 4.1e9
_HOLDERS_OF_VARIABLES = (*LAYERS, *METRICS, *OPTIMIZERS, tf.Module, tf.Variable)

_first_seen: dict[int, dict[str, Any]] = {}  # By the id of each object that is still alive.


def of(owner: Any) -> dict[str, Any]:
    """Returns the attributes by name. Those that use changes are as they were when first seen.

    So a hook that has counted its calls in one launch is the same hook in the next.
    """
    current = vars(owner)
    if isinstance(owner, NAMESPACES):
        return dict(current)
    kind: type = type(owner)
    habits = _habits(kind)
    changing = habits.changing
    first = _as_first_seen(owner, changing)
    found = {}
    for name, value in current.items():
        if name in habits.from_clock or name in habits.empty & habits.filled:
            continue
        if isinstance(value, np.ndarray) and first.get(name) is np.ndarray:
            found[name] = value  # It may have been shuffled since, which no fingerprint minds.
        elif not _is_state(name, value, changing):
            found[name] = value
        elif name in first:
            found[name] = first[name]
    return found


def settings_of_layer(layer: Any) -> list[Any]:
    """Returns a preprocessing layer's kind and its plain settings, with those of its own layers."""
    settings = {
        name: value
        for name, value in vars(layer).items()
        if name[0] != "_" and name not in ("name", "seed", "built")
        if isinstance(value, int | float | str | tuple)
    }
    return [type(layer).__name__, settings, *map(settings_of_layer, getattr(layer, "layers", ()))]


def parameters_of(kind: type) -> set[str]:
    """Returns the names of the parameters of a class's `__init__`, and of its bases'."""
    inits = (vars(base).get("__init__") for base in kind.__mro__)
    signatures = (inspect.signature(each) for each in inits if inspect.isfunction(each))
    return {name for each in signatures for name in each.parameters}


def is_plain_object(value: Any) -> bool:
    """Returns whether it is an instance whose attributes are worth reading."""
    if isinstance(value, (*_HOLDERS_OF_VARIABLES, type, types.ModuleType)):
        return False
    package = str(type(value).__module__).partition(".")[0]
    is_of_data = package in ("builtins", "numpy", "pandas", "tensorflow", "random", "logging")
    return hasattr(value, "__dict__") and not is_of_data


def is_a_time(number: Any) -> bool:
    """Returns whether it looks like a reading of `time.time()`."""
    return isinstance(number, float) and _SECS_UNTIL_2020 < number < _SECS_UNTIL_2100


def _is_state(name: str, value: Any, changing: set[str]) -> bool:
    return name in changing or isinstance(value, list | dict | set)


def _as_first_seen(owner: Any, changing: set[str]) -> dict[str, Any]:
    if id(owner) in _first_seen:
        return _first_seen[id(owner)]
    first = {
        name: np.ndarray if isinstance(value, np.ndarray) else _detached(value)
        for name, value in vars(owner).items()
        if _is_state(name, value, changing)
    }
    if type(owner).__weakrefoffset__:
        _first_seen[id(owner)] = first
        weakref.finalize(owner, _first_seen.pop, id(owner))
    return first


def _detached(value: Any, depth: int = 0) -> Any:
    """Copies containers. It keeps no model, which may lead back to the owner and keep it alive."""
    if isinstance(value, list | dict) and (depth > 3 or len(value) > 10_000):
        return copy.copy(value)
    if isinstance(value, dict):
        return {key: _detached(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_detached(each, depth + 1) for each in value]
    if isinstance(value, set):
        return set(value)
    return None if isinstance(value, _HOLDERS_OF_VARIABLES) or inspect.ismethod(value) else value


@dataclasses.dataclass
class _Habits:
    """What a class's methods do with its attributes.

    Attributes:
      changing: Those that are assigned to after `__init__`.
      from_clock: Those that `__init__` makes from the time, which differs in each launch.
      empty: Those that `__init__` makes with `np.empty`, which hold whatever was in memory.
      filled: Those whose items are assigned to after `__init__`.
    """

    changing: set[str] = dataclasses.field(default_factory=set)
    from_clock: set[str] = dataclasses.field(default_factory=set)
    empty: set[str] = dataclasses.field(default_factory=set)
    filled: set[str] = dataclasses.field(default_factory=set)


@functools.lru_cache(maxsize=64)
def _habits(kind: type) -> _Habits:
    habits = _Habits()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                habits.changing.add(name)
            if not (inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))):
                continue
            steps = bytecode.steps_of(inspect.unwrap(member).__code__, {})
            if name in ("__init__", "__post_init__"):
                habits.from_clock |= bytecode.made_from(_CLOCKS, steps)
                habits.empty |= bytecode.made_from({"empty", "empty_like"}, steps)
            else:
                habits.changing |= {each.argument for each in steps if each.op == "STORE_ATTR"}
                habits.filled |= bytecode.filled_attributes(steps)
    return habits
