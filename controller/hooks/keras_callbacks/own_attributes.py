"""Saves the attributes of a user's callback that has no `state_dict`, and its script's variables.

Arrays, tables and text may be examples, which no checkpoint holds. So a checkpoint gets only these:
a number, a list that gains at most one number or row of scores for each epoch or batch, a dict of
those under the names of metrics or names from the callback's code, and a copy of the model's
weights. Other arrays, lists and text are private: they are kept apart, and only until the run ends.
"""

import collections
import logging
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private
from controller.fingerprints import attributes, digests, members, python_code
from controller.fingerprints.outer_variables import SharedAttribute
from controller.hooks.keras_callbacks import (
    additions,
    attribute_reads,
    callback_states,
    private_values,
)
from controller.hooks.keras_callbacks.effects import Effects
from controller.hooks.keras_callbacks.growth import Growth
from controller.hooks.keras_callbacks.missing_results import Missing
from controller.hooks.keras_callbacks.script_variables import CallbackNamespace, is_of_script
from controller.types import Callback

_log = logging.getLogger("epicycle")

_GIVEN_BY_FIT = ("model", "params", "validation_data")
_MAX_DEPTH = 4  # Of plain objects within one another.
_CLOCKS = frozenset({"monotonic", "now", "perf_counter", "time"})


