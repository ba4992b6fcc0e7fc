"""Tells whether data files have changed, without reading a large data set whole."""

import math
import os
from collections.abc import Sequence

import google_crc32c

from controller.support import files

_MAX_FILES_READ = 512
_MAX_BYTES_READ = 64 << 20
_CHUNKS_PER_LARGE_FILE = 16


def describe(paths: Sequence[str]) -> list[str]:
    """Returns each local file's size, with a checksum for a sample of them.

    The sample is chosen by name, so it does not depend on the order of `paths`.
    """
    by_name = sorted(range(len(paths)), key=lambda index: paths[index])
    stride = max(math.ceil(len(paths) / _MAX_FILES_READ), 1)
    sample = set(by_name[::stride])
    budget = _MAX_BYTES_READ // max(len(sample), 1)
    descriptions = []
    for index, path in enumerate(paths):
        if not os.path.isfile(path):  # Whatever reads it will say what is wrong.
            descriptions.append("no local file")
            continue
        size = os.path.getsize(path)
        checksum = _checksum(path, size, budget) if index in sample else None
        descriptions.append(f"{size} {checksum}")
    return descriptions


def _checksum(path: str, size: int, budget: int) -> int:
    """Checksums the whole file if `budget` bytes allow, and otherwise evenly spaced chunks."""
    with files.reading(path), open(path, "rb") as file:
        if size <= budget:
            return google_crc32c.value(file.read())
        checksum = 0
        for number in range(_CHUNKS_PER_LARGE_FILE):
            file.seek(size * number // _CHUNKS_PER_LARGE_FILE)
            chunk = file.read(budget // _CHUNKS_PER_LARGE_FILE)
            checksum = google_crc32c.extend(checksum, chunk)
        return checksum
