"""Hashes arrays row by row, so that a row is recognised wherever it stands."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from controller.support import file_digests

# A column has a row for each example, and each row may have any shape.
Column: TypeAlias = np.ndarray | tf.RaggedTensor | tf.SparseTensor

MAX_BYTES_READ = 256 << 20  # No more than this is read of data that is on a disk.
_BYTES_AT_ONCE = 16 << 20
_ROWS_RANKED = 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def keys_of(column: Column) -> np.ndarray:
    """Returns a uint64 for each row of an array, or of a ragged or sparse tensor."""
    if isinstance(column, tf.RaggedTensor):
        column = column.to_sparse()
    if isinstance(column, tf.SparseTensor):
        places = column.indices.numpy()
        cells = combined([keys_of(places[:, 1:]), keys_of(column.values.numpy())])
        keys = np.zeros(int(column.dense_shape[0]), np.uint64)
        np.add.at(keys, places[:, 0], cells)
        return keys
    if not column.size:
        return np.zeros(len(column), np.uint64)
    if is_paths(column):
        column = _stand_ins_for_files([os.fsdecode(path) for path in column])
    with tf.device("cpu:0"):
        hashed = [tf.fingerprint(_comparable(chunk)).numpy() for chunk in _chunks(column)]
    return np.concatenate(hashed).view(np.uint64).ravel()


def combined(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one key for each row, from the keys of its cells."""

    def mix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        mixed = (first * _MULTIPLIER + second) * _MULTIPLIER
        return mixed ^ (mixed >> np.uint64(29))

    return functools.reduce(mix, columns)


def digest_of_keys(keys: np.ndarray) -> str:
    """Returns a digest that is the same for any order of the keys."""
    return f"{int(keys.sum(dtype=np.uint64)):016x}"


def digest_in_order(keys: np.ndarray) -> str:
    """Returns a digest that changes with the order of the keys."""
    return digest_of_keys(combined([keys, np.arange(len(keys), dtype=np.uint64)]))


def digest_in_any_order(columns: Sequence[np.ndarray]) -> str:
    """Returns a digest of a table that is the same for any order of its rows."""
    return digest_of_keys(combined([keys_of(column) for column in within_budget(columns)]))


def within_budget(columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the columns, or evenly spaced rows of them if they map large files."""
    mapped_bytes = sum(column.nbytes for column in columns if isinstance(column, np.memmap))
    stride = -(-mapped_bytes // MAX_BYTES_READ)  # The division rounds up.
    return [column[::stride] if stride > 1 else column for column in columns]


def magnitudes(column: Column) -> list[float]:
    """Returns two sums over a column of floats, which rounding barely moves. Others have none."""
    if not isinstance(column, np.ndarray) or column.dtype.kind != "f" or not column.size:
        return []
    weights = np.sin(np.arange(1, column[0].size + 1, dtype=np.float32))
    whole = positive = 0.0
    for chunk in _chunks(column):
        with np.errstate(all="ignore"):
            projected = (chunk.reshape(len(chunk), -1) @ weights).astype(np.float64)
        projected = projected[np.isfinite(projected)]
        whole += np.abs(projected).sum()
        positive += np.maximum(projected, 0).sum()
    return [float(whole), float(positive)]


def order_of(column: Column) -> str | None:
    """Returns a digest of how the first rows rank, which scaling a column does not change.

    It is None if their values do not tell one order of the rows from another.
    """
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "biufSU" or not column.size:
        return None
    first_rows = column[:_ROWS_RANKED]
    cells = first_rows.reshape(len(first_rows), -1)
    candidates = cells.T[:: max(cells.shape[1] // 16, 1)]
    rankings = (np.unique(values, return_inverse=True)[1] for values in candidates)
    ranks = max(rankings, key=np.max)  # The most distinct values tell the most.
    return digest_in_order(ranks.astype(np.uint64)) if ranks.any() else None


def is_permutation(array: np.ndarray) -> bool:
    """Returns whether it is an order in which to read rows, and so no data itself."""
    return is_selection(array, len(array)) and len(array) > 2


def is_selection(array: np.ndarray, size: int) -> bool:
    """Returns whether it could be the indices of different rows among `size`."""
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        return False
    return 0 <= array.min() <= array.max() < size and len(np.unique(array)) == len(array)


def is_paths(column: object) -> bool:
    """Returns whether it is a vector of paths to files, to judge by its first and last cells."""
    if not isinstance(column, np.ndarray) or column.ndim != 1 or not len(column):
        return False
    return _is_file(column[0]) and _is_file(column[-1])


def _is_file(cell: object) -> bool:
    return isinstance(cell, str | bytes | os.PathLike) and os.path.isfile(cell)


def _stand_ins_for_files(paths: Sequence[str]) -> np.ndarray:
    """Returns each file's name within their common folder, with a digest of its contents.

    Such a name may give a label, and the place of the folder cannot.
    """
    paths = [os.path.abspath(path) for path in paths]
    common = len(os.path.commonpath(paths))
    contents = file_digests.describe(paths)
    names = [path[common:] for path in paths]
    pairs = zip(names, contents, strict=True)
    return np.array([os.fsencode(f"{name} {content}") for name, content in pairs], object)


def _chunks(column: np.ndarray) -> Iterator[np.ndarray]:
    count = _BYTES_AT_ONCE // max(column[:1].nbytes, 1) + 1
    return (column[start : start + count] for start in range(0, len(column), count))


def _comparable(rows: np.ndarray) -> np.ndarray:
    """Returns the rows in a type that TensorFlow hashes, and that a mere cast does not change."""
    kind = rows.dtype.kind
    if kind == "f":
        with np.errstate(over="ignore"):
            return rows.astype(np.float32, copy=False)
    if kind in "biumM":
        is_wide = rows[0].size > 16 and rows.dtype.isnative and kind in "biu"
        return rows if is_wide else rows.astype(np.int64)
    cells = rows[:, None] if kind == "V" else rows.reshape(len(rows), -1)
    return np.array([b"\0".join(map(_as_bytes, row)) for row in cells], object)


def _as_bytes(cell: object) -> bytes:
    """Returns the bytes that stand for a cell. An object of an unknown kind gives only its type."""
    if isinstance(cell, tf.Tensor) and not tf.is_symbolic_tensor(cell):
        cell = cell.numpy()
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, np.ndarray | np.generic) and not cell.dtype.hasobject:
        return cell.item().encode(errors="replace") if isinstance(cell, str) else cell.tobytes()
    if isinstance(cell, list | tuple | np.ndarray):
        return b",".join(map(_as_bytes, cell))
    if isinstance(cell, dict):
        return _as_bytes(list(cell.items()))
    is_plain = cell is None or isinstance(cell, str | int | float | os.PathLike)
    return (str(cell) if is_plain else type(cell).__name__).encode(errors="replace")
