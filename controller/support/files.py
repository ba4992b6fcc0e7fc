"""File operations that work on a disk and on an object store.

A path with a scheme goes through `tf.io.gfile`. A local one goes to the operating system, which
can sync and append, and spares `--mode=status` the import of TensorFlow.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from controller.errors import ConfigError

# TensorFlow finds a checkpoint's files by pattern, and no escaping gets these through.
_PATTERN_CHARACTERS = "[*?\\"


def is_local(path: str) -> bool:
    return "://" not in path


def resolve(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def checkpoint_directory(path: str | os.PathLike[str]) -> str:
    """Resolves `path`, and refuses it unless checkpoints there could be read back."""
    path = resolve(path)
    for character in _PATTERN_CHARACTERS:
        if character in path:
            raise ConfigError(
                f"TensorFlow cannot read checkpoints from a path with '{character}' in it: "
                f"{path}. Choose another directory."
            )
    if is_local(path):
        existing = path
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        if not os.path.isdir(existing):
            raise ConfigError(f"{existing} is a file, where a directory is needed.")
    return path


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else _gfile().exists(path)


def is_directory(path: str) -> bool:
    return os.path.isdir(path) if is_local(path) else _gfile().isdir(path)


def list_names(directory: str) -> list[str]:
    """The sorted names in `directory`; none if it does not exist."""
    if not exists(directory):
        return []
    with _os_errors(directory):
        names = os.listdir(directory) if is_local(directory) else _gfile().listdir(directory)
    return sorted(name.rstrip("/") for name in names)


def size(path: str) -> int:
    with _os_errors(path):
        return os.path.getsize(path) if is_local(path) else _gfile().stat(path).length


def version(path: str) -> tuple[int, int] | None:
    """A value that changes when the file does, or None if there is no such file."""
    if not exists(path):
        return None
    if is_local(path):
        local = os.stat(path)
        return local.st_size, local.st_mtime_ns
    remote = _gfile().stat(path)
    return remote.length, remote.mtime_nsec


def read(path: str) -> bytes:
    with _os_errors(path), (open if is_local(path) else _gfile().GFile)(path, "rb") as file:
        return file.read()


def open_for_reading(path: str) -> Any:
    """Unbuffered, for reads at scattered offsets."""
    return open(path, "rb", buffering=0) if is_local(path) else _gfile().GFile(path, "rb")


def write(path: str, content: bytes) -> None:
    """Writes in place: a crash can leave part of `content`."""
    with _os_errors(path), (open if is_local(path) else _gfile().GFile)(path, "wb") as file:
        file.write(content)


def replace(path: str, content: bytes) -> None:
    """Writes durably and atomically: a crash leaves the old content or the new."""
    directory, name = os.path.split(path)
    # TensorBoard would read a draft with "tfevents" in its name.
    draft = os.path.join(directory, f".{name.replace('tfevents', 'draft')}.draft")
    write(draft, content)
    sync(draft)
    rename(draft, path)
    sync(directory)


def append(path: str, content: bytes) -> None:
    if is_local(path):
        with open(path, "ab") as file:
            file.write(content)
    else:
        replace(path, (read(path) if exists(path) else b"") + content)


def sync(path: str) -> None:
    """Flushes a file, or a directory's entries, to disk. Object stores do so on close."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename(source: str, target: str) -> None:
    with _os_errors(source):
        if is_local(source):
            os.replace(source, target)
        else:
            _gfile().rename(source, target, overwrite=True)


def make_directory(path: str) -> None:
    with _os_errors(path):
        if is_local(path):
            os.makedirs(path, exist_ok=True)
        else:
            _gfile().makedirs(path)


def remove(path: str) -> None:
    """Removes a file or a whole directory, if it is there."""
    if not exists(path):
        return
    with _os_errors(path):
        if is_directory(path):
            (shutil.rmtree if is_local(path) else _gfile().rmtree)(path)
        else:
            (os.remove if is_local(path) else _gfile().remove)(path)


def _gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile


@contextlib.contextmanager
def _os_errors(path: str) -> Iterator[None]:
    """Gives callers one family of errors, wherever the path leads."""
    if is_local(path):
        yield
        return
    import tensorflow as tf

    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
