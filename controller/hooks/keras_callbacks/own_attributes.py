"""Saves the attributes of a user's callback that has no `state_dict`.

Arrays, tables and text may be examples, which no checkpoint holds. So a checkpoint gets only these:
a number, a list that gains at most one number for each epoch or batch, a dict of those under the
names of metrics or names from the callback's code, and a copy of the model's weights. Other arrays,
lists and text are private: they are kept apart, and only until the run ends.
"""

import collections
import itertools
import logging
import math
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private
from controller.fingerprints import digests, members, python_code
from controller.hooks.keras_callbacks import attribute_reads, callback_states
from controller.hooks.keras_callbacks.effects import Effects
from controller.hooks.keras_callbacks.growth import Growth
from controller.types import Callback

_log = logging.getLogger("epicycle")

_GIVEN_BY_FIT = ("model", "params", "validation_data")
_CLOCKS = frozenset({"monotonic", "now", "perf_counter", "time"})
_MAX_VALUES_TO_COMPARE = 1 << 18  # A larger array is compared by a sample.
_MAX_PRIVATE_BYTES = 64 << 20  # Of one attribute, which each save writes again.
_MAX_ITEMS = 100  # Of a longer container, only these and its length are compared.


class OwnAttributes:
    """Finds which attributes of a callback are state, by seeing them change.

    Make it before `on_train_begin`, and call `note_beginning` after that. An attribute of a plain
    object that the callback holds counts too, under a name such as "counter.total".

    Args:
      params: Those that the callback has been given.

    Attributes:
      effects: What the callback's code changes.
    """

    def __init__(self, callback: Callback, params: Mapping[str, int]) -> None:
        self._callback = callback
        self._of_keras = {*keras_private.attributes_set_by_keras(type(callback)), *_GIVEN_BY_FIT}
        stock = callback_states.stock_bases(callback)
        self._own_classes = [base for base in type(callback).__mro__[:-1] if base not in stock]
        self.effects = Effects(callback)
        beginning = python_code.read_methods(callback, ["on_train_begin"], except_of=stock)
        reads_a_clock = not _CLOCKS.isdisjoint(beginning.called)
        plan = (params.get("epochs"), params.get("steps"))
        self._made_by = None if reads_a_clock else digests.of_parts(beginning.digest(), plan)
        # What it works out from the model, such as a table of rates, would differ after a restart.
        self._begins_from_the_model = "model" in beginning.called and not beginning.arrays
        self._code = self.effects.reading.digest()

        self._safe_keys = attribute_reads.literals_in(self._own_classes)
        self._as_given = self._marks()
        self._as_begun = self._as_given
        self._growth = Growth()
        self._holders_as_begun: set[str] = set()
        self._changed: set[str] = set()
        self._left_out: set[str] = set()
        self._private: set[str] = set()  # Those that an earlier launch kept apart.
        self._warned_of: set[str] = set()

    def note_beginning(self) -> None:
        """Notes what `on_train_begin` has made."""
        self._as_begun = self._marks()
        self._holders_as_begun = set(dict(self._namespaces()))
        self._growth.start_from(self._values())

    def note_call(self, logs: object) -> None:
        """Looks at the callback after a call, and learns the names of the metrics."""
        self._growth.look_at(self._values())
        if isinstance(logs, dict):
            self._safe_keys.update(logs)

    def save(self) -> dict[str, Any]:
        """Returns what `on_train_begin` "made", and what has "changed" since.

        It also names the attributes that are "left_out". Those that a later call may read are
        "lost" as well.
        """
        values = self._values()
        marks = self._marks()
        self._changed |= {name for name, mark in marks.items() if self._as_begun.get(name) != mark}
        changed = self._changed & marks.keys()
        made = {name for name in marks.keys() - changed if self._as_given.get(name) != marks[name]}
        made = {name for name in made if self._is_made_state(values[name])}
        unsaved = {name for name in changed if not self._is_state(name, values[name])}
        self._left_out = unsaved
        return {
            "code": self._code,
            "made_by": self._made_by,
            "made": {name: values[name] for name in sorted(made)},
            "changed": {name: values[name] for name in sorted(changed - unsaved)},
            "left_out": sorted(unsaved),
            "lost": sorted(filter(self._may_be_read, unsaved)),
        }

    def save_private(self) -> dict[str, object]:
        """Returns those of the attributes that `save` has just left out that a file can hold."""
        values = self._values()
        private = {
            name: values[name]
            for name in sorted(self._left_out)
            if name.rpartition(".")[0] in self._holders_as_begun
            and _count_bytes(values[name]) <= _MAX_PRIVATE_BYTES
        }
        self._warn(self._left_out - private.keys())
        return private

    def results(self) -> list[str]:
        """Returns the names of its own attributes that the callback's code changes."""
        of_others = self.effects.reading.assigned - vars(self._callback).keys()
        return sorted(self.effects.changed_attributes - of_others - self._of_keras)

    def was_edited_since(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether `saved` comes from other code, or from other arguments."""
        if "code" not in saved:  # Format 2 has only what a `state_dict` returned.
            return "own" not in saved
        return bool(saved["code"] != self._code)

    def load(self, saved: Mapping[str, Any]) -> None:
        """Gives the callback the attributes that `save` returned, and any that are "private"."""
        private = saved.get("private", {})
        values = {**saved.get("changed", {}), **private}
        self._changed.update(values)
        self._private.update(private)
        # What `on_train_begin` has just worked out from the time, or under an edit, is newer.
        if self._made_by and saved.get("made_by") == self._made_by:
            values |= saved["made"]
        namespaces = dict(self._namespaces())
        for path, value in values.items():
            holder, _, name = path.rpartition(".")
            if holder in namespaces:
                namespaces[holder][name] = _refilled(namespaces[holder].get(name), value)
            if isinstance(value, dict) and path not in private:
                self._safe_keys.update(value)
        self._growth.start_from(self._values())

    def _namespaces(self) -> Iterator[tuple[str, dict[str, object]]]:
        """Yields the callback's attributes under "", and those of each plain object by its name."""
        yield "", vars(self._callback)
        for name, value in list(vars(self._callback).items()):
            if name not in self._of_keras and _is_holder(value):
                yield name, vars(value)

    def _values(self) -> dict[str, object]:
        """Returns each attribute that is the user's, unless the callback saves itself."""
        if hasattr(self._callback, "state_dict") or keras_compat.is_stock(self._callback):
            return {}
        values = {}
        for holder, namespace in self._namespaces():
            for name, value in namespace.items():
                path = f"{holder}.{name}" if holder else name
                if not (path in self._of_keras or callable(value) or _is_holder(value)):
                    values[path] = value
        return values

    def _marks(self) -> dict[str, object]:
        return {name: _mark(value) for name, value in self._values().items()}

    def _is_made_state(self, value: object) -> bool:
        """Returns whether something that `on_train_begin` has made is to be saved."""
        if isinstance(value, dict):
            return set(value) <= self._safe_keys and all(map(_is_number, value.values()))
        if self._begins_from_the_model and _is_list_of_numbers(value):
            return True
        return self._is_fixed_state(value)

    def _is_fixed_state(self, value: object) -> bool:
        """Returns whether it is a number, or a copy of the model's weights."""
        if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
            shapes = [tuple(weight.shape) for weight in self._callback.model.weights]
            return [array.shape for array in value if array.dtype.kind in "biuf"] == shapes
        return _is_number(value)

    def _is_state(self, name: str, value: object) -> bool:
        """Returns whether an attribute that training has changed may be saved."""
        if name.rpartition(".")[0] not in self._holders_as_begun:
            return False  # After a restart there would be no object to put it on.
        if self._is_fixed_state(value):
            return True
        if name in self._private:  # This launch has not seen how it was filled.
            return False
        if not isinstance(value, dict):
            return self._is_history(name, value)
        has_safe_keys = all(
            key in self._safe_keys or (isinstance(key, int) and self._growth.is_gradual(name))
            for key in value
        )
        return has_safe_keys and all(
            _is_number(item) or self._is_history(f"{name}/{key}", item)
            for key, item in value.items()
        )

    def _is_history(self, path: str, value: object) -> bool:
        return _is_list_of_numbers(value) and self._growth.is_gradual(path)

    def _may_be_read(self, path: str) -> bool:
        return "." in path or attribute_reads.may_outlive_a_call(path, self._own_classes)

    def _warn(self, names: set[str]) -> None:
        if names := names - self._warned_of:
            self._warned_of |= names
            _log.warning(
                "The %s of %s cannot be saved. After a restart, it is an error to use them. To "
                "save them, give it state_dict(self), which returns a dict, and "
                "load_state_dict(self, state).",
                ", ".join(sorted(names)),
                type(self._callback).__name__,
            )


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


def _is_holder(value: object) -> bool:
    """Returns whether it is a namespace, or of a user's class that only holds attributes."""
    if isinstance(value, types.SimpleNamespace):
        return True
    is_the_users = all(map(members.is_the_users, type(value).__mro__[:-1]))
    return is_the_users and hasattr(value, "__dict__") and not callable(value)


def _count_bytes(value: object) -> float:
    """Returns about how large a nest is, or infinity if it is not all numbers, arrays and text."""
    if isinstance(value, dict):
        return _count_bytes(list(value.items()))
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    if isinstance(value, tf.Tensor):
        return tf.size(value).numpy() * value.dtype.size
    if isinstance(value, np.ndarray | np.generic):
        return math.inf if value.dtype.hasobject else value.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    return 8 if _is_number(value) else math.inf


def _is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_number, value))


def _is_number(value: object) -> bool:
    if isinstance(value, tf.Tensor | np.ndarray):
        return value.ndim == 0 and np.asarray(value).dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | np.number | np.bool_)


def _mark(value: object, depth: int = 2) -> object:
    """Returns something that differs once the value has changed, down to `depth` containers."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        stride = value.size // _MAX_VALUES_TO_COMPARE + 1
        return zlib.crc32(value.flat[::stride].tobytes())
    if not isinstance(value, list | tuple | dict | set | collections.deque):
        return id(value)
    if not depth:
        return len(value)
    items = value.values() if isinstance(value, dict) else value
    return len(value), [_mark(item, depth - 1) for item in itertools.islice(items, _MAX_ITEMS)]
