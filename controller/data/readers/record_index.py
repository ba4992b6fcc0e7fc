"""Reads TFRecord files at any record, through an index that is built once and then cached."""

import dataclasses
import functools
import io
import logging
import os
import struct
import sys
import tempfile
import zipfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from rich.progress import Progress, TaskID

from controller.data.readers import cache, compression, file_pool
from controller.errors import ConfigError
from controller.support import files
from controller.support.storage import client
from controller.support.storage.connections import is_bucket

_log = logging.getLogger("epicycle")

# A record is its length, that length's checksum, its bytes, and their checksum.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_FRAMING = _HEADER.size + _FOOTER.size
_MAX_BYTES_FETCHED = 1 << 30  # A larger data set in a bucket is read by ranges.
_BYTES_SNIFFED = 4096  # The first header of a compressed file is within these.


@dataclasses.dataclass(frozen=True, eq=False)
class RecordIndex:
    """Where each record of some files is. A record's id is its number among those of all files.

    Attributes:
      plain_paths: The files that are read. For a compressed one, that is a copy in the cache, and
        for the files of a small data set in a bucket it is a local copy.
      versions: The size and the modification time of each file: [files, 2].
      counts: The number of records in each file.
      offsets: Where each record starts in its file.
      lengths: The size of each record, without its header and footer.
      labels: The class id of each record. It is empty if there was no `label_key`.
    """

    paths: Sequence[str]
    plain_paths: Sequence[str]
    versions: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, paths: Sequence[str], label_key: str | None = None) -> "RecordIndex":
        """Returns the files' index from the cache, or builds it if they are new or have changed."""
        found = [files.version(path) for path in paths]
        if None in found:
            raise ConfigError(f"There is no file {paths[found.index(None)]}.")
        versions = np.array(found, np.int64)
        name = cache.name_for([list(paths), label_key])
        stored = os.path.join(cache.folder(), f"index-{name}.npz")
        arrays = _load_cache(stored)
        if arrays is None or not np.array_equal(arrays["versions"], versions):
            arrays = {"versions": versions, **_build(paths, versions, label_key)}
            _store_cache(stored, arrays)
        files_and_kinds = zip(paths, versions.tolist(), arrays.pop("are_compressed"), strict=True)
        plain_paths = [
            compression.plain_copy(path, tuple(version)) if is_compressed else path
            for path, version, is_compressed in files_and_kinds
        ]
        if versions[:, 0].sum() <= _MAX_BYTES_FETCHED:
            plain_paths = list(map(_local_copy, plain_paths))
        return cls(paths, plain_paths, **arrays)

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of each record's file, and the record's number within that file."""
        ends = np.cumsum(self.counts)
        numbers = np.searchsorted(ends, ids, side="right")
        return numbers, ids - (ends - self.counts)[numbers]

    def describe(self, id_: int) -> str:
        """Names a record in a message."""
        number, record = self.locate(np.asarray(id_))
        return f"record {record} of {self.paths[int(number)]}"

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Returns the bytes of each record, and refuses one that fails its checksum."""
        numbers, _ = self.locate(ids)
        places = zip(
            numbers.tolist(),
            self.versions[numbers, 1].tolist(),
            self.offsets[ids].tolist(),
            self.lengths[ids].tolist(),
            strict=True,
        )

        def read_one(place: tuple[int, int, int, int]) -> bytes | None:
            number, version, offset, length = place
            with file_pool.borrowed(self.plain_paths[number], version) as file:
                return _read_record(file, offset, length)

        # Each record in a bucket takes a request, so they are all asked for at once.
        each = client.in_parallel if self._is_in_a_bucket else map
        records = np.empty(len(ids), object)
        for row, record in enumerate(each(read_one, places)):
            if record is None:
                raise _damage_error(self.describe(ids[row]))
            records[row] = record
        return records

    @functools.cached_property
    def _is_in_a_bucket(self) -> bool:
        return any(map(is_bucket, self.plain_paths))


def _local_copy(path: str) -> str:
    """Fetches a file that is in a bucket. It returns the path to read, as for any other file."""
    return os.path.join(files.readable_folder([path]), os.path.basename(path))


def starts_with_record(path: str) -> bool:
    """Returns whether a file begins as a TFRecord file does, compressed or not."""
    start = _start_of(path, files.version(path))
    return _is_header(start) or _is_header(compression.first_bytes(start, _HEADER.size))


def _start_of(path: str, version: Hashable) -> bytes:
    with file_pool.borrowed(path, version) as file:
        file.seek(0)
        return file.read(_BYTES_SNIFFED)


def _is_header(content: bytes) -> bool:
    """Returns whether the content starts with a length, and that length's checksum."""
    return content[8 : _HEADER.size] == _FOOTER.pack(_checksum(content[:8]))


