"""A file of uncompressed rows, of which any one can be read without an index in memory.

It has three sections. The first has a key of each row's content. The second has a record of one
size for each row, with its numbers and the place of its text. The third has that text.
"""

import hashlib
import itertools
import math
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
import tensorflow as tf

from controller.data import rows
from controller.data.source import Ids, as_array
from controller.errors import ConfigError
from controller.support import files

_KEY_BYTES = 8
_KEYS_AT_ONCE = 1 << 17


class RowFormat:
    """Says where everything is in such a file.

    Args:
      specs: Describe the arrays of one row. Their shapes must be known.
      size: The number of rows.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec], size: int) -> None:
        self.specs = specs
        self.size = size
        self.text_cells = sum(math.prod(spec.shape) for spec in specs if spec.dtype == tf.string)
        fields = [
            (str(number), spec.dtype.as_numpy_dtype, tuple(spec.shape))
            for number, spec in enumerate(specs)
            if spec.dtype != tf.string
        ]
        if self.text_cells:
            fields += [("lengths", np.uint32, (self.text_cells,)), ("start", np.int64, ())]
        self.record = np.dtype(fields)
        self.records_start = size * _KEY_BYTES
        self.text_start = self.records_start + size * self.record.itemsize


def write(file: BinaryIO, row_format: RowFormat, parts: Iterable[Sequence[np.ndarray]]) -> None:
    """Writes the rows. Each part has an array for each spec, and its text is bytes."""
    first = 0
    text_end = row_format.text_start
    for arrays in parts:
        count = len(arrays[0])
        records = np.zeros(count, row_format.record)
        texts = [np.empty((count, 0), object)]
        for number, array in enumerate(arrays):
            if array.dtype.hasobject:
                texts.append(array.reshape(count, -1))
            else:
                records[str(number)] = array
        keys = _keys_of(records.view(np.uint8).reshape(count, -1))
        if row_format.text_cells:
            cells = np.concatenate(texts, axis=1)
            keys = rows.combined([keys, _keys_of(cells)])
            lengths = np.fromiter(map(len, cells.flat), np.int64).reshape(cells.shape)
            row_lengths = lengths.sum(axis=1)
            records["lengths"] = lengths
            records["start"] = text_end + np.cumsum(row_lengths) - row_lengths
            file.seek(text_end)
            text_end += file.write(b"".join(cells.flat))
        file.seek(first * _KEY_BYTES)
        file.write(keys.tobytes())
        file.seek(row_format.records_start + first * row_format.record.itemsize)
        file.write(records.tobytes())
        first += count


class RowFile:
    """Reads rows for any number of threads.

    It keeps the file open, and so can go on if the cache is cleared. It does not map the file,
    since every page that had been read would then count as the process's memory.
    """

    def __init__(self, path: str, row_format: RowFormat) -> None:
        self._path = path
        self._format = row_format
        with files.reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.row_bytes = os.fstat(self._descriptor).st_size // max(row_format.size, 1)

    def read(self, ids: np.ndarray) -> list[np.ndarray]:
        """Returns an array of these rows for each spec."""
        row_format = self._format
        width = row_format.record.itemsize
        content = self._gather(row_format.records_start + ids * width, np.full(len(ids), width))
        records = np.frombuffer(content, row_format.record)
        cells = self._read_text(records) if row_format.text_cells else np.empty((len(ids), 0))
        arrays = []
        for number, spec in enumerate(row_format.specs):
            if spec.dtype == tf.string:
                own, cells = np.split(cells, [math.prod(spec.shape)], axis=1)
                arrays.append(own.astype(object).reshape(len(ids), *spec.shape))
            else:
                arrays.append(records[str(number)].copy())
        return arrays

    def keys(self, ids: np.ndarray) -> np.ndarray:
        """Returns a uint64 for each of these rows, which depends on its content alone."""
        keys = np.empty(len(ids), np.uint64)
        order = np.argsort(ids, kind="stable")
        block_starts = np.flatnonzero(np.diff(ids[order] // _KEYS_AT_ONCE)) + 1
        for places in np.split(order, block_starts) if len(ids) else ():
            own = ids[places]
            length = (own[-1] + 1 - own[0]) * _KEY_BYTES
            content = self._gather(own[:1] * _KEY_BYTES, np.array([length]))
            keys[places] = np.frombuffer(content, np.uint64)[own - own[0]]
        return keys

    def checksum(self, ids: Ids) -> bytes:
        """Returns a digest of all these rows, in this order."""
        state = hashlib.sha256()
        for start in range(0, len(ids), _KEYS_AT_ONCE):
            state.update(self.keys(as_array(ids[start : start + _KEYS_AT_ONCE])).tobytes())
        return state.digest()

    def _read_text(self, records: np.ndarray) -> np.ndarray:
        """Returns a matrix of bytes, with a row for each record."""
        lengths = records["lengths"].astype(np.int64)
        content = self._gather(records["start"], lengths.sum(axis=1))
        bounds = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
        cells = [content[start:end] for start, end in bounds]
        return np.array(cells, object).reshape(lengths.shape)

    def _gather(self, starts: np.ndarray, lengths: np.ndarray) -> bytes:
        """Returns these spans of the file, joined. Spans that follow each other take one read."""
        if not len(starts):
            return b""
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
        runs = zip(np.add.reduceat(lengths, firsts).tolist(), starts[firsts].tolist(), strict=True)
        with files.reading(self._path):
            content = b"".join([os.pread(self._descriptor, *run) for run in runs])
        if len(content) != lengths.sum():
            raise ConfigError(f"The cached copy {self._path} is truncated. Delete it.")
        return content


def _keys_of(matrix: np.ndarray) -> np.ndarray:
    with tf.device("cpu:0"):
        return tf.fingerprint(matrix).numpy().view(np.uint64).ravel()
