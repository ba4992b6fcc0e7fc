"""A source over arrays, in memory or mapped from a file."""

import logging
import mmap
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.data import columns
from controller.data.source import Cells, Ids, Source, Storage, as_array, evenly_spaced, in_python
from controller.errors import ConfigError
from controller.types import Batch, Nest

_log = logging.getLogger("epicycle")

_MAX_BYTES_COPIED = 64 << 20
_BYTES_CHECKED_AT_ONCE = 4 << 20
_MAX_MAPPED_BYTES_CHECKED = 256 << 20
_ROWS_COMPARED = 1024
_MAX_BYTES_COMPARED = 4 << 20


def from_arrays(
    features: Nest, labels: Nest = None, weights: Nest = None, *, allow_nan: bool = False
) -> Source:
    """Returns a source of (features, labels), of (features, labels, weights), or of features alone.

    Each is an array, a DataFrame, or a dict or tuple of these, with one row an example. float64
    becomes float32, which is what Keras layers compute in. A DataFrame is a matrix, or with both
    numbers and text a dict of its columns. A vector of integer labels gives the classes.

    Arrays of over 64 MiB in all, and an `np.memmap`, are not copied: do not change them afterwards.
    NaN gets a warning, unless the features are meant to have it: then pass `allow_nan`.
    """
    if labels is None and weights is not None:
        raise ConfigError("from_arrays takes weights only beside labels.")
    parts = {"features": features, "labels": labels, "weights": weights}
    # Weights have a stricter check of their own.
    warns_of_nan = {"features": not allow_nan, "labels": True, "weights": False}
    given = tuple(
        _to_arrays(part, name, warns_of_nan[name])
        for name, part in parts.items()
        if part is not None
    )
    for weight_array in tf.nest.flatten(given[2:]):
        _require_weights(weight_array)
    size = _count_rows(tf.nest.flatten(given))
    storage = _Arrays(given[0] if len(given) == 1 else given)
    return Source(storage, size, labels=None if labels is None else _class_ids(given[1]))


