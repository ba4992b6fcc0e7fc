"""Writes checkpoints that do not store frozen weights again.

Such a checkpoint is an ordinary one with two data files. The first holds the tensors that are not
expected to change, and the second holds the rest. If an earlier checkpoint's first file has
exactly the bytes that would be written, the new one is a hard link to it.

Guesses and checksums only decide which tensors go into which file. A write is skipped only after
every byte of the linked file has been compared with the tensors. That also finds a file which was
damaged on the disk, and it needs no second copy of the weights in memory.
"""

import base64
import dataclasses
import itertools
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

import google_crc32c
import numpy as np
import tensorflow as tf

from controller.checkpoints import shared_files, tensors
from controller.checkpoints.manifest import Checkpoint, FrozenFile
from controller.support import files

_log = logging.getLogger("epicycle")

# With fewer frozen bytes than this, a second data file would save too little.
MIN_FILE_BYTES = 4 << 20
# A smaller tensor takes little more room than its entries in the manifest would.
_MIN_TENSOR_BYTES = 4 << 10
# A new file costs two whole writes, so one is kept while it lacks at most this share of its size.
_MAX_SHARE_LEFT_OUT = 0.1
# In a copied run, each of very many checkpoints may have a file of its own.
_MAX_FILES_TRIED = 4
_CHUNK_BYTES = 256 << 10  # A chunk stays in the processor's cache while it is compared.
# A data file holds tensors of these types as they are in memory.
_PLAIN_DTYPES = {
    *(tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bool),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
}
_ONLY_DATA_FILE = ".data-00000-of-00001"
# The endings that MergeV2Checkpoints gives the two data files, in the order of its inputs.
DATA_FILES = (".data-00000-of-00002", ".data-00001-of-00002")

Checksums = Mapping[str, int]


def is_worth_sharing(frozen: Iterable[tf.Tensor]) -> bool:
    """Returns whether frozen tensors are large enough for a data file of their own."""
    return _count_bytes(filter(_can_be_shared, frozen)) >= MIN_FILE_BYTES


