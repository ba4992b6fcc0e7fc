"""What a checkpoint keeps of a Keras callback, and which callbacks need each batch."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, keras_private
from controller.support import files
from controller.types import Callback

CALLBACKS = (keras.callbacks.Callback, tf_keras.callbacks.Callback)
TRAIN_BATCH_METHODS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"
TEST_BATCH_METHODS = "on_test_batch_begin", "on_test_batch_end"

_CALLBACK_LISTS = (keras.callbacks.CallbackList, tf_keras.callbacks.CallbackList)


def is_a(callback: object, name: str) -> bool:
    """Returns whether it is either library's stock callback of that name, or a subclass."""
    kinds = (getattr(library.callbacks, name, None) for library in (keras, tf_keras))
    return isinstance(callback, tuple(filter(None, kinds)))


def stock_bases(callback: Callback) -> list[type]:
    """Returns those of a callback's classes that come with Keras, from the most derived."""
    return [base for base in type(callback).__mro__ if keras_compat.is_stock_class(base)]


def flattened(listed: Iterable[object]) -> list[Any]:
    """Returns the items of nested lists and of each `CallbackList`, which holds no state."""
    found = []
    for item in listed:
        if isinstance(item, list | tuple):
            found += flattened(item)
        elif isinstance(item, _CALLBACK_LISTS):
            # Epicycle shows progress itself, and a list only adds a bar for `fit`'s sake.
            found += flattened(
                inner for inner in item.callbacks if not is_a(inner, "ProgbarLogger")
            )
        else:
            found.append(item)
    return found


def needs_batches(callback: Callback, method_names: tuple[str, ...]) -> bool:
    """Returns whether any of these batch methods does something.

    Several stock callbacks have batch methods that do nothing at their usual settings.
    """
    methods = [getattr(callback, name) for name in method_names]
    if not all(map(_is_of_keras, methods)):
        return True
    owners = {getattr(method, "__qualname__", "").partition(".")[0] for method in methods}
    if owners & {"BackupAndRestore", "ModelCheckpoint"}:
        return bool(callback.save_freq != "epoch")
    if "TensorBoard" in owners:
        return callback.update_freq != "epoch" or keras_private.profiles_batches(callback)
    return bool(owners - {"Callback", "TerminateOnNaN"})  # The trainer looks for NaN itself.


def save(callback: Callback) -> dict[str, Any]:
    """Returns a callback's state: its stock "attributes", any CSV "file", and its "own" state."""
    present = vars(callback)
    attributes = {name: present[name] for name in _stock_attributes(callback) if name in present}
    if weights := attributes.get("best_weights"):  # tf_keras lists vocabularies among them.
        attributes["best_weights"] = [
            tf.constant(weight) if _is_text(weight) else weight for weight in weights
        ]
    state: dict[str, Any] = {"attributes": attributes}
    if is_a(callback, "CSVLogger") and files.exists(callback.filename):
        state["file"] = files.read(callback.filename)
    if hasattr(callback, "state_dict"):
        state["own"] = callback.state_dict()
    return state


def stock_part(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a saved state without all that the user's own code has made."""
    return {name: state[name] for name in ("attributes", "file") if name in state}


def put_back_file(callback: Callback, state: Mapping[str, Any]) -> None:
    """Gives a CSVLogger's file the rows in `state`, unless it appends to one that has others."""
    if "file" not in state:
        return
    path = callback.filename
    found = files.read(path) if files.exists(path) else b""
    has_only_its_rows = state["file"].startswith(found)
    if found != state["file"] and (has_only_its_rows or not callback.append):
        files.write(path, state["file"])


def reset_header(callback: Callback) -> None:
    """Has a CSVLogger write its header again, as it does not once `begin_again` had it append."""
    if is_a(callback, "CSVLogger"):
        callback.append_header = True


def begin_again(callback: Callback, state: Mapping[str, Any]) -> None:
    """Calls `on_train_begin` after a restart, without letting a CSVLogger empty its file."""
    if "file" not in state:
        callback.on_train_begin({})
        return
    put_back_file(callback, state)
    path = callback.filename
    if files.exists(path) and files.read(path).startswith(state["file"]):
        files.write(path, state["file"])  # This drops later epochs, which will come again.
    appends = callback.append
    callback.append = True
    try:
        callback.on_train_begin({})
    finally:
        callback.append = appends


def load(callback: Callback, state: Mapping[str, Any]) -> None:
    """Gives a callback the state that `save` returned."""
    attributes = dict(state["attributes"])
    if weights := attributes.get("best_weights"):
        attributes["best_weights"] = [
            weight.numpy() if tf.is_tensor(weight) else weight for weight in weights
        ]
    vars(callback).update(attributes)
    if "own" in state and hasattr(callback, "load_state_dict"):
        callback.load_state_dict(state["own"])


def _stock_attributes(callback: Callback) -> list[str]:
    kept = keras_private.CALLBACK_STATE.items()
    return [name for kind, names in kept if is_a(callback, kind) for name in names]


def _is_of_keras(method: object) -> bool:
    return str(getattr(method, "__module__", "")).startswith(("keras.", "tf_keras."))


def _is_text(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.hasobject
