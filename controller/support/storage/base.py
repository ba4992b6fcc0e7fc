"""The interface of a place that keeps files under URLs."""

import abc
import contextlib
from collections.abc import Sequence
from typing import BinaryIO


class Storage(abc.ABC):
    """Keeps files. A missing one raises FileNotFoundError."""

    @abc.abstractmethod
    def version(self, path: str) -> tuple[int, int] | None:
        """Returns a file's size and the time of its last change in nanoseconds, or None."""

    @abc.abstractmethod
    def is_directory(self, path: str) -> bool: ...

    def exists(self, path: str) -> bool:
        return self.version(path) is not None or self.is_directory(path)

    @abc.abstractmethod
    def list_names(self, directory: str) -> list[str]:
        """Returns the names in a directory, or none if it does not exist."""

    @abc.abstractmethod
    def read(self, path: str) -> bytes: ...

    @abc.abstractmethod
    def open_for_reading(self, path: str) -> BinaryIO: ...

    @abc.abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Writes a file, so that a reader sees either the old content or the new."""

    def append(self, path: str, content: bytes) -> None:
        earlier = self.read(path) if self.exists(path) else b""
        self.write(path, earlier + content)

    @abc.abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    @abc.abstractmethod
    def make_directory(self, path: str) -> None: ...

    def make_new_directory(self, path: str) -> bool:
        """Makes a directory that was just seen to be absent. Returns False if it came too late."""
        self.make_directory(path)
        return True

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file or a whole directory, if it is there."""

    @abc.abstractmethod
    def download(self, path: str, local_path: str) -> None: ...

    @abc.abstractmethod
    def upload(self, local_path: str, path: str) -> None: ...

    @abc.abstractmethod
    def readable_folder(self, paths: Sequence[str]) -> str:
        """Returns a folder from which TensorFlow can read these files of one directory."""

    @abc.abstractmethod
    def writable_folder(self, directory: str) -> contextlib.AbstractContextManager[str]:
        """Yields a folder for TensorFlow to write to. What it writes ends up in `directory`."""
