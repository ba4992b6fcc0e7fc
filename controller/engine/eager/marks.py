"""Remembers the Python state of an eager step, to undo a change of it or to notice one."""

import collections
import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.compat.variables import LAYERS, METRICS, OPTIMIZERS
from controller.engine.eager import places
from controller.engine.eager.places import Place
from controller.engine.parts import ModelParts

_CONTAINERS = (collections.deque, dict, list, set)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_WITH_VARIABLES = (tf.Variable, keras.Variable, tf.Module, *LAYERS, *METRICS, *OPTIMIZERS)
_MAX_DEPTH = 3  # A container may hold itself.


def is_number(value: object) -> bool:
    """Returns whether it is one number or flag, of Python's, NumPy's or TensorFlow's."""
    if isinstance(value, tf.Tensor):
        is_real = not tf.is_symbolic_tensor(value)
        return is_real and value.shape.rank == 0 and value.dtype != tf.string
    return isinstance(value, int | float | np.number | np.bool_)


class Mark:
    """What one place held at some moment."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.value = place.get()
        # No code appends to a generator, and yet each draw changes it.
        may_change_within = place.is_state or isinstance(self.value, _GENERATORS)
        self._contents = list(_Contents.within(self.value)) if may_change_within else []

    @property
    def is_reassigned(self) -> bool:
        return self.place.get() is not self.value

    @property
    def has_other_contents(self) -> bool:
        return any(contents.have_changed() for contents in self._contents)

    def has_gained_variables(self) -> bool:
        """Returns whether the place has a variable or a layer that it did not have."""
        if not self.place.is_state:
            return False
        before = [self.value, *(item for contents in self._contents for item in contents.items)]
        known = set(map(id, before))
        value = self.place.get()
        now = [value, *(item for contents in _Contents.within(value) for item in contents.items)]
        return any(isinstance(item, _WITH_VARIABLES) and id(item) not in known for item in now)

    def put_back(self) -> None:
        if self.place.is_state and self.is_reassigned:
            self.place.set(self.value)
        for contents in self._contents:
            if contents.have_changed():
                contents.put_back()


@contextlib.contextmanager
def state_restored(parts: ModelParts) -> Iterator[None]:
    """Undoes what the steps' code does to Python's state in the block, other than build layers."""
    marks = list(map(Mark, places.of_all_steps(parts)))
    unbuilt = [layer for layer in parts.layers.values() if not layer.built]
    try:
        yield
    finally:
        # A flag may say that its holder has made its variables, which stay.
        left_alone = {id(mark.place.holder) for mark in marks if mark.has_gained_variables()}
        just_built = {id(layer) for layer in unbuilt if layer.built}
        for mark in marks:
            holder = id(mark.place.holder)
            may_be_from_build = holder in just_built and not is_number(mark.value)
            if holder not in left_alone and not may_be_from_build:
                mark.put_back()


@contextlib.contextmanager
def numbers_restored(among: Iterable[Place]) -> Iterator[None]:
    """Undoes each assignment of the block that puts a number in a place, or takes one out."""
    before = [(place, place.get()) for place in among]
    try:
        yield
    finally:
        for place, value in before:
            now = place.get()
            if now is not value and (is_number(now) or is_number(value)):
                place.set(value)


class _Contents:
    """What a container, an array or a generator held at some moment.

    Attributes:
      items: Those of a container. For a dict they are its values.
    """

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._copy = _copy_of(holder)
        self.items = _items_of(holder)

    @classmethod
    def within(cls, value: object, depth: int = 0) -> Iterator["_Contents"]:
        """Yields the contents of `value`, and of all that it holds."""
        if depth > _MAX_DEPTH or not isinstance(value, (*_CONTAINERS, *_GENERATORS, np.ndarray)):
            return
        contents = cls(value)
        yield contents
        for item in contents.items:
            yield from cls.within(item, depth + 1)

    def have_changed(self) -> bool:
        holder = self._holder
        if isinstance(holder, np.ndarray):
            return holder.tobytes() != self._copy.tobytes()
        if isinstance(holder, _GENERATORS):
            return pickle.dumps(_copy_of(holder)) != pickle.dumps(self._copy)
        return list(map(id, _items_of(holder))) != list(map(id, self.items))

    def put_back(self) -> None:
        holder = self._holder
        if isinstance(holder, np.ndarray):
            holder[...] = self._copy
        elif isinstance(holder, np.random.Generator):
            holder.bit_generator.state = self._copy
        elif isinstance(holder, np.random.RandomState):
            holder.set_state(self._copy)
        elif isinstance(holder, random.Random):
            holder.setstate(self._copy)
        elif isinstance(holder, list):
            del holder[:]  # tf_keras's wrapper of a list does not follow `clear`.
            holder.extend(self._copy)
        else:
            holder.clear()
            refill = holder.extend if isinstance(holder, collections.deque) else holder.update
            refill(self._copy)


def _items_of(holder: Any) -> list[object]:
    if isinstance(holder, Mapping):
        return list(holder.values())
    return list(holder) if isinstance(holder, _CONTAINERS) else []


def _copy_of(holder: Any) -> Any:
    if isinstance(holder, np.ndarray):
        return holder.copy()
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    if isinstance(holder, np.random.RandomState):
        return holder.get_state()
    if isinstance(holder, random.Random):
        return holder.getstate()
    return dict(holder) if isinstance(holder, dict) else list(holder)
