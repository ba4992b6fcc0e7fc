"""Where each record of some TFRecord files starts. Built once, and cached."""

import dataclasses
import hashlib
import io
import logging
import os
import struct
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_FRAMING = _HEADER.size + _FOOTER.size
_COMPRESSIONS = {b"\x1f\x8b": "GZIP", b"\x78\x01": "ZLIB", b"\x78\x9c": "ZLIB", b"\x78\xda": "ZLIB"}


@dataclasses.dataclass(frozen=True, eq=False)
class RecordIndex:
    paths: Sequence[str]
    versions: np.ndarray  # [files, 2]: size and modification time.
    counts: np.ndarray  # Records in each file.
    offsets: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, paths: Sequence[str], label_key: str | None = None) -> "RecordIndex":
        found = [files.version(path) for path in paths]
        if None in found:
            missing = paths[found.index(None)]
            hint = " A pattern is not expanded: pass a list of files." * ("*" in missing)
            raise ConfigError(f"There is no file {missing}.{hint}")
        versions = np.array(found, np.int64)
        cache = _cache_path(paths, label_key)
        arrays = _load(cache)
        if arrays is None or not np.array_equal(arrays["versions"], versions):
            arrays = {"versions": versions, **_build(paths, versions, label_key)}
            _store(cache, arrays)
        return cls(paths, **arrays)

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The file of each record, and its number within that file."""
        ends = np.cumsum(self.counts)
        numbers = np.searchsorted(ends, ids, side="right")
        return numbers, ids - (ends - self.counts)[numbers]

    def describe(self, id_: int) -> str:
        number, record = self.locate(np.asarray(id_))
        return f"record {record} of {self.paths[int(number)]}"

    def read(self, ids: np.ndarray) -> np.ndarray:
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
                raise ConfigError(_damaged(self.describe(ids[row])))
        return records


def _read_record(file: Any, offset: int, length: int) -> bytes | None:
    file.seek(offset + _HEADER.size)
    content = file.read(length + _FOOTER.size)
    record = content[:length]
    return record if content[length:] == _FOOTER.pack(_checksum(record)) else None


def _damaged(record: str) -> str:
    return f"Cannot read {record}: it fails its CRC. Copy or write the file again."


def _checksum(content: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _build(paths: Sequence[str], versions: np.ndarray, label_key: str | None) -> dict[str, Any]:
    _log.info("Indexing %d TFRecord file%s, once.", len(paths), "s" * (len(paths) > 1))
    tables = []
    with Progress(disable=not sys.stdout.isatty(), transient=True) as progress:
        bar = progress.add_task("Indexing", total=int(versions[:, 0].sum()))
        for path, (size, version) in zip(paths, versions.tolist(), strict=True):
            with file_pool.borrowed(path, version) as file:
                rows = _scan(file, path, size, label_key, lambda n: progress.advance(bar, n))
                tables.append(np.fromiter(rows, np.dtype((np.int64, 3))))
    offsets, lengths, labels = np.concatenate(tables).T
    return {
        "counts": np.array([len(table) for table in tables]),
        "offsets": offsets.copy(),
        "lengths": lengths.copy(),
        "labels": labels.copy() if label_key else np.arange(0),
    }


def _scan(
    file: Any, path: str, size: int, label_key: str | None, advance: Callable[[int], None]
) -> Iterator[tuple[int, int, int]]:
    """Yields each record's offset, length and label."""
    offset = number = reported = 0
    while offset < size:
        record = f"record {number} of {path}"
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
        if len(header) < _HEADER.size or (is_valid and offset + _FRAMING + length > size):
            raise ConfigError(
                f"Cannot read {record}: it is truncated. Copy or write the file again."
            )
        if not is_valid:
            raise ConfigError(_damaged(record) if offset else f"{path} is not a TFRecord file.")
        yield offset, length, _label(file, offset, length, label_key, record) if label_key else 0
        offset, number = offset + _FRAMING + length, number + 1
        if number % 1024 == 0 or offset == size:
            advance(offset - reported)
            reported = offset


def _label(file: Any, offset: int, length: int, key: str, record: str) -> int:
    if (content := _read_record(file, offset, length)) is None:
        raise ConfigError(_damaged(record))
    try:
        values = tf.train.Example.FromString(content).features.feature[key].int64_list.value
    except DecodeError as error:
        raise ConfigError(f"Cannot read {record}: it is not a tf.train.Example.") from error
    if len(values) != 1:
        raise ConfigError(f"Cannot read {record}: it has no single int64 feature {key!r}.")
    return values[0]


def _cache_path(paths: Sequence[str], label_key: str | None) -> str:
    """In the user's cache, since data folders are often read-only or shared."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(repr([list(paths), label_key]).encode()).hexdigest()[:32]
    return os.path.join(home, "epicycle", f"records-{name}.npz")


def _load(cache: str) -> dict[str, np.ndarray] | None:
    if not os.path.exists(cache):
        return None
    try:
        with np.load(cache, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        _log.warning("The cached index %s is unreadable, and is built again: %s", cache, error)
        return None


def _store(cache: str, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    try:
        os.makedirs(os.path.dirname(cache), exist_ok=True)
        # A draft of its own, as several workers may index at once.
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(cache), delete=False) as draft:
            draft.write(content.getbuffer())
        os.replace(draft.name, cache)
    except OSError as error:
        _log.warning("Cannot cache the index (%s). Set XDG_CACHE_HOME to a writable folder.", error)