class _Arrays(Storage):
    """Holds small arrays and text as tensors, and reads the rows of other arrays through NumPy."""

    def __init__(self, arrays: Nest) -> None:
        leaves = tf.nest.flatten(arrays)
        is_mapped = any(map(_is_mapped, leaves))  # Then rows are read ahead, as files are.
        self.is_in_memory = not is_mapped and not any(map(_is_text, leaves))
        is_copied = not is_mapped and sum(leaf.nbytes for leaf in leaves) <= _MAX_BYTES_COPIED

        def stored(array: np.ndarray) -> tf.Tensor | np.ndarray:
            return _to_tensor(array) if is_copied or _is_text(array) else array

        self._arrays = tf.nest.map_structure(stored, arrays)
        self._leaves = tf.nest.flatten(self._arrays)

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        def gather(array: tf.Tensor | np.ndarray) -> tf.Tensor:
            if tf.is_tensor(array):
                return tf.gather(array, ids)
            dtype = tf.as_dtype(columns.computed_dtype(array.dtype))
            shape = [*ids.shape, *array.shape[1:]]
            return in_python(lambda rows: _as_computed(array[rows]), [ids], dtype, shape)

        return tf.nest.map_structure(gather, self._arrays)

    def identities(self, ids: np.ndarray) -> Iterator[bytes]:
        for start in range(0, len(ids), _ROWS_COMPARED):
            arrays = self._rows(ids[start : start + _ROWS_COMPARED])
            for example in zip(*arrays, strict=True):
                yield b"".join(map(_as_bytes, example))

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        count = min(_ROWS_COMPARED, _MAX_BYTES_COMPARED // self._bytes_per_row(ids) + 1)
        return map(_as_bytes, self._rows(evenly_spaced(ids, count)))

    def choose_compared(self, ids: Ids) -> Iterable[np.ndarray]:
        """Chooses every row, unless they are mapped from a large file."""
        ids = as_array(ids)
        row_bytes = self._bytes_per_row(ids)
        if any(map(_is_mapped, self._leaves)):
            ids = evenly_spaced(ids, _MAX_MAPPED_BYTES_CHECKED // row_bytes + 1)
        count = _MAX_BYTES_COPIED // row_bytes + 1
        return (ids[start : start + count] for start in range(0, len(ids), count))

    def contents(self, ids: np.ndarray) -> Nest:
        return tf.nest.pack_sequence_as(self._arrays, self._rows(ids))

    def editable_cells(self, ids: Ids) -> Iterator[Cells]:
        parts = list(self.choose_compared(ids))
        if sum(map(len, parts)) != len(ids):  # There are too many rows to read them all.
            return
        for part in parts:
            example = self.contents(part)
            features, *labels = example if isinstance(example, tuple) else (example,)
            yield tf.nest.flatten(features), tf.nest.flatten(labels)

    def _rows(self, ids: np.ndarray) -> list[np.ndarray]:
        """Returns these rows of each array."""
        return [
            tf.gather(leaf, ids).numpy() if tf.is_tensor(leaf) else _as_computed(leaf[ids])
            for leaf in self._leaves
        ]

    def _bytes_per_row(self, ids: np.ndarray) -> int:
        """Returns the size of the first of these examples, and at least 1."""
        return max(sum(array.nbytes for array in self._rows(ids[:1])), 1)


def _to_arrays(nest: Nest, name: str, warns_of_nan: bool) -> Nest:
    """Makes each leaf an array. Dicts and tuples are structure. A list is data, as in tf.data."""
    if isinstance(nest, pd.DataFrame):
        nest = columns.of_frame(nest)
    if isinstance(nest, dict):
        return {
            key: _to_arrays(value, f"column {key!r}", warns_of_nan) for key, value in nest.items()
        }
    if isinstance(nest, tuple):
        items = [_to_arrays(item, name, warns_of_nan) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    try:
        array = columns.to_array(nest, name)
        _to_tensor(array[:1] if array.ndim else array)  # It fails if TensorFlow lacks the type.
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"from_arrays needs rectangular arrays of one type, unlike the {name}: {error}"
        ) from error
    if warns_of_nan and array.dtype.kind == "f":
        _warn_if_not_finite(array, name)
    return array


def _warn_if_not_finite(array: np.ndarray, name: str) -> None:
    if found := _first_bad_value(array, lambda rows: ~np.isfinite(rows)):
        row, value = found
        _log.warning(
            "Row %d of the %s has %s, and no earlier row has NaN or infinity. Unless the model or "
            "a map fills such values in, the loss will be NaN.",
            row,
            name,
            value,
        )


def _require_weights(weights: np.ndarray) -> None:
    if weights.dtype.kind not in "biuf":
        raise ConfigError("The weights must be numbers.")
    if found := _first_bad_value(weights, lambda rows: ~np.isfinite(rows) | (rows < 0)):
        row, value = found
        raise ConfigError(f"A weight must be finite and at least 0, but example {row} has {value}.")


def _count_rows(arrays: list[np.ndarray]) -> int:
    """Returns the number of rows, which must be the same in every array."""
    lengths = {len(array) if array.ndim else None for array in arrays}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ConfigError(f"from_arrays needs arrays with equally many rows, not {shapes}.")
    return len(arrays[0])


def _first_bad_value(
    array: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray]
) -> tuple[int, np.generic] | None:
    """Returns the first row with a bad value, and that value.

    Of an array that is mapped from a file, only the start is read.
    """
    if not (array.ndim and array.size):
        return None
    row_bytes = array.nbytes // len(array)
    end = len(array)
    if _is_mapped(array):
        end = min(end, _MAX_MAPPED_BYTES_CHECKED // row_bytes + 1)
    count = _BYTES_CHECKED_AT_ONCE // row_bytes + 1
    for start in range(0, end, count):
        rows = _as_computed(array[start : start + count])
        bad = is_bad(rows)
        if bad.any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            return start + int(place[0]), rows[place]
    return None


def _class_ids(labels: Nest) -> np.ndarray | None:
    """Returns the labels if they are a vector of integers, and otherwise None."""
    if not columns.holds_class_ids(labels):
        return None
    return labels.copy() if labels.nbytes <= _MAX_BYTES_COPIED else labels


def _is_mapped(array: object) -> bool:
    """Returns whether the array is mapped from a file, or is a view of one that is."""
    return isinstance(array, mmap.mmap) or (hasattr(array, "base") and _is_mapped(array.base))


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OSU"


def _as_computed(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # It becomes infinity, which has a warning of its own.
        return array.astype(columns.computed_dtype(array.dtype), copy=False)


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    with tf.device("cpu:0"):
        return tf.constant(_as_computed(array))


def _as_bytes(rows: np.ndarray | bytes) -> bytes:
    if isinstance(rows, bytes) or rows.dtype.hasobject:
        return repr(np.asarray(rows, object).tolist()).encode()
    return rows.tobytes()
