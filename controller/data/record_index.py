"""Reads TFRecord files at any record, through an index that is built once and then cached."""

import dataclasses
import functools
import hashlib
import io
import logging
import os
import struct
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from rich.progress import Progress

from controller.data import file_pool
from controller.errors import ConfigError
from controller.support import files

_log = logging.getLogger("epicycle")

# A record is its length, that length's checksum, its bytes, and their checksum.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_FRAMING = _HEADER.size + _FOOTER.size
_COMPRESSIONS = {b"\x1f\x8b": "GZIP", b"\x78\x01": "ZLIB", b"\x78\x9c": "ZLIB", b"\x78\xda": "ZLIB"}


@dataclasses.dataclass(frozen=True, eq=False)
class RecordIndex:
    """Where each record of some files is. A record's id is its number among those of all files.

    Attributes:
      versions: The size and the modification time of each file: [files, 2].
      counts: The number of records in each file.
      offsets: Where each record starts in its file.
      lengths: The size of each record, without its header and footer.
      labels: The class id of each record. It is empty if there was no `label_key`.
    """

    paths: Sequence[str]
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
            missing = paths[found.index(None)]
            hint = " A pattern is not expanded: pass a list of files." if "*" in missing else ""
            raise ConfigError(f"There is no file {missing}.{hint}")
        versions = np.array(found, np.int64)
        cache = _cache_path(paths, label_key)
        arrays = _load_cache(cache)
        if arrays is None or not np.array_equal(arrays["versions"], versions):
            arrays = {"versions": versions, **_build(paths, versions, label_key)}
            _store_cache(cache, arrays)
        return cls(paths, **arrays)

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
        records = np.empty(len(ids), object)
        for row, (number, version, offset, length) in enumerate(places):
            with file_pool.borrowed(self.paths[number], version) as file:
                records[row] = _read_record(file, offset, length)
            if records[row] is None:
                raise _damage_error(self.describe(ids[row]))
        return records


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
    with Progress(disable=not sys.stdout.isatty(), transient=True) as progress:
        bar = progress.add_task("Indexing", total=int(versions[:, 0].sum()))
        advance = functools.partial(progress.advance, bar)
        for path, (size, version) in zip(paths, versions.tolist(), strict=True):
            with file_pool.borrowed(path, version) as file:
                rows = _scan(file, path=path, size=size, label_key=label_key, advance=advance)
                tables.append(np.fromiter(rows, np.dtype((np.int64, 3))))
    offsets, lengths, labels = np.concatenate(tables).T
    return {
        "counts": np.array([len(table) for table in tables]),
        "offsets": offsets.copy(),
        "lengths": lengths.copy(),
        "labels": labels.copy() if label_key else np.arange(0),
    }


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
    length, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    is_valid = checksum == _checksum(header[:8])
    if not is_valid and offset == 0 and header[:2] in _COMPRESSIONS:
        raise ConfigError(
            f"{path} is compressed, and a compressed TFRecord cannot be read by index. "
            "Decompress it (gunzip does, for GZIP), or read it in build_inputs with "
            f"tf.data.TFRecordDataset(path, compression_type={_COMPRESSIONS[header[:2]]!r})."
        )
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


def _cache_path(paths: Sequence[str], label_key: str | None) -> str:
    """Returns a path in the user's cache, since data folders are often read-only or shared."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(repr([list(paths), label_key]).encode()).hexdigest()[:32]
    return os.path.join(home, "epicycle", f"records-{name}.npz")


def _load_cache(cache: str) -> dict[str, np.ndarray] | None:
    if not os.path.exists(cache):
        return None
    try:
        with np.load(cache, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        _log.warning("The cached index %s is unreadable, and is built again: %s", cache, error)
        return None


def _store_cache(cache: str, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    try:
        os.makedirs(os.path.dirname(cache), exist_ok=True)
        # Each writer has a draft of its own, as several workers may index at once.
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(cache), delete=False) as draft:
            draft.write(content.getbuffer())
        os.replace(draft.name, cache)
    except OSError as error:
        _log.warning("Cannot cache the index (%s). Set XDG_CACHE_HOME to a writable folder.", error)
