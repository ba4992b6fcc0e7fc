"""Saves the attributes of a user's callback that has no `state_dict`.

Only numbers and copies of the model's weights are saved, since other arrays and text may be
examples, which no checkpoint holds.
"""

import collections
import itertools
import logging
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private
from controller.fingerprints import python_code
from controller.types import Callback

_log = logging.getLogger("epicycle")

_GIVEN_BY_FIT = ("model", "params", "validation_data")
_CLOCKS = frozenset({"monotonic", "now", "perf_counter", "time"})
_MAX_BYTES_TO_COMPARE = 1 << 20
_MAX_ITEMS = 100  # Of a longer container, only these and its length are compared.


class OwnAttributes:
    """Finds which attributes of a callback are state, by seeing them change.

    Make it before `on_train_begin`, and call `note_beginning` after that.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._of_keras = keras_private.attributes_set_by_keras(type(callback))
        self._as_given = self._marks()
        self._as_begun = self._as_given
        self._changed: set[str] = set()
        self._warned_of: set[str] = set()

    def note_beginning(self, saved: Mapping[str, Any]) -> None:
        """Notes what `on_train_begin` has made. `saved` is the state that is about to be loaded."""
        self._as_begun = self._marks()
        self._changed.update(saved.get("changed", ()))

    def save(self) -> dict[str, Any]:
        """Returns what `on_train_begin` "made", what has "changed" since, and what is "lost"."""
        marks = self._marks()
        self._changed |= {name for name, mark in marks.items() if self._as_begun.get(name) != mark}
        changed = self._changed & marks.keys()
        made = {name for name in marks.keys() - changed if self._as_given.get(name) != marks[name]}
        values = vars(self._callback)
        saveable = {name for name in changed | made if self._is_saveable(values[name])}
        self._warn(changed - saveable)
        return {
            "params": _plan_of(self._callback),
            "made": {name: values[name] for name in sorted(made & saveable)},
            "changed": {name: values[name] for name in sorted(changed & saveable)},
            "lost": sorted(changed - saveable),
        }

    def _marks(self) -> dict[str, object]:
        """Returns a mark of each attribute that is the user's, unless the callback saves itself."""
        if hasattr(self._callback, "state_dict") or keras_compat.is_stock(self._callback):
            return {}
        return {
            name: _mark(value)
            for name, value in vars(self._callback).items()
            if name not in self._of_keras and name not in _GIVEN_BY_FIT and not callable(value)
        }

    def _is_saveable(self, value: object) -> bool:
        if _has_only_numbers(value):
            return True
        if not (isinstance(value, list) and all(map(_is_numeric_array, value))):
            return False
        shapes = [tuple(weight.shape) for weight in self._callback.model.weights]
        return [array.shape for array in value] == shapes

    def _warn(self, names: set[str]) -> None:
        if names := names - self._warned_of:
            self._warned_of |= names
            _log.warning(
                "No checkpoint holds the %s of %s. If it only watches, a restart goes on without "
                "them, and otherwise it is refused. To save them, give it state_dict(self), which "
                "returns a dict, and load_state_dict(self, state).",
                ", ".join(sorted(names)),
                type(self._callback).__name__,
            )


def load(callback: Callback, saved: Mapping[str, Any]) -> None:
    """Gives a callback the attributes that `OwnAttributes.save` returned."""
    values = dict(saved.get("changed", {}))
    # What `on_train_begin` has just worked out from the time, or from other `params`, is newer.
    if saved.get("made") and saved["params"] == _plan_of(callback) and not _reads_a_clock(callback):
        values |= saved["made"]
    for name, value in values.items():
        vars(callback)[name] = _refilled(vars(callback).get(name), value)


def _refilled(present: object, value: object) -> object:
    """Returns `value`, in the list or dict that is there already, which the script may share."""
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
        return present
    if isinstance(present, dict) and isinstance(value, dict):
        items = {key: _refilled(present.get(key), item) for key, item in value.items()}
        present.clear()
        present.update(items)
        return present
    return value


def _reads_a_clock(callback: Callback) -> bool:
    stock_bases = [base for base in type(callback).__mro__ if keras_compat.is_stock_class(base)]
    reading = python_code.read_methods(callback, ["on_train_begin"], except_of=stock_bases)
    return not _CLOCKS.isdisjoint(reading.called)


def _plan_of(callback: Callback) -> list[int]:
    return [callback.params["epochs"], callback.params["steps"]]


def _has_only_numbers(value: object) -> bool:
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(key, int | str) for key in value)
        return has_plain_keys and all(map(_has_only_numbers, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_has_only_numbers, value))
    if isinstance(value, tf.Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and _is_numeric_array(value)
    return value is None or isinstance(value, int | float | np.number | np.bool_)


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _mark(value: object, depth: int = 2) -> object:
    """Returns something that differs once the value has changed, down to `depth` containers."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _MAX_BYTES_TO_COMPARE:
        return zlib.crc32(value.tobytes())
    if not isinstance(value, list | tuple | dict | set | collections.deque):
        return id(value)
    if not depth:
        return len(value)
    items = value.values() if isinstance(value, dict) else value
    return len(value), [_mark(item, depth - 1) for item in itertools.islice(items, _MAX_ITEMS)]
