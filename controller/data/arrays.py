"""A source over arrays, in memory or mapped from a file."""

import logging
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.data import columns
from controller.data.source import Cells, Source, Storage, in_python, spread
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")

_MAX_BYTES_COPIED = 64 << 20
_BYTES_CHECKED_AT_ONCE, _MAX_MAPPED_BYTES_CHECKED = 4 << 20, 256 << 20
_ROWS_COMPARED, _MAX_BYTES_COMPARED = 1024, 4 << 20


def from_arrays(
    features: Any, labels: Any = None, weights: Any = None, *, allow_nan: bool = False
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
    given = tuple(
        _to_arrays(part, name, name == "weights" or (allow_nan and name == "features"))
        for name, part in parts.items()
        if part is not None
    )
    for leaf in tf.nest.flatten(given[2:]):
        _require_weights(leaf)
    leaves = tf.nest.flatten(given)
    lengths = {len(leaf) if leaf.ndim else None for leaf in leaves}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(leaf.shape) for leaf in leaves)
        raise ConfigError(f"from_arrays needs arrays with equally many rows, not {shapes}.")
    storage = _Arrays(given[0] if len(given) == 1 else given)
    return Source(storage, len(leaves[0]), None if labels is None else _classes(given[1]))


class _Arrays(Storage):
    def __init__(self, arrays: Any) -> None:
        leaves = tf.nest.flatten(arrays)
        is_mapped = any(map(_is_mapped, leaves))  # Then rows are read ahead, as files are.
        self.is_in_memory = not is_mapped and not any(map(_is_text, leaves))
        is_copied = not is_mapped and sum(a.nbytes for a in leaves) <= _MAX_BYTES_COPIED

        def stored(array: np.ndarray) -> Any:
            return _to_tensor(array) if is_copied or _is_text(array) else array

        self._arrays = tf.nest.map_structure(stored, arrays)
        self._leaves = tf.nest.flatten(self._arrays)

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        def gather(array: Any) -> tf.Tensor:
            if tf.is_tensor(array):
                return tf.gather(array, ids)
            dtype, shape = tf.as_dtype(_dtype_of(array)), [*ids.shape, *array.shape[1:]]
            return in_python(lambda rows: _as_computed(array[rows]), [ids], dtype, shape)

        return tf.nest.map_structure(gather, self._arrays)

    def identities(self, ids: np.ndarray) -> Iterator[bytes]:
        for start in range(0, len(ids), _ROWS_COMPARED):
            rows = zip(*self._rows(ids[start : start + _ROWS_COMPARED]), strict=True)
            yield from (b"".join(map(_as_bytes, row)) for row in rows)

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        row_bytes = sum(each.nbytes for each in self._rows(ids[:1]))
        count = min(_ROWS_COMPARED, _MAX_BYTES_COMPARED // max(row_bytes, 1) + 1)
        return map(_as_bytes, self._rows(spread(ids, count)))

    def choose_compared(self, ids: np.ndarray) -> Iterable[np.ndarray]:
        """Every row counts, unless they are mapped from a large file."""
        row_bytes = max(sum(each.nbytes for each in self._rows(ids[:1])), 1)
        if any(map(_is_mapped, self._leaves)):
            ids = spread(ids, _MAX_MAPPED_BYTES_CHECKED // row_bytes + 1)
        count = _MAX_BYTES_COPIED // row_bytes + 1
        return (ids[start : start + count] for start in range(0, len(ids), count))

    def contents(self, ids: np.ndarray) -> Any:
        return tf.nest.pack_sequence_as(self._arrays, self._rows(ids))

    def editable_cells(self, ids: np.ndarray) -> Iterator[Cells]:
        parts = list(self.choose_compared(ids))
        for part in parts if sum(map(len, parts)) == len(ids) else ():
            example = self.contents(part)
            features, *labels = example if isinstance(example, tuple) else (example,)
            yield tf.nest.flatten(features), tf.nest.flatten(labels)

    def _rows(self, ids: np.ndarray) -> list[np.ndarray]:
        return [
            tf.gather(leaf, ids).numpy() if tf.is_tensor(leaf) else _as_computed(leaf[ids])
            for leaf in self._leaves
        ]


def _to_arrays(nest: Any, name: str, is_unchecked: bool) -> Any:
    """Dicts and tuples are structure. A list is data, as it is to tf.data."""
    if isinstance(nest, pd.DataFrame):
        nest = columns.of_frame(nest)
    if isinstance(nest, dict):
        return {
            key: _to_arrays(value, f"column {key!r}", is_unchecked) for key, value in nest.items()
        }
    if isinstance(nest, tuple):
        return tuple(_to_arrays(each, name, is_unchecked) for each in nest)
    try:
        array = columns.to_array(nest, name)
        _to_tensor(array[:1] if array.ndim else array)
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"from_arrays needs rectangular arrays of one type, unlike the {name}: {error}"
        ) from error
    is_checked = array.dtype.kind == "f" and not is_unchecked
    if is_checked and (found := _first(array, lambda rows: ~np.isfinite(rows))):
        _log.warning(
            "Row %d of the %s has %s, and no earlier row has NaN or infinity. Unless the model or "
            "a map fills such values in, the loss will be NaN.",
            found[0],
            name,
            found[1],
        )
    return array


def _require_weights(weights: np.ndarray) -> None:
    if weights.dtype.kind not in "biuf":
        raise ConfigError("The weights must be numbers.")
    if found := _first(weights, lambda rows: ~np.isfinite(rows) | (rows < 0)):
        raise ConfigError(
            f"A weight must be finite and at least 0, but example {found[0]} has {found[1]}."
        )


def _first(array: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray]) -> tuple[int, Any] | None:
    """The first row with a bad value, and that value. Of a mapped array only the start is read."""
    if not (array.ndim and array.size):
        return None
    row_bytes = array.nbytes // len(array)
    end = _MAX_MAPPED_BYTES_CHECKED // row_bytes + 1 if _is_mapped(array) else len(array)
    for start in range(0, min(end, len(array)), count := _BYTES_CHECKED_AT_ONCE // row_bytes + 1):
        rows = _as_computed(array[start : start + count])
        if (bad := is_bad(rows)).any():
            place = np.unravel_index(bad.argmax(), bad.shape)
            return start + int(place[0]), rows[place]
    return None


def _classes(labels: Any) -> np.ndarray | None:
    if not (isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu"):
        return None
    return labels.copy() if labels.nbytes <= _MAX_BYTES_COPIED else labels


def _is_mapped(array: Any) -> bool:
    return isinstance(array, mmap.mmap) or (hasattr(array, "base") and _is_mapped(array.base))


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OSU"


def _dtype_of(array: np.ndarray) -> np.dtype[Any]:
    native = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    return np.dtype(np.float32) if native == np.float64 else native


def _as_computed(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # It becomes infinity, which has a warning of its own.
        return array.astype(_dtype_of(array), copy=False)


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    with tf.device("cpu:0"):
        return tf.constant(_as_computed(array))


def _as_bytes(rows: Any) -> bytes:
    is_text = isinstance(rows, bytes) or rows.dtype.hasobject
    return repr(np.asarray(rows, object).tolist()).encode() if is_text else rows.tobytes()
