"""Keeps the files that a user's callback writes line by line in step with the checkpoints.

A restart calls `on_train_begin` again, which may empty such a file, and repeats the epochs after
the checkpoint, which would add their lines twice.
"""

import builtins
import contextlib
import io
import os
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from controller.hooks.keras_callbacks.model_saves import portable

_MAX_BYTES = 64 << 20  # Each save reads the file.


class LogFiles:
    """The files that one callback has opened to append to, or to write as training begins."""

    def __init__(self) -> None:
        self._opened: dict[str, IO[Any] | None] = {}

    @contextlib.contextmanager
    def watching(self, *, is_beginning: bool) -> Iterator[None]:
        """Notes the files that this thread opens in the block."""
        usual_open = builtins.open
        thread = threading.get_ident()
        modes = "aw" if is_beginning else "a"

        def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
            opened = usual_open(file, mode, *args, **kwargs)
            is_a_log = isinstance(file, str | os.PathLike) and not set(mode).isdisjoint(modes)
            if is_a_log and threading.get_ident() == thread:
                self._opened[portable(os.fspath(file))] = opened
            return opened

        for module in (builtins, io):  # `Path.open` uses the second.
            vars(module)["open"] = noting_open
        try:
            yield
        finally:
            for module in (builtins, io):
                vars(module)["open"] = usual_open

    def measure(self) -> dict[str, list[int]]:
        """Returns each file's size and checksum. A checkpoint holds none of its text."""
        self._flush()
        paths = [path for path in self._opened if os.path.isfile(path)]
        small = {
            path: Path(path).read_bytes() for path in paths if os.path.getsize(path) < _MAX_BYTES
        }
        return {path: [len(content), zlib.crc32(content)] for path, content in small.items()}

    @contextlib.contextmanager
    def put_back_after(self, measured: Mapping[str, Sequence[int]]) -> Iterator[None]:
        """Makes the files what they were when `measured`, whatever the block does to them."""
        contents = {}
        for path, (size, checksum) in measured.items():
            if os.path.isfile(path):
                content = Path(path).read_bytes()[:size]
                if zlib.crc32(content) == checksum:  # Otherwise it is no longer that file.
                    contents[path] = content
        try:
            with self.watching(is_beginning=True):
                yield
        finally:
            self._flush()
            for path, content in contents.items():
                Path(path).write_bytes(content)
                file = self._opened.setdefault(path, None)
                if file and not file.closed:
                    file.seek(0, os.SEEK_END)

    def _flush(self) -> None:
        for file in self._opened.values():
            if file and not file.closed:
                file.flush()
