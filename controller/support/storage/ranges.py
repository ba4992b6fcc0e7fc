"""Reads an object as a file, by asking for ranges of it."""

import io
import os

from controller.support.storage.client import Client, Stored

_MIN_READ_AHEAD = 64 << 10
_MAX_READ_AHEAD = 8 << 20


class RangeReader(io.RawIOBase):
    """A file that fetches just what is read, and ever more ahead while reads follow one another."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._position = 0
        self._fetched = b""
        self._fetched_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stored.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._stored.size
        if size is not None and size >= 0:
            end = min(end, start + size)
        if end <= start:
            return b""
        if start < self._fetched_from or end > self._fetched_from + len(self._fetched):
            self._fetch(start, end)
        self._position = end
        return self._fetched[start - self._fetched_from : end - self._fetched_from]

    def _fetch(self, start: int, end: int) -> None:
        # A scan of records skips from one header to the next, and that counts as following on.
        distance = start - self._fetched_from
        follows_on = self._fetched and 0 <= distance <= 2 * len(self._fetched) + _MIN_READ_AHEAD
        if follows_on:
            ahead = min(max(2 * len(self._fetched), _MIN_READ_AHEAD), _MAX_READ_AHEAD)
            end = min(max(end, start + ahead), self._stored.size)
        self._fetched = Client().get_range(self._stored, start, end)
        self._fetched_from = start