class OwnAttributes:
    """Finds which attributes of a callback are state, by seeing them change.

    Make it before `on_train_begin`, and call `note_beginning` after that. An attribute of a plain
    object that the callback holds counts too, under a name such as "counter.total".

    Args:
      params: Those that the callback has been given.

    Attributes:
      effects: What the callback's code changes.
      namespace: Its attributes, and the script's variables that it changes.
      given_by_script: What each of those variables held before training.
      safe_keys: The keys of a dict that a checkpoint may hold, as they cannot be from the data.
    """

    def __init__(self, callback: Callback, params: Mapping[str, int]) -> None:
        self._callback = callback
        self._of_keras = {*keras_private.attributes_set_by_keras(type(callback)), *_GIVEN_BY_FIT}
        stock = callback_states.stock_bases(callback)
        self._own_classes = [base for base in type(callback).__mro__[:-1] if base not in stock]
        self.effects = Effects(callback)
        self.namespace = CallbackNamespace(callback, self.effects)
        beginning = python_code.read_methods(callback, ["on_train_begin"], except_of=stock)
        reads_a_clock = not _CLOCKS.isdisjoint(beginning.called)
        plan = (params.get("epochs"), params.get("steps"))
        self._made_by = None if reads_a_clock else digests.of_parts(beginning.digest(), plan)
        # What it works out from the model, such as a table of rates, would differ after a restart.
        self._begins_from_the_model = "model" in beginning.called
        self._code = self.effects.reading.digest()

        self.safe_keys = attribute_reads.literals_in(self._own_classes, self.effects.reading.bodies)
        self.given_by_script = {
            path: additions.snapshot(value)
            for path, value in self._values().items()
            if is_of_script(path)
        }
        self._as_given = self._marks()
        self._as_begun = self._as_given
        self._objects_as_begun = self._values()
        self._growth = Growth()
        self._holders_as_begun: set[str] = set()
        self._changed: set[str] = set()
        self._left_out: set[str] = set()
        self._private: set[str] = set()  # Those that an earlier launch kept apart.
        self._warned_of: set[str] = set()

    def note_beginning(self) -> None:
        """Notes what `on_train_begin` has made."""
        self._as_begun = self._marks()
        self._objects_as_begun = self._values()
        self._holders_as_begun = set(dict(self._namespaces()))
        self._growth.start_from(self._values())

    def note_call(self, logs: object) -> None:
        """Looks at the callback after a call, and learns the names of the metrics."""
        self._growth.look_at(self._values())
        if isinstance(logs, dict):
            self.safe_keys.update(logs)

    def save(self) -> dict[str, Any]:
        """Returns what `on_train_begin` "made", and what has "changed" since.

        It also names the attributes that are "left_out". Those that a later call may read are
        "lost" as well, and those that are no data are "tools". Of a variable that is "added_to" it
        has only the additions. One that is "replaced" is no longer the object that it began as.
        """
        values = self._values_to_save()
        marks = self._marks()
        self._changed |= {name for name, mark in marks.items() if self._as_begun.get(name) != mark}
        changed = self._changed & marks.keys()
        made = {name for name in marks.keys() - changed if self._as_given.get(name) != marks[name]}
        small = {name for name in made if self._is_made_state(values[name])}
        left_out = {name for name in changed if not self._is_state(name, values[name])}
        large = made - small if self._begins_from_the_model else set()
        from_model = {name for name in large if private_values.is_data(values[name])}
        self._left_out = left_out | from_model
        return {
            "code": self._code,
            "names": self.effects.attribute_names,
            "made_by": self._made_by,
            "made": {name: values[name] for name in sorted(small)},
            "changed": {name: values[name] for name in sorted(changed - left_out)},
            "left_out": sorted(self._left_out),
            "lost": sorted(filter(self._may_be_read, self._left_out)),
            "tools": sorted(name for name in left_out if not private_values.is_data(values[name])),
            "made_from_model": sorted(from_model),
            "added_to": sorted(self._added_to()),
            "replaced": sorted(self._replaced()),
        }

    def save_private(self) -> dict[str, object]:
        """Returns those of the attributes that `save` has just left out that a file can hold."""
        values = self._values_to_save()
        names = [name for name in self._left_out if private_values.is_data(values[name])]
        packed = {name: private_values.pack(values[name]) for name in sorted(names)}
        private: dict[str, object] = {
            name: value
            for name, value in packed.items()
            if value and name.rpartition(".")[0] in self._holders_as_begun
        }
        self._warn(packed.keys() - private.keys())
        return private

    def results(self) -> list[str]:
        """Returns the names of its attributes, and of the script's variables, that it changes."""
        of_others = self.effects.reading.assigned - vars(self._callback).keys()
        own = self.effects.changed_attributes - of_others - self._of_keras
        of_script = (name for name in self.namespace.of_script if _is_result(self.namespace[name]))
        return sorted({*own, *of_script})

    def was_edited_since(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether `saved` comes from other code, or from other arguments."""
        if "code" not in saved:  # Format 2 has only what a `state_dict` returned.
            return "own" not in saved
        return bool(saved["code"] != self._code)

    def load(self, saved: Mapping[str, Any]) -> None:
        """Gives the callback the attributes that `save` returned, and any that are "private"."""
        private = {
            name: private_values.unpack(*packed)
            for name, packed in saved.get("private", {}).items()
        }
        from_model = {
            name: private.pop(name) for name in saved.get("made_from_model", ()) if name in private
        }
        values = {**saved.get("changed", {}), **private}
        self._changed.update(values)
        self._private.update(private)
        # What `on_train_begin` has just worked out from the time, or under an edit, is newer.
        if self._made_by and saved.get("made_by") == self._made_by:
            values |= saved["made"] | from_model
        namespaces = dict(self._namespaces())
        for path, value in values.items():
            holder, _, name = path.rpartition(".")
            if holder in namespaces:
                present = namespaces[holder].get(name)
                namespaces[holder][name] = self._restored(path, present, value, saved)
            if path not in saved.get("private", ()):
                for item in value if isinstance(value, list) else [value]:
                    self.safe_keys.update(item if isinstance(item, dict) else ())
        self._growth.start_from(self._values())

    def _restored(
        self, path: str, present: object, value: object, saved: Mapping[str, Any]
    ) -> object:
        """Returns what is to take the place of `present`, given the `value` that was saved."""
        if isinstance(present, Missing):  # Another callback fills it too, and has been edited.
            return present
        if path in saved.get("added_to", ()) and path in self.given_by_script:
            value = self.given_by_script[path].with_added(value)
        if path in saved.get("replaced", ()):  # The script may have another use for `present`.
            return value
        if isinstance(present, np.ndarray) and _is_alike(present, value):
            present[...] = value
            return present
        return _refilled(present, value)

    def _namespaces(self) -> Iterator[tuple[str, MutableMapping[str, object]]]:
        """Yields the callback's namespace under "", and each plain object's by its path."""
        yield "", self.namespace
        seen = {id(self._callback)}
        queue = collections.deque(
            (name, value) for name, value in self.namespace.items() if name not in self._of_keras
        )
        while queue:
            path, value = queue.popleft()
            if id(value) not in seen and path.count(".") < _MAX_DEPTH and _is_holder(value):
                seen.add(id(value))
                yield path, vars(value)
                queue.extend((f"{path}.{name}", item) for name, item in vars(value).items())

    def _values(self) -> dict[str, object]:
        """Returns the script's variables, and the user's attributes if it has no `state_dict`."""
        callback = self._callback
        has_attributes = not (hasattr(callback, "state_dict") or keras_compat.is_stock(callback))
        values = {}
        for holder, namespace in self._namespaces():
            for name, value in namespace.items():
                path = f"{holder}.{name}" if holder else name
                is_wanted = is_of_script(path) or (has_attributes and path not in self._of_keras)
                if is_wanted and not (callable(value) or _is_holder(value)):
                    values[path] = value
        return values

    def _values_to_save(self) -> dict[str, object]:
        """Returns the values without what the script had put in them."""
        values = self._values()
        for path in self._added_to():
            values[path] = self.given_by_script[path].added_in(values[path])
        return values

    def _added_to(self) -> list[str]:
        """Returns the script's lists and dicts that still hold all that they were given."""
        values = self._values()
        containers = [path for path, value in values.items() if isinstance(value, list | dict)]
        given = self.given_by_script
        return [
            path for path in containers if path in given and given[path].is_within(values[path])
        ]

    def _replaced(self) -> list[str]:
        """Returns the arrays and the script's variables that have been assigned another object."""
        return [
            path
            for path, value in self._values().items()
            if value is not self._objects_as_begun.get(path)
            and (is_of_script(path) or isinstance(value, np.ndarray))
        ]

    def _marks(self) -> dict[str, object]:
        return {name: additions.mark_of(value) for name, value in self._values().items()}

    def _is_made_state(self, value: object) -> bool:
        """Returns whether something that `on_train_begin` has made is to be saved."""
        return self._is_score(value) or self._is_fixed_state(value)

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
            key in self.safe_keys or (isinstance(key, int) and self._growth.is_gradual(name))
            for key in value
        )
        return has_safe_keys and all(
            _is_number(item) or self._is_history(f"{name}/{key}", item)
            for key, item in value.items()
        )

    def _is_history(self, path: str, value: object) -> bool:
        is_list_of_scores = isinstance(value, list) and all(map(self._is_score, value))
        return is_list_of_scores and self._growth.is_gradual(path)

    def _is_score(self, value: object) -> bool:
        """Returns whether it is a number, or a dict of them under names that are safe."""
        if isinstance(value, dict):
            return set(value) <= self.safe_keys and all(map(_is_number, value.values()))
        return _is_number(value)

    def _may_be_read(self, path: str) -> bool:
        if "." in path:
            return True
        if variable := self.namespace.of_script.get(path):
            if isinstance(variable, SharedAttribute):
                return True
            return attribute_reads.may_read_variable(variable.name, self.effects.reading.bodies)
        return attribute_reads.may_outlive_a_call(path, self._own_classes)

    def _warn(self, names: set[str]) -> None:
        if names := names - self._warned_of:
            self._warned_of |= names
            _log.warning(
                "The %s of %s cannot be saved, so a restart is refused if it needs them. To "
                "save them, give it state_dict(self), which returns a dict, and "
                "load_state_dict(self, state).",
                ", ".join(sorted(names)),
                type(self._callback).__name__,
            )


