"""Hashes every row of a data set that can be read in bulk, far faster than example by example."""

import math
from typing import Any, TypeAlias

import numpy as np

from controller.data import rows

# It has `__len__` and `__getitem__`, and no base class says so.
Indexable: TypeAlias = Any

_BYTES_AT_ONCE = 4 << 20
_MAX_ARROW_BYTES = 64 << 20  # Arrow's rows are hashed through Python, and so more slowly.


def keys_of(examples: Indexable) -> np.ndarray | None:
    """Returns a uint64 for each row as it is stored, or None if that would take too long."""
    package = type(examples).__module__.partition(".")[0]
    if package == "datasets" and hasattr(examples, "with_format"):
        return _of_hugging_face(examples)
    if package in ("numpy", "h5py", "zarr") and hasattr(examples, "shape"):
        return _of_array(examples)
    return None


def _of_array(array: Indexable) -> np.ndarray | None:
    size = math.prod(array.shape) * array.dtype.itemsize
    if size > rows.MAX_BYTES_READ:
        return None
    return np.concatenate([rows.keys_of(np.asarray(array[span])) for span in _spans(array, size)])


def _of_hugging_face(dataset: Indexable) -> np.ndarray | None:
    # A selection shares the table that it was made from.
    size = dataset.data.nbytes * len(dataset) // dataset.data.num_rows
    if size > _MAX_ARROW_BYTES:
        return None
    stored = dataset.with_format("arrow")  # It decodes no image, and applies no transform.
    keys = []
    for span in _spans(dataset, size):
        texts = [ascii(row).encode() for row in stored[span].to_pylist()]
        keys.append(rows.keys_of(np.array(texts, object)))
    return np.concatenate(keys)


def _spans(examples: Indexable, size: int) -> list[slice]:
    count = len(examples) * _BYTES_AT_ONCE // max(size, 1) + 1
    return [slice(start, start + count) for start in range(0, len(examples), count)]
