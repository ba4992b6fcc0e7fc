"""Files under a scheme that TensorFlow or one of its plugins knows."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from typing import BinaryIO

from controller.errors import ConfigError
from controller.support.storage.base import Storage


class TensorFlowFiles(Storage):
    """Goes through `tf.io.gfile`. Making it refuses a `path` whose scheme that does not know."""

    def __init__(self, path: str) -> None:
        import tensorflow as tf

        self._gfile = tf.io.gfile
        scheme = path.partition("://")[0]
        if scheme not in self._gfile.get_registered_schemes():
            raise ConfigError(
                f"There is no file system for {path}. Use s3:// or gs://, mount the store as a "
                f"folder, or import a plugin of TensorFlow's that registers {scheme}://."
            )

    def version(self, path: str) -> tuple[int, int] | None:
        if not self._gfile.exists(path):
            return None
        found = self._gfile.stat(path)
        return found.length, found.mtime_nsec

    def is_directory(self, path: str) -> bool:
        return self._gfile.isdir(path)

    def exists(self, path: str) -> bool:
        return self._gfile.exists(path)

    def list_names(self, directory: str) -> list[str]:
        if not self.exists(directory):
            return []
        return [name.rstrip("/") for name in self._gfile.listdir(directory)]

    def read(self, path: str) -> bytes:
        with self.open_for_reading(path) as file:
            return file.read()

    def open_for_reading(self, path: str) -> BinaryIO:
        return self._gfile.GFile(path, "rb")

    def write(self, path: str, content: bytes) -> None:
        draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.draft")
        with self._gfile.GFile(draft, "wb") as file:
            file.write(content)
        self.rename(draft, path)

    def rename(self, source: str, target: str) -> None:
        self._gfile.rename(source, target, overwrite=True)

    def make_directory(self, path: str) -> None:
        self._gfile.makedirs(path)

    def remove(self, path: str) -> None:
        if not self.exists(path):
            return
        if self.is_directory(path):
            self._gfile.rmtree(path)
        else:
            self._gfile.remove(path)

    def download(self, path: str, local_path: str) -> None:
        self._gfile.copy(path, local_path, overwrite=True)

    def upload(self, local_path: str, path: str) -> None:
        self._gfile.copy(local_path, path, overwrite=True)

    def readable_folder(self, paths: Sequence[str]) -> str:
        return os.path.dirname(paths[0])

    def writable_folder(self, directory: str) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(directory)