def _refilled(present: object, value: object) -> object:
    """Returns `value`, in the container that is there already, which the script may share."""
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
        return present
    if isinstance(present, dict) and isinstance(value, dict):
        # A defaultdict makes an item of the right kind, which may be another defaultdict.
        look_up = present.__getitem__ if getattr(present, "default_factory", None) else present.get
        items = {key: _refilled(look_up(key), item) for key, item in value.items()}
        present.clear()
        present.update(items)
        return present
    return value


def _is_alike(array: np.ndarray, value: object) -> bool:
    """Returns whether `value` can be written into the array."""
    if not (isinstance(value, np.ndarray) and array.flags.writeable):
        return False
    return (array.shape, array.dtype) == (value.shape, value.dtype)


def _is_result(value: object) -> bool:
    """Returns False for a tool, such as a progress bar, which holds nothing of the training."""
    return _is_number(value) or private_values.is_data(value) or _is_holder(value)


def _is_holder(value: object) -> bool:
    """Returns whether it is a namespace, or of a user's class that only holds attributes."""
    if isinstance(value, attributes.NAMESPACES):
        return True
    is_the_users = all(map(members.is_the_users, type(value).__mro__[:-1]))
    return is_the_users and hasattr(value, "__dict__") and not callable(value)


def _is_number(value: object) -> bool:
    if isinstance(value, tf.Tensor | np.ndarray):
        return value.ndim == 0 and np.asarray(value).dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | np.number | np.bool_)
