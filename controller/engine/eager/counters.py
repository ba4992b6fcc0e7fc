"""Saves and loads the numbers and flags that an eager step uses, if they change in training.

A traced step takes those as fixed. An eager one may count its calls and branch on the count, or
read a loss's weight that a callback raises. Its random generators are saved with them.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.engine.eager import generator_states, marks, places
from controller.engine.eager.places import Place
from controller.engine.parts import ModelParts
from controller.fingerprints import attributes
from controller.types import Model

PREFIX = "counters/"
_INT64_LIMIT = 2**63
# A key's ending tells which library the number is from, since each rounds in its own way.
_READERS_BY_ENDING: dict[str, Callable[[tf.Tensor], object]] = {
    "": lambda tensor: tensor.numpy().item(),
    ".numpy": lambda tensor: tensor.numpy(),
    ".tensor": lambda tensor: tensor,
}


@dataclasses.dataclass(kw_only=True)
class _History:
    """A place's value as the script set it, and as training or a load last left it."""

    first: object
    latest: object
    has_changed: bool = False


# By model, and then by the key of a place. It outlasts a call of `fit`, as the numbers do.
_histories: weakref.WeakKeyDictionary[Model, dict[str, _History]] = weakref.WeakKeyDictionary()


def begin(parts: ModelParts) -> None:
    """Notes the numbers as the script has set them, so that later changes count as training's."""
    histories = _histories.setdefault(parts.model, {})
    for place in places.of_all_steps(parts):
        _note_setting(place, histories)


def as_tensors(parts: ModelParts) -> dict[str, tf.Tensor]:
    """Returns the counters by their keys in a checkpoint. Call `begin` before training."""
    histories = _histories[parts.model]
    found = places.of_all_steps(parts)
    tensors = generator_states.as_tensors(found, PREFIX)
    for place in found:
        value = place.get()
        if not marks.is_number(value):
            continue
        history = histories.setdefault(place.key, _History(first=value, latest=None))
        history.has_changed |= value is not history.latest
        history.latest = value
        if place.is_state or history.has_changed:
            tensors |= _as_tensor(PREFIX + place.key, value)
    return tensors


def load(parts: ModelParts, saved: TensorReader) -> None:
    """Gives the counters the values that a checkpoint has for them."""
    if not are_in(saved):
        return
    histories = _histories.setdefault(parts.model, {})
    found = places.of_all_steps(parts)
    generator_states.load(found, PREFIX, saved)
    for place in found:
        for ending, read in _READERS_BY_ENDING.items():
            key = PREFIX + place.key + ending
            if key not in saved.shapes:
                continue
            if _is_attribute(place):
                attributes.of(place.holder)  # It notes what `first_values` returns.
            _note_setting(place, histories)
            value = read(saved.read(key))
            place.set(value)
            history = histories.setdefault(place.key, _History(first=value, latest=None))
            history.latest = value
            history.has_changed = True


def are_in(saved: TensorReader) -> bool:
    """Returns whether a checkpoint has any counters."""
    return any(key.startswith(PREFIX) for key in saved.shapes)


@contextlib.contextmanager
def restored(among: list[Place]) -> Iterator[None]:
    """Undoes what the block does to the numbers and the generators in these places."""
    with marks.numbers_restored(among), generator_states.restored(among):
        yield


@contextlib.contextmanager
def loads_undone(parts: ModelParts) -> Iterator[None]:
    """Undoes what any `load` does in the block."""
    histories = _histories.get(parts.model, {})
    before = {key: dataclasses.replace(history) for key, history in histories.items()}
    try:
        with restored(places.of_all_steps(parts)):
            yield
    finally:
        _histories[parts.model] = before


@contextlib.contextmanager
def as_at_first(parts: ModelParts) -> Iterator[None]:
    """Takes back for the block what training has done to the numbers, which is no edit."""
    histories = _histories.get(parts.model, {})
    changed = {key: history for key, history in histories.items() if history.has_changed}
    found = places.of_all_steps(parts) if changed else []
    with marks.numbers_restored(found):
        for place in found:
            if place.key in changed and place.get() is changed[place.key].latest:
                place.set(changed[place.key].first)
        yield


def first_values(parts: ModelParts) -> list[float]:
    """Returns what the counters in attributes began with, in rising order. Zeros are left out."""
    values = []
    for place in places.of_training(parts):
        if place.is_state and _is_attribute(place):
            of_class = getattr(type(place.holder), place.name, None)
            values.append(attributes.of(place.holder).get(place.name, of_class))
    return sorted(value for value in values if isinstance(value, int | float) and value)


def _note_setting(place: Place, histories: dict[str, _History]) -> None:
    """Begins a place's history anew, unless it has the value that training left there."""
    value = place.get()
    is_plain = value is None or value is places.MISSING or marks.is_number(value)
    is_as_left = place.key in histories and histories[place.key].latest is value
    if is_plain and not is_as_left:
        histories[place.key] = _History(first=value, latest=value)


def _is_attribute(place: Place) -> bool:
    return hasattr(place.holder, "__dict__") and not isinstance(place.holder, dict)


def _as_tensor(key: str, number: Any) -> dict[str, tf.Tensor]:
    """Returns a number under its whole key, or nothing if no tensor can hold it."""
    if isinstance(number, tf.Tensor):
        return {f"{key}.tensor": number}
    if isinstance(number, np.generic):
        return {f"{key}.numpy": tf.constant(number)}
    if isinstance(number, float):
        return {key: tf.constant(number, tf.float64)}
    if abs(number) >= _INT64_LIMIT:
        return {}
    return {key: tf.constant(number, tf.bool if isinstance(number, bool) else tf.int64)}
