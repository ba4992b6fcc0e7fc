"""Finds the random generators that Python code holds, and seeds and restores them."""

import collections
import contextlib
import functools
import inspect
import itertools
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from controller.compat import draws_private, tf_private
from controller.compat.keras_compat import PY_DATASETS
from controller.compat.variables import LAYERS

# A generator of NumPy's or of Python's. That of a `np.random.Generator` is its bit generator.
# A `torch.Generator` counts as one too, but PyTorch may not be installed.
Plain: TypeAlias = np.random.BitGenerator | np.random.RandomState | random.Random
# A generator whose state is in a variable.
InVariable: TypeAlias = keras.random.SeedGenerator | tf.random.Generator

_MAX_ITEMS = 256  # A longer container holds examples.
_MAX_VALUES = 100_000
_SCALARS = (bytes, float, int, str)
# What the objects of these packages hold is not the user's, and may differ in each launch.
_CLOSED = {"controller", "keras", "numpy", "pandas", "tensorflow", "tf_keras"}
_CLOSED |= sys.stdlib_module_names
_GLOBAL = (random.seed.__self__, np.random.get_state.__self__)  # type: ignore[attr-defined]


def held_by(code: object, max_values: int = _MAX_VALUES) -> list[Plain | InVariable]:
    """Returns the generators that code reaches by its closures, its globals and their attributes.

    They come in the same order in each launch. The libraries' global ones are left out.

    Args:
      max_values: How many values to look at. The nearest come first.
    """
    found = []
    seen = {id(generator): generator for generator in (*_GLOBAL, *of_pytorch())}
    pending = collections.deque([code])
    while pending and len(seen) < max_values:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) in _SCALARS:
            continue
        if _is_generator(value):
            found.append(value)
            continue
        # Looking into a dead proxy or a closed file may raise, and the code may never use it.
        with contextlib.suppress(Exception):
            pending.extend(_parts_of(value))
    return found


def of_pytorch() -> list[Plain]:
    """Returns PyTorch's global generator, if the program has imported PyTorch."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [] if generator is None else [generator]


def get_state(generator: Any) -> Any:
    """Returns how far a generator has come."""
    if _is_of_pytorch(generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def set_state(generator: Any, state: Any) -> None:
    """Puts a generator where `get_state` found it."""
    if isinstance(generator, np.random.RandomState) or _is_of_pytorch(generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.state = state


def seed(generator: Any, number: int) -> None:
    """Seeds a generator in place, with a number of 64 bits."""
    if isinstance(generator, np.random.RandomState):
        generator.seed(divmod(number, 2**32))
    elif isinstance(generator, random.Random):
        generator.seed(number)
    elif _is_of_pytorch(generator):
        generator.manual_seed(number)
    else:
        generator.state = type(generator)(number).state


@contextlib.contextmanager
def seeded(seeds: Iterable[tuple[Plain, random.Random]]) -> Iterator[None]:
    """Seeds each generator from the stream beside it, and restores them after the block."""
    with contextlib.ExitStack() as restoring:
        for generator, stream in seeds:
            restoring.callback(set_state, generator, get_state(generator))
            seed(generator, stream.getrandbits(64))
        yield


@contextlib.contextmanager
def restored(generators: Iterable[Plain]) -> Iterator[None]:
    """Undoes the block's draws from these generators."""
    with contextlib.ExitStack() as restoring:
        for generator in generators:
            restoring.callback(set_state, generator, get_state(generator))
        yield


def outline(generator: Any) -> bytes:
    """Returns bytes that two generators share only if they would draw alike."""
    if isinstance(generator, InVariable):
        with tf.init_scope():
            return bytes(generator.state.numpy())
    state = get_state(generator)
    return bytes(state.numpy()) if _is_of_pytorch(generator) else pickle.dumps(state)


def _is_of_pytorch(value: object) -> bool:
    return any(issubclass(type(value), type(generator)) for generator in of_pytorch())


def _is_generator(value: Any) -> bool:
    kind = type(value)  # A proxy may run code of its own for `isinstance`.
    if issubclass(kind, np.random.RandomState):  # No other kind can be seeded again.
        return bool(get_state(value)["bit_generator"] == "MT19937")
    if _is_of_pytorch(value):
        return True
    return issubclass(kind, Plain | InVariable) and not issubclass(kind, random.SystemRandom)


def _parts_of(value: Any) -> Iterable[object]:
    """Returns what code that has a value can reach through it."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        return [value.bit_generator]
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), _MAX_ITEMS))
    if issubclass(kind, list | tuple):
        return list(itertools.islice(value, _MAX_ITEMS))
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind is types.FunctionType:
        held = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [*held, *defaults, *_globals_named(value.__code__, value.__globals__)]
    if kind is types.GeneratorType and value.gi_frame:
        return [value.gi_frame.f_locals, *_globals_named(value.gi_code, value.gi_frame.f_globals)]
    if kind in (types.BuiltinMethodType, type(np.random.Generator.random)):  # As `rng.random` is.
        return [getattr(value, "__self__", None)]
    if issubclass(kind, type):
        is_open = _is_the_users(getattr(sys.modules.get(value.__module__), "__dict__", {}))
        return [*vars(value).values(), *value.__bases__] if is_open else []
    is_closed = kind.__module__.partition(".")[0] in _CLOSED
    if not is_closed or issubclass(kind, (*LAYERS, types.SimpleNamespace)):
        return [*_attributes_of(value), kind]
    if issubclass(kind, PY_DATASETS):  # One of ours may hand on the batches of the user's.
        return [each for each in _attributes_of(value) if isinstance(each, PY_DATASETS)]
    return [*tf_private.functions_wrapped_by(value), draws_private.generator_within(value)]


def _attributes_of(value: object) -> list[object]:
    return list(object.__getattribute__(value, "__dict__").values())


def _globals_named(code: types.CodeType, scope: Mapping[str, object]) -> Iterator[object]:
    """Yields the globals that the user's code names, also those of the user's other modules."""
    if not _is_the_users(scope):
        return
    names = list(_names_in(code))
    for value in (scope[name] for name in names if name in scope):
        if not inspect.ismodule(value):
            yield value
        elif _is_the_users(vars(value)):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_the_users(scope: Mapping[str, object]) -> bool:
    """Returns whether these are the globals of a module that is not Python's or a library's."""
    package = str(scope.get("__name__")).partition(".")[0]
    return package not in _CLOSED and "-packages" not in str(scope.get("__file__"))
