"""Keeps a call's training data as it was handed in, for a replay to read.

Only a PyDataset needs that, since its `on_epoch_end` may shuffle it. It is copied before the call,
and a replay reads a copy of that copy. So the script's own object is never moved on.
"""

import copy

import numpy as np

from controller.compat.keras_compat import PY_DATASETS
from controller.errors import ConfigError
from controller.keras_fit import inputs
from controller.keras_fit.inputs import SplitData

# Every call pays for this copy. A larger array is likelier to hold the examples than their order.
_MAX_BYTES_KEPT = 16 << 20


def kept(data: SplitData) -> SplitData:
    """Returns the data in a form that the call's epochs will not change."""
    return _copied(data, _MAX_BYTES_KEPT, {}) if inputs.is_py_dataset(data) else data


def for_a_replay(data: SplitData) -> SplitData:
    """Returns what a replay may read, given what `kept` returned."""
    if not inputs.is_py_dataset(data):
        return data
    return _copied(data, np.inf if _has_epoch_methods(data) else 0, {})


def require_rereadable(data: SplitData) -> None:
    """Refuses data whose batches are gone once they have been read."""
    if inputs.is_generator(data):
        raise ConfigError(
            "This call cannot be replayed, since it read a generator, which gives each batch only "
            "once. Give fit arrays, a tf.data.Dataset or a PyDataset. "
            "tf.data.Dataset.from_generator makes one of those from a generator's function."
        )


def _has_epoch_methods(dataset: SplitData) -> bool:
    """Returns whether the dataset's own classes do anything between epochs."""
    own_classes = [kind for kind in type(dataset).__mro__ if kind not in PY_DATASETS]
    return any({"on_epoch_begin", "on_epoch_end"} & vars(kind).keys() for kind in own_classes)


def _copied(value: object, max_bytes: float, copies: dict[int, object]) -> object:
    """Copies a dataset with its lists, dicts, arrays and inner datasets, and shares the rest.

    Args:
      max_bytes: A larger array is shared.
      copies: By id, the datasets that have been copied so far.
    """
    if type(value) in (list, dict, set):
        return copy.copy(value)
    if type(value) is np.ndarray and value.nbytes <= max_bytes and value.flags.writeable:
        return value.copy()
    if not (isinstance(value, PY_DATASETS) and type(value).__new__ is object.__new__):
        return value
    if hasattr(value, "__del__"):  # The copy's end could close the files that both use.
        return value
    if id(value) not in copies:
        duplicate = copies[id(value)] = object.__new__(type(value))
        for name, attribute in vars(value).items():
            vars(duplicate)[name] = _copied(attribute, max_bytes, copies)
    return copies[id(value)]
