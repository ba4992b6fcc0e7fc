"""A source over TFRecord files."""

import os
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from controller.data.record_index import RecordIndex
from controller.data.source import Source, Storage, evenly_spaced, in_python
from controller.errors import ConfigError
from controller.support import checks, files, messages
from controller.types import Batch, Nest

Path = str | os.PathLike[str]

_RECORDS_DIGESTED = 8
_MAX_RECORDS_COMPARED = 4096
_MAX_BYTES_COMPARED = 64 << 20


def from_tfrecords(paths: Path | Iterable[Path], label_key: str | None = None) -> Source:
    """Returns a source of serialized records, for `map` to parse.

    Args:
      paths: Uncompressed TFRecord files. A folder stands for its files with "record" in the name.
      label_key: The int64 feature that holds each `tf.train.Example`'s class, if classes matter.
    """
    found = []
    for path in checks.as_list(paths):
        found += _files_at(files.resolve(path))
    if not found:
        raise ConfigError(f"There are no TFRecord files in {paths!r}.")
    if remote := [path for path in found if not files.is_local(path)]:
        messages.warn_once(
            f"from_tfrecords reads {os.path.dirname(remote[0])} one record at a time, and for each "
            "an object store sends up to 64 MiB. Copy the files to a local disk first, or stream "
            "them in build_inputs with tf.data.TFRecordDataset."
        )
    index = RecordIndex.of(found, label_key)
    return Source(Records(index), len(index.offsets), labels=index.labels if label_key else None)


class Records(Storage):
    """Fetches serialized records from the files of an index."""

    def __init__(self, index: RecordIndex) -> None:
        self._index = index

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        return in_python(self._index.read, [ids], tf.string, ids.shape)

    def describe(self, id_: int) -> str:
        return self._index.describe(id_)

    def identities(self, ids: np.ndarray) -> Iterable[bytes]:
        return (self._index.read(np.array([id_]))[0] for id_ in ids)

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        lengths = self._index.lengths[ids].tobytes()
        return [lengths, *self._index.read(evenly_spaced(ids, _RECORDS_DIGESTED))]

    def choose_compared(self, ids: np.ndarray) -> Iterable[np.ndarray]:
        if not all(map(files.is_local, self._index.paths)):  # Each read there costs up to 64 MiB.
            return ()
        affordable = _MAX_BYTES_COMPARED // max(int(self._index.lengths[ids].mean()), 1)
        return [evenly_spaced(ids, min(affordable + 1, _MAX_RECORDS_COMPARED))]

    def contents(self, ids: np.ndarray) -> Nest:
        return self._index.read(ids)


def _files_at(path: str) -> list[str]:
    """Returns a folder's record files, or else the path itself."""
    if not (files.is_directory(path) and files.list_names(path)):
        is_empty_folder = files.is_local(path) and os.path.isdir(path)
        return [] if is_empty_folder else [path]
    names = (name for name in files.list_names(path) if not name.startswith("."))
    return [os.path.join(path, name) for name in names if "record" in name.lower()]