class SharingWriter:
    """Writes a snapshot once, and then releases its tensors.

    The store calls `write_sharing`. Calling the writer itself writes a plain checkpoint.

    Args:
      named: All the tensors of the checkpoint, by key.
      frozen: The keys of those that are not expected to change. A wrong guess only costs space.
      possible_copies: The keys of those that may be copies of frozen ones, as a callback's best
        weights are.
    """

    def __init__(
        self,
        named: Mapping[str, tf.Tensor],
        *,
        frozen: Collection[str],
        possible_copies: Collection[str] = (),
    ) -> None:
        self._named = dict(named)
        self._frozen = frozen
        self._possible_copies = possible_copies
        self._checksums: dict[str, int] = {}

    def __call__(self, prefix: str) -> None:
        try:
            tensors.write_tensors(prefix, self._named)
        finally:
            self._named.clear()

    def write_sharing(
        self, prefix: str, *, earlier: Sequence[Checkpoint], staying: Sequence[Checkpoint]
    ) -> FrozenFile:
        """Writes the checkpoint at a local `prefix`, and returns the record of its first file.

        Args:
          earlier: The checkpoints whose files it may link to, oldest first.
          staying: Those of them that will outlast the pruning after this save.
        """
        try:
            with files.scratch_directory(prefix + "_temp") as scratch:
                frozen_part = os.path.join(scratch, "frozen")
                other_part = os.path.join(scratch, "other")
                record = self._put_frozen(frozen_part, earlier, staying)
                tensors.write_tensors(other_part, self._all_but(record.tensors))
                tensors.merge([frozen_part, other_part], prefix)
        finally:
            self._named.clear()
        return dataclasses.replace(record, name=os.path.basename(prefix) + DATA_FILES[0])

    def _put_frozen(
        self, part: str, earlier: Sequence[Checkpoint], staying: Sequence[Checkpoint]
    ) -> FrozenFile:
        """Links or writes the frozen tensors, as a checkpoint of their own at `part`."""
        likely = self._likely_frozen()
        last = next((each.frozen for each in reversed(earlier) if each.frozen), None)
        before = last.checksums if last else {}

        sources = shared_files.link_sources(earlier, staying)
        for source in itertools.islice(sources, _MAX_FILES_TRIED):
            record = source.frozen
            assert record
            may_fit = self._suits(record, likely, before) and self._may_be_current(record, before)
            if may_fit and self._link(source, part):
                # What is in the file is unchanged, so its checksums need not be computed.
                self._checksums |= {key: record.checksums[key] for key in record.tensors}
                return dataclasses.replace(record, checksums=self._checksums_of(likely))

        steady = self._steady(likely, before)
        if last and set(steady).issuperset(last.tensors) and self._suits(last, likely, before):
            keys = list(last.tensors)  # This is a second copy, so it has the first one's tensors.
        elif self._size_of(steady) >= MIN_FILE_BYTES:
            keys = steady
        else:
            keys = likely  # Nearly all have changed, as when a hook loads weights. These may last.
        return self._write(part, keys, self._checksums_of(likely))

    def _likely_frozen(self) -> list[str]:
        """Returns the keys of the frozen tensors, and of those that look like copies of them."""
        frozen = [key for key in self._frozen if _can_be_shared(self._named[key])]
        others = [key for key in self._possible_copies if _can_be_shared(self._named[key])]
        beginnings = {_beginning(self._named[key]) for key in frozen}
        copies = [key for key in others if _beginning(self._named[key]) in beginnings]
        return sorted({*frozen, *copies})

    def _suits(self, record: FrozenFile, likely: Collection[str], before: Checksums) -> bool:
        """Returns whether a file has the right keys, types and shapes. Its values may be old."""
        wanted = {key: _type_and_shape(self._named[key]) for key in likely}
        if not record.tensors.items() <= wanted.items():
            return False
        left_out = self._steady((key for key in likely if key not in record.tensors), before)
        return self._size_of(left_out) <= _MAX_SHARE_LEFT_OUT * self._size_of(record.tensors)

    def _may_be_current(self, record: FrozenFile, before: Checksums) -> bool:
        """Returns False if a record from before the last change of a tensor has its old checksum.

        The file itself may have the new bytes, if something has overwritten it through a link. The
        record's index would not fit those, and a checkpoint made of the two could not be read.
        """
        doubted = [key for key in record.tensors if before.get(key) != record.checksums[key]]
        return self._checksums_of(doubted).items() <= record.checksums.items()

    def _steady(self, keys: Iterable[str], before: Checksums) -> list[str]:
        """Returns these keys, without those whose checksums differ from the last save's."""
        checksums = self._checksums_of(keys)
        return [key for key, now in checksums.items() if before.get(key, now) == now]

    def _checksums_of(self, keys: Iterable[str]) -> dict[str, int]:
        """Returns the CRC-32C of each of these tensors, which is computed at most once."""
        checksums = {}
        for key in keys:
            if key not in self._checksums:
                self._checksums[key] = google_crc32c.value(self._named[key])
            checksums[key] = self._checksums[key]
        return checksums

    def _link(self, source: Checkpoint, part: str) -> bool:
        """Links a checkpoint's frozen file to `part`. Returns False unless it is exactly right."""
        assert source.frozen
        original = shared_files.frozen_path(source)
        link = part + _ONLY_DATA_FILE
        if not files.link(original, link):
            return False
        values = [self._named[key] for key in sorted(source.frozen.tensors)]
        try:
            is_equal = _holds_exactly(link, values)
            if not (is_equal or shared_files.is_intact(source)):
                _log.warning("%s is damaged, and so is each checkpoint that links to it.", original)
        except OSError as error:
            _log.warning("Cannot read %s, so its weights are written again: %s", original, error)
            is_equal = False
        if not is_equal:
            files.remove(link)
            return False
        files.write(part + ".index", base64.b64decode(source.frozen.index))
        return True

    def _write(self, part: str, keys: list[str], checksums: dict[str, int]) -> FrozenFile:
        """Writes the tensors with these keys at `part`, and returns the record of that file."""
        tensors.write_tensors(part, {key: self._named[key] for key in sorted(keys)})
        path = part + _ONLY_DATA_FILE
        return FrozenFile(
            name=os.path.basename(path),
            tensors={key: _type_and_shape(self._named[key]) for key in keys},
            crc32c=shared_files.checksum(path),
            index=base64.b64encode(files.read(part + ".index")).decode(),
            checksums=checksums,
        )

    def _all_but(self, keys: Iterable[str]) -> dict[str, tf.Tensor]:
        excluded = set(keys)
        return {key: tensor for key, tensor in self._named.items() if key not in excluded}

    def _size_of(self, keys: Iterable[str]) -> int:
        return _count_bytes(self._named[key] for key in keys)


def _can_be_shared(tensor: tf.Tensor) -> bool:
    if tensor.dtype not in _PLAIN_DTYPES or _count_bytes([tensor]) < _MIN_TENSOR_BYTES:
        return False
    return tf.DeviceSpec.from_string(tensor.backing_device).device_type == "CPU"


def _count_bytes(values: Iterable[tf.Tensor]) -> int:
    return sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in values)


def _bytes_of(tensor: tf.Tensor) -> memoryview:
    """Returns a tensor's bytes, without copying them."""
    return np.frombuffer(tensor, np.uint8).data


def _type_and_shape(tensor: tf.Tensor) -> str:
    return f"{tensor.dtype.name}{tensor.shape.as_list()}"


def _beginning(tensor: tf.Tensor) -> tuple[str, bytes]:
    """Returns a tensor's type, shape and first bytes."""
    return _type_and_shape(tensor), bytes(_bytes_of(tensor)[:_MIN_TENSOR_BYTES])


def _holds_exactly(path: str, values: Iterable[tf.Tensor]) -> bool:
    """Returns whether a file is the bytes of the tensors, one after another.

    Comparing bytes, and not numbers, makes a NaN equal to itself and tells -0.0 from 0.0.
    """
    buffer = bytearray(_CHUNK_BYTES)
    with open(path, "rb") as file:
        for content in map(_bytes_of, values):
            for start in range(0, len(content), _CHUNK_BYTES):
                expected = content[start : start + _CHUNK_BYTES]
                # A bytearray compares as fast as memcmp, and a view of one does not.
                found = buffer if len(expected) == _CHUNK_BYTES else bytearray(len(expected))
                if file.readinto(found) != len(found) or found != expected:
                    return False
        return not file.read(1)
