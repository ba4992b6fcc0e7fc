"""Saves and loads the generators of NumPy's and of Python's that an eager step holds."""

import contextlib
import json
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.engine.eager.places import Place
from controller.exact import held_generators, python_draws
from controller.support import generators

_ENDING = ".generator"
_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (
        np.random.MT19937,
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.Philox,
        np.random.SFC64,
    )
}


def is_saved(value: object) -> bool:
    """Returns whether it is a generator that checkpoints hold.

    One that the training data uses up is not, since a restart reads that data again.
    """
    return _kind_of(value) is not None and not python_draws.is_used_up(_plain(value))


def as_tensors(among: Iterable[Place], prefix: str) -> dict[str, tf.Tensor]:
    """Returns the generators in these places as JSON, by their keys in a checkpoint."""
    tensors = {}
    for place in among:
        generator = place.get()
        if is_saved(generator):
            described = {"kind": _kind_of(generator), "state": _get_state(generator)}
            text = json.dumps(described, default=np.ndarray.tolist)
            tensors[prefix + place.key + _ENDING] = tf.constant(text)
    return tensors


def load(among: Iterable[Place], prefix: str, saved: TensorReader) -> None:
    """Gives the generators their saved states. It makes any that the first step would make."""
    for place in among:
        key = prefix + place.key + _ENDING
        if key not in saved.shapes:
            continue
        described = json.loads(saved.read(key).numpy())
        kind, state = described["kind"], described["state"]
        if _kind_of(place.get()) != kind and place.is_state:
            place.set(_new(kind))
        if kind == "Random":
            version, numbers, next_gaussian = state
            state = version, tuple(numbers), next_gaussian
        if _kind_of(place.get()) == kind:
            _set_state(place.get(), state)


@contextlib.contextmanager
def restored(among: Iterable[Place]) -> Iterator[None]:
    """Undoes the block's draws from the generators in these places, and its making of any."""
    before = [(place, place.get()) for place in among]
    states = [(value, _get_state(value)) for _, value in before if is_saved(value)]
    try:
        yield
    finally:
        for place, value in before:
            now = place.get()
            if now is not value and (is_saved(now) or is_saved(value)):
                place.set(value)
        for generator, state in states:
            _set_state(generator, state)


def _kind_of(value: Any) -> str | None:
    """Returns the name from which `_new` makes such a generator, or None for any other value."""
    kind = type(value)
    if kind is np.random.Generator:
        name = type(value.bit_generator).__name__
        return name if name in _BIT_GENERATORS else None
    return kind.__name__ if kind in (np.random.RandomState, random.Random) else None


def _new(kind: str) -> object:
    if kind in _BIT_GENERATORS:
        return np.random.Generator(_BIT_GENERATORS[kind]())
    return random.Random() if kind == "Random" else np.random.RandomState()


def _plain(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _get_state(generator: object) -> Any:
    with generators.in_turn():  # A pipeline that holds it too seeds it for a while.
        return held_generators.get_state(_plain(generator))


def _set_state(generator: object, state: Any) -> None:
    with generators.in_turn():
        held_generators.set_state(_plain(generator), state)
