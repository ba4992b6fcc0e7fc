"""The attributes that an object was set up with, apart from the state that it gathers."""

import argparse
import copy
import dis
import functools
import inspect
import types
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat.variables import LAYERS, METRICS, OPTIMIZERS

NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

_CLOCKS = frozenset({"monotonic", "now", "perf_counter", "time", "uuid4", "mkdtemp"})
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
    changing, reads_clock = _habits(kind)
    first = _as_first_seen(owner, changing)
    found = {}
    for name, value in current.items():
        if isinstance(value, np.ndarray) and first.get(name) is np.ndarray:
            found[name] = value  # It may have been shuffled since, which no fingerprint minds.
        elif not _is_state(name, value, changing):
            found[name] = value
        elif name in first:
            found[name] = first[name]
    if reads_clock:  # What it made of the time differs in each launch.
        given = parameters_of(kind)
        return {name: value for name, value in found.items() if name.lstrip("_") in given}
    return found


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


@functools.lru_cache(maxsize=64)
def _habits(kind: type) -> tuple[set[str], bool]:
    """Returns what its methods assign to after `__init__`, and whether `__init__` reads a clock."""
    changing: set[str] = set()
    reads_clock = False
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                changing.add(name)
            elif inspect.isfunction(member) and inspect.isfunction(body := inspect.unwrap(member)):
                if name in ("__init__", "__post_init__"):
                    reads_clock |= not _CLOCKS.isdisjoint(body.__code__.co_names)
                else:
                    steps = dis.get_instructions(body)
                    changing |= {each.argval for each in steps if each.opname == "STORE_ATTR"}
    return changing, reads_clock
