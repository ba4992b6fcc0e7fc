"""What a checkpoint keeps of a Keras callback, and which callbacks need each batch."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, keras_private
from controller.support import files

_log = logging.getLogger("epicycle")

CALLBACKS = (keras.callbacks.Callback, tf_keras.callbacks.Callback)
TRAIN_BATCH_METHODS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"
TEST_BATCH_METHODS = "on_test_batch_begin", "on_test_batch_end"

_CALLBACK_LISTS = (keras.callbacks.CallbackList, tf_keras.callbacks.CallbackList)
_GIVEN_BY_FIT = ("model", "params", "validation_data")


def is_a(callback: Any, name: str) -> bool:
    """Whether it is the stock callback of that name, from either library, or a subclass."""
    kinds = (getattr(library.callbacks, name, None) for library in (keras, tf_keras))
    return isinstance(callback, tuple(filter(None, kinds)))


def flattened(listed: Iterable[Any]) -> list[Any]:
    """Returns the callbacks in nested lists and in each `CallbackList`, which holds no state."""
    found = []
    for each in listed:
        if isinstance(each, list | tuple):
            found += flattened(each)
        elif isinstance(each, _CALLBACK_LISTS):
            # Epicycle shows progress itself, and a list only adds a bar for `fit`'s sake.
            found += flattened(c for c in each.callbacks if not is_a(c, "ProgbarLogger"))
        else:
            found.append(each)
    return found


def needs_batches(callback: Any, methods: tuple[str, ...]) -> bool:
    """Several stock callbacks have batch methods that do nothing at their usual settings."""
    owners = {
        getattr(getattr(callback, name), "__qualname__", "").partition(".")[0]
        for name in methods
        if _is_of_keras(getattr(callback, name))
    }
    if not all(_is_of_keras(getattr(callback, name)) for name in methods):
        return True
    if "ModelCheckpoint" in owners:
        return bool(callback.save_freq != "epoch")
    if "TensorBoard" in owners:
        return callback.update_freq != "epoch" or keras_private.profiles_batches(callback)
    return bool(owners - {"Callback", "TerminateOnNaN"})  # The trainer looks for NaN itself.


def save(callback: Any) -> dict[str, Any]:
    found = vars(callback)
    attributes = {name: found[name] for name in _stock_attributes(callback) if name in found}
    if weights := attributes.get("best_weights"):  # tf_keras lists vocabularies among them.
        attributes["best_weights"] = [tf.constant(w) if _is_text(w) else w for w in weights]
    state: dict[str, Any] = {"attributes": attributes}
    if is_a(callback, "CSVLogger") and files.exists(callback.filename):
        state["file"] = files.read(callback.filename)
    if hasattr(callback, "state_dict"):
        state["own"] = callback.state_dict()
    return state


def begin_again(callback: Any, state: Mapping[str, Any]) -> None:
    """Calls `on_train_begin` after a restart, which in a CSVLogger would empty the file."""
    if "file" not in state:
        callback.on_train_begin(None)
        return
    path, appends = callback.filename, callback.append
    if not (appends and files.exists(path)) or files.read(path).startswith(state["file"]):
        files.write(path, state["file"])  # Later epochs will come again.
    callback.append = True
    try:
        callback.on_train_begin(None)
    finally:
        callback.append = appends


def load(callback: Any, state: Mapping[str, Any]) -> None:
    attributes = dict(state["attributes"])
    if weights := attributes.get("best_weights"):
        attributes["best_weights"] = [w.numpy() if tf.is_tensor(w) else w for w in weights]
    vars(callback).update(attributes)
    if "own" in state and hasattr(callback, "load_state_dict"):
        callback.load_state_dict(state["own"])


class UnsavedAttributes:
    """Names those of a user's callback. Make it once `on_train_begin` has been called."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._is_covered = hasattr(callback, "state_dict") or keras_compat.is_stock(callback)
        self._seen = self._marks()
        inits = filter(None, (vars(kind).get("__init__") for kind in type(callback).__mro__))
        settings = {name for init in inits for name in inspect.signature(init).parameters}
        self._named: set[str] = set()
        self._warn({name for name in self._seen if name.lstrip("_") not in settings})

    def check(self) -> None:
        """For those that passed for settings, or were made later."""
        marks = self._marks()
        self._warn({name for name, mark in marks.items() if self._seen.get(name) != mark})

    def _marks(self) -> dict[str, Any]:
        if self._is_covered:
            return {}
        of_keras = keras_private.attributes_set_by_keras(type(self._callback))
        return {
            name: _mark(value)
            for name, value in vars(self._callback).items()
            if name not in of_keras and name not in _GIVEN_BY_FIT and not callable(value)
        }

    def _warn(self, names: set[str]) -> None:
        if names := names - self._named:
            self._named |= names
            _log.warning(
                "No checkpoint holds the %s of %s, so a restart loses what training has put there. "
                "To save them, give it state_dict(self), which returns a dict, and "
                "load_state_dict(self, state).",
                ", ".join(sorted(names)),
                type(self._callback).__name__,
            )


def _mark(value: Any) -> Any:
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    return id(value), len(value) if isinstance(value, list | dict | set) else None


def _stock_attributes(callback: Any) -> list[str]:
    kept = keras_private.CALLBACK_STATE.items()
    return [name for kind, names in kept if is_a(callback, kind) for name in names]


def _is_of_keras(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(("keras.", "tf_keras."))


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.hasobject