def _read_record(file: BinaryIO, offset: int, length: int) -> bytes | None:
    """Returns a record's bytes, or None if they fail their checksum."""
    file.seek(offset + _HEADER.size)
    content = file.read(length + _FOOTER.size)
    record = content[:length]
    return record if content[length:] == _FOOTER.pack(_checksum(record)) else None


def _damage_error(record: str) -> ConfigError:
    return ConfigError(f"Cannot read {record}: it fails its CRC. Copy or write the file again.")


def _checksum(content: bytes) -> int:
    """Returns the masked CRC-32C that TFRecord files use."""
    crc = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _build(
    paths: Sequence[str], versions: np.ndarray, label_key: str | None
) -> dict[str, np.ndarray]:
    """Scans the files, and returns the fields of `RecordIndex` that describe their records."""
    _log.info("Indexing %d TFRecord file%s, once.", len(paths), "s" if len(paths) > 1 else "")
    tables = []
    are_compressed = []
    with Progress(disable=not sys.stdout.isatty(), transient=True) as progress:
        bar = progress.add_task("Indexing", total=int(versions[:, 0].sum()))
        for path, (size, version) in zip(paths, versions.tolist(), strict=True):
            start = _start_of(path, version)
            # A record's length may happen to look like the start of a compressed file.
            is_compressed = compression.is_compressed(start) and not _is_header(start)
            are_compressed.append(is_compressed)
            plain_path = compression.plain_copy(path, (size, version)) if is_compressed else path
            plain_size = files.size(plain_path) if is_compressed else size
            advance = functools.partial(_advance, progress, bar, size / max(plain_size, 1))
            with file_pool.borrowed(plain_path, version) as file:
                rows = _scan(file, path=path, size=plain_size, label_key=label_key, advance=advance)
                tables.append(np.fromiter(rows, np.dtype((np.int64, 3))))
    offsets, lengths, labels = np.concatenate(tables).T
    return {
        "are_compressed": np.array(are_compressed),
        "counts": np.array([len(table) for table in tables]),
        "offsets": offsets.copy(),
        "lengths": lengths.copy(),
        "labels": labels.copy() if label_key else np.arange(0),
    }


def _advance(progress: Progress, bar: TaskID, scale: float, count: int) -> None:
    progress.advance(bar, count * scale)


def _scan(
    file: BinaryIO, *, path: str, size: int, label_key: str | None, advance: Callable[[int], None]
) -> Iterator[tuple[int, int, int]]:
    """Yields each record's offset, length and label. It tells `advance` of the bytes it passes."""
    offset = 0
    number = 0
    reported_offset = 0
    while offset < size:
        record = f"record {number} of {path}"
        length = _read_length(file, offset, path=path, size=size, record=record)
        label = _read_label(file, offset, length, key=label_key, record=record) if label_key else 0
        yield offset, length, label
        offset += _FRAMING + length
        number += 1
        if number % 1024 == 0 or offset == size:
            advance(offset - reported_offset)
            reported_offset = offset


def _read_length(file: BinaryIO, offset: int, *, path: str, size: int, record: str) -> int:
    """Returns the length in a record's header, or raises a ConfigError that says what is wrong."""
    file.seek(offset)
    header = file.read(_HEADER.size)
    length, _ = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    is_valid = _is_header(header)
    runs_past_the_end = is_valid and offset + _FRAMING + length > size
    if len(header) < _HEADER.size or runs_past_the_end:
        raise ConfigError(f"Cannot read {record}: it is truncated. Copy or write the file again.")
    if not is_valid:
        raise _damage_error(record) if offset else ConfigError(f"{path} is not a TFRecord file.")
    return length


def _read_label(file: BinaryIO, offset: int, length: int, *, key: str, record: str) -> int:
    content = _read_record(file, offset, length)
    if content is None:
        raise _damage_error(record)
    try:
        values = tf.train.Example.FromString(content).features.feature[key].int64_list.value
    except DecodeError as error:
        raise ConfigError(f"Cannot read {record}: it is not a tf.train.Example.") from error
    if len(values) != 1:
        raise ConfigError(f"Cannot read {record}: it has no single int64 feature {key!r}.")
    return values[0]


def _load_cache(path: str) -> dict[str, np.ndarray] | None:
    if not os.path.exists(path):
        return None
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        _log.warning("The cached index %s is unreadable, and is built again: %s", path, error)
        return None


def _store_cache(path: str, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Each writer has a draft of its own, as several workers may index at once.
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as draft:
            draft.write(content.getbuffer())
        os.replace(draft.name, path)
    except OSError as error:
        _log.warning("Cannot cache the index (%s). Set XDG_CACHE_HOME to a writable folder.", error)
