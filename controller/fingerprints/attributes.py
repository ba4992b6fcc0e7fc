"""Finds the attributes that an object was set up with, apart from the state that it gathers."""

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
from controller.fingerprints import bytecode, digests
from controller.types import Layer

NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

_CLOCKS = frozenset(
    {"monotonic", "now", "perf_counter", "strftime", "time", "time_ns", "uuid4", "mkdtemp"}
)
_SECS_UNTIL_2020 = 1.6e9
_SECS_UNTIL_2100 = 4.1e9
_HOLDERS_OF_VARIABLES = (*LAYERS, *METRICS, *OPTIMIZERS, tf.Module, tf.Variable)
_PACKAGES_OF_DATA = ("builtins", "numpy", "pandas", "tensorflow", "random", "logging")

# The state that each object had when it was first seen, by its id, for as long as it is alive.
_first_seen: dict[int, dict[str, Any]] = {}


def of(owner: object) -> dict[str, Any]:
    """Returns the attributes by name. Those that use changes are as they were when first seen.

    So a hook that has counted its calls in one launch is the same hook in the next.
    """
    current = vars(owner)
    if isinstance(owner, NAMESPACES):
        return dict(current)
    kind: type = type(owner)
    use = _attribute_use(kind)
    first = _as_first_seen(owner, use.changing)
    dicts = {name for name, value in current.items() if isinstance(value, dict)}
    caches = use.filled_by_reading & (use.blank | dicts)
    buffers = (use.empty & use.filled) | caches
    found = {}
    for name, value in current.items():
        if name in use.from_clock or name in buffers:
            continue
        if isinstance(value, np.ndarray) and first.get(name) is np.ndarray:
            found[name] = value  # It may have been shuffled since, which no fingerprint minds.
        elif not _is_state(name, value, use.changing):
            found[name] = value
        elif name in first:
            found[name] = first[name]
    return found


def settings_of_layer(layer: Layer) -> list[object]:
    """Returns the kind and the plain settings of a layer or a transform, and of those within it."""
    settings = {name: value for name, value in vars(layer).items() if _is_setting(name, value)}
    inner = getattr(layer, "layers", None) or getattr(layer, "transforms", ())
    return [type(layer).__name__, settings, *map(settings_of_layer, inner)]


def settings_of_estimator(estimator: Any) -> list[object]:
    """Returns the kind and the parameters of a scaler or its like, and what it was fitted to.

    Those of the estimators within it, as in a Pipeline, follow in the same list.
    """
    fitted = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
    settings: list[object] = [type(estimator).__name__]
    for name, value in [*estimator.get_params(deep=False).items(), *fitted.items()]:
        for leaf in tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]:
            if hasattr(type(leaf), "get_params"):
                settings += settings_of_estimator(leaf)
            elif isinstance(leaf, np.ndarray):
                settings.append(name + digests.of_constant(leaf))
            elif name not in fitted:
                settings += [name, leaf]
    return settings


def made_of_arguments(kind: type) -> set[str]:
    """Returns the attributes that `__init__` makes of its arguments."""
    return _attribute_use(kind).given


def parameters_of(kind: type) -> set[str]:
    """Returns the names of the parameters of a class's `__init__`, and of its bases'."""
    names: set[str] = set()
    for base in kind.__mro__:
        init = vars(base).get("__init__")
        if inspect.isfunction(init):
            names.update(inspect.signature(init).parameters)
    return names


def is_plain_object(value: object) -> bool:
    """Returns whether it is an instance whose attributes are worth reading."""
    if isinstance(value, (*_HOLDERS_OF_VARIABLES, type, types.ModuleType)):
        return False
    package = str(type(value).__module__).partition(".")[0]
    return hasattr(value, "__dict__") and package not in _PACKAGES_OF_DATA


def is_a_time(number: object) -> bool:
    """Returns whether it looks like a reading of `time.time()`."""
    return isinstance(number, float) and _SECS_UNTIL_2020 < number < _SECS_UNTIL_2100


def _is_setting(name: str, value: object) -> bool:
    if name[0] == "_" or name in ("name", "seed", "built"):
        return False
    return isinstance(value, int | float | str | tuple)


def _is_state(name: str, value: object, changing: set[str]) -> bool:
    """Returns whether an attribute may change with use: it is reassigned, or is a container."""
    return name in changing or isinstance(value, list | dict | set)


def _as_first_seen(owner: object, changing: set[str]) -> dict[str, Any]:
    """Returns the state that the object first had. For an array, it has only the type."""
    if id(owner) in _first_seen:
        return _first_seen[id(owner)]
    first = {
        name: np.ndarray if isinstance(value, np.ndarray) else _detached(value)
        for name, value in vars(owner).items()
        if _is_state(name, value, changing)
    }
    if type(owner).__weakrefoffset__:  # Otherwise nothing could tell when its id is free again.
        _first_seen[id(owner)] = first
        weakref.finalize(owner, _first_seen.pop, id(owner))
    return first


def _detached(value: object, depth: int = 0) -> object:
    """Copies containers. It keeps no model, which may lead back to the owner and keep it alive."""
    if isinstance(value, list | dict) and (depth > 3 or len(value) > 10_000):
        return copy.copy(value)
    if isinstance(value, dict):
        return {key: _detached(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_detached(item, depth + 1) for item in value]
    if isinstance(value, set):
        return set(value)
    if isinstance(value, _HOLDERS_OF_VARIABLES) or inspect.ismethod(value):
        return None
    return value


@dataclasses.dataclass
class _AttributeUse:
    """What a class's methods do with its attributes.

    Attributes:
      changing: Those that are assigned to after `__init__`.
      from_clock: Those that `__init__` makes from the time, which differs in each launch.
      empty: Those that `__init__` makes with `np.empty`, which hold whatever was in memory.
      filled: Those whose items are assigned to after `__init__`.
      given: Those that `__init__` makes of its arguments.
      blank: Those that `__init__` sets to None, or to an empty list or dict.
      filled_by_reading: Those that `__getitem__` assigns or adds to, as it would to a cache.
    """

    changing: set[str] = dataclasses.field(default_factory=set)
    from_clock: set[str] = dataclasses.field(default_factory=set)
    empty: set[str] = dataclasses.field(default_factory=set)
    filled: set[str] = dataclasses.field(default_factory=set)
    given: set[str] = dataclasses.field(default_factory=set)
    blank: set[str] = dataclasses.field(default_factory=set)
    filled_by_reading: set[str] = dataclasses.field(default_factory=set)


@functools.lru_cache(maxsize=64)
def _attribute_use(kind: type) -> _AttributeUse:
    """Reads the bytecode of every method of a class and of its bases."""
    use = _AttributeUse()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                use.changing.add(name)
            if not (inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))):
                continue
            instructions = bytecode.instructions_of(inspect.unwrap(member).__code__, {})
            if name in ("__init__", "__post_init__"):
                use.from_clock |= bytecode.made_from(_CLOCKS, instructions)
                use.empty |= bytecode.made_from({"empty", "empty_like"}, instructions)
                parameters = set(list(inspect.signature(member).parameters)[1:])
                use.given |= bytecode.made_from(parameters, instructions)
                use.blank |= bytecode.blank_attributes(instructions)
            else:
                use.changing |= {each.argument for each in instructions if each.op == "STORE_ATTR"}
                use.filled |= bytecode.filled_attributes(instructions)
            if name == "__getitem__":
                use.filled_by_reading |= bytecode.changed_attributes(instructions)
    return use
