"""A source over TFRecord files."""

import os
import re
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from controller.data.readers import listing, record_index
from controller.data.readers.record_index import RecordIndex
from controller.data.source import Ids, Source, Storage, as_array, evenly_spaced, in_python
from controller.errors import ConfigError
from controller.support import files, messages
from controller.types import Batch, Nest

_USUAL_NAME = re.compile(r"record|\.tfrec|\d-of-\d+(\.gz)?$")
_COMPANIONS = (
    *(".csv", ".json", ".log", ".md", ".pbtxt", ".py", ".txt", ".yaml", ".yml"),
    *(".crc", ".dvc", ".idx", ".index", ".md5", ".sha1", ".sha256", ".tfindex"),
    *(".tar", ".tar.gz", ".tgz", ".zip"),
)
_RECORDS_DIGESTED = 8
_MAX_RECORDS_COMPARED = 4096
_MAX_BYTES_COMPARED = 64 << 20


def from_tfrecords(paths: listing.Paths, label_key: str | None = None) -> Source:
    """Returns a source of serialized records, for `map` to parse.

    Args:
      paths: Files, folders or patterns. A compressed file is decompressed once, into the cache.
      label_key: The int64 feature that holds each `tf.train.Example`'s class, if classes matter.
    """
    found = listing.find(paths, listing.FileFormat("TFRecord", recognises=_is_tfrecord))
    index = RecordIndex.of(found, label_key)
    if not len(index.offsets):
        raise ConfigError(f"There are no records in {messages.some(found, 'file', limit=2)}.")
    if empty := [path for path, count in zip(found, index.counts, strict=True) if not count]:
        messages.warn_once(f"There are no records in {messages.some(empty, 'file', limit=2)}.")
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

    def choose_compared(self, ids: Ids) -> Iterable[np.ndarray]:
        if not all(map(files.is_local, self._index.plain_paths)):  # Each read is a request.
            return ()
        ids = as_array(ids)
        affordable = _MAX_BYTES_COMPARED // max(int(self._index.lengths[ids].mean()), 1)
        return [evenly_spaced(ids, min(affordable + 1, _MAX_RECORDS_COMPARED))]

    def contents(self, ids: np.ndarray) -> Nest:
        return self._index.read(ids)


def _is_tfrecord(path: str) -> bool:
    """Returns whether a file is meant as data. One that is named so counts even if damaged."""
    name = os.path.basename(path).lower()
    if name.endswith(_COMPANIONS) or "tfevents" in name:  # TensorBoard's logs are records too.
        return False
    return bool(_USUAL_NAME.search(name)) or record_index.starts_with_record(path)
