"""Reads and writes files, alike on a disk and on an object store.

A path with a scheme goes through `tf.io.gfile`. A local one goes to the operating system, which
can sync and append, and spares `--mode=status` the import of TensorFlow.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from types import ModuleType
from typing import IO, BinaryIO

from controller.errors import ConfigError, FileError, RunError, WriteError
from controller.support import tf_errors

# TensorFlow finds a checkpoint's files by pattern, and no escaping gets these through.
_PATTERN_CHARACTERS = "[*?\\"
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# After one of these errors, another try would fail likewise.
_LASTING = (*_ABSENT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENAMETOOLONG)
# A hard link fails with one of these where the file system has none, or allows no more of them.
_CANNOT_LINK = (
    errno.EPERM,
    errno.EACCES,
    errno.EXDEV,
    errno.ENOTSUP,
    errno.ENOSYS,
    errno.EINVAL,
    errno.EMLINK,
)
# After one of these, another try may succeed.
TRANSIENT_ERRORS = (
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
)


def is_local(path: str) -> bool:
    return "://" not in path


def resolve(path: str | os.PathLike[str]) -> str:
    """Returns a local path as an absolute one, and a URL without any slash at its end."""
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
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        if not os.path.exists(existing):
            raise ConfigError(
                f"{existing} is a link to {os.readlink(existing)}, which does not exist. Make or "
                "mount that directory, or remove the link."
            )
        if not os.path.isdir(existing):
            raise ConfigError(f"{existing} is a file, where a directory is needed.")
    return path


def exists(path: str) -> bool:
    with reading(path):
        return _local_mode(path) is not None if is_local(path) else _gfile(path).exists(path)


def is_directory(path: str) -> bool:
    with reading(path):
        if is_local(path):
            return stat.S_ISDIR(_local_mode(path) or 0)
        return _gfile(path).isdir(path)


def list_names(directory: str) -> list[str]:
    """Returns the sorted names in `directory`, or none if it does not exist."""
    if not exists(directory):
        return []
    with reading(directory):
        file_system = os if is_local(directory) else _gfile(directory)
        names = file_system.listdir(directory)
    return sorted(name.rstrip("/") for name in names)


def size(path: str) -> int:
    with reading(path):
        return os.path.getsize(path) if is_local(path) else _gfile(path).stat(path).length


def version(path: str) -> tuple[int, int] | None:
    """Returns a file's size and the time of its last change in nanoseconds, or None if absent."""
    if not exists(path):
        return None
    with reading(path):
        if is_local(path):
            local = os.stat(path)
            return local.st_size, local.st_mtime_ns
        remote = _gfile(path).stat(path)
        return remote.length, remote.mtime_nsec


def read(path: str) -> bytes:
    with reading(path), _open(path, "rb") as file:
        return file.read()


def open_for_reading(path: str) -> BinaryIO:
    """Opens a file without a buffer, for reads at scattered offsets."""
    return open(path, "rb", buffering=0) if is_local(path) else _gfile(path).GFile(path, "rb")


def write(path: str, content: bytes) -> None:
    """Writes a file in place, so a crash can leave part of `content`."""
    with writing(path), _open(path, "wb") as file:
        file.write(content)


def replace(path: str, content: bytes, *, writer: str = "") -> None:
    """Writes a file durably and atomically, so a crash leaves the old content or the new.

    Processes that may replace one file at once each give a `writer` of their own.
    """
    directory, name = os.path.split(path)
    # TensorBoard would read a draft with "tfevents" in its name.
    draft = os.path.join(directory, f".{name.replace('tfevents', 'draft')}{writer}.draft")
    try:
        write(draft, content)
        sync(draft)
    except FileError:
        remove(draft)
        raise
    rename(draft, path)
    sync(directory)


@contextlib.contextmanager
def drafting(path: str) -> Iterator[str]:
    """Yields a local path to fill, which then replaces `path` whole."""
    directory, name = os.path.split(path)
    make_directory(directory)
    folder = directory if is_local(path) else tempfile.gettempdir()
    draft = os.path.join(folder, f".{name[:100]}{unique_name()}.draft")
    try:
        write(draft, b"")
        yield draft
        sync(draft)
        if is_local(path):
            rename(draft, path)
        else:
            with writing(path):
                _gfile(path).copy(draft, path, overwrite=True)
    finally:
        remove(draft)


def unique_name() -> str:
    """Returns a dot and some random characters, to make a file's name unique."""
    return f".{uuid.uuid4().hex[:12]}"


def append(path: str, content: bytes) -> None:
    """Adds to the end of a file. On an object store, that rewrites the whole file."""
    if is_local(path):
        with writing(path), open(path, "ab") as file:
            file.write(content)
    else:
        earlier = read(path) if exists(path) else b""
        replace(path, earlier + content)


def sync(path: str) -> None:
    """Flushes a file, or a directory's entries, to disk. Object stores do so on close."""
    if is_local(path):
        with writing(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def rename(source: str, target: str) -> None:
    """Renames `source`, and replaces any file at `target`."""
    with writing(target):
        if is_local(source):
            os.replace(source, target)
        else:
            _gfile(source).rename(source, target, overwrite=True)


def copy(source: str, target: str) -> None:
    """Copies a file, and overwrites any at `target`."""
    with writing(target):
        if is_local(source) and is_local(target):
            shutil.copyfile(source, target)
        else:
            _gfile(target if is_local(source) else source).copy(source, target, overwrite=True)


def link(source: str, target: str) -> bool:
    """Makes a hard link to a local file, and returns False if the file system cannot."""
    with writing(target):
        try:
            os.link(os.path.realpath(source), target)
        except OSError as error:
            if error.errno in _CANNOT_LINK:
                return False
            raise
    if is_same_file(source, target):
        return True
    # Some network file systems make a link that cannot be told from an independent copy.
    remove(target)
    return False


def is_same_file(first: str, second: str) -> bool:
    """Returns whether two paths both exist, and are names of one local file."""
    if not all(is_local(path) and exists(path) for path in (first, second)):
        return False
    with reading(first):
        return os.path.samefile(first, second)


@contextlib.contextmanager
def scratch_directory(path: str) -> Iterator[str]:
    """Makes an empty directory at `path`, and removes it with its contents after the block."""
    remove(path)
    make_directory(path)
    try:
        yield path
    finally:
        remove(path)


def make_directory(path: str) -> None:
    """Makes a directory and its parents, unless they exist."""
    with writing(path):
        if is_local(path):
            os.makedirs(path, exist_ok=True)
        else:
            _gfile(path).makedirs(path)


def make_new_directory(path: str) -> bool:
    """Makes a directory, and returns False if it was there already.

    On a disk, only one of several processes gets True.
    """
    if exists(path):
        return False
    make_directory(os.path.dirname(path))
    with writing(path):
        try:
            if is_local(path):
                os.mkdir(path)
            else:
                make_directory(path)
        except FileExistsError:
            return False
    return True


def remove(path: str) -> None:
    """Removes a file or a whole directory, if it is there."""
    if not exists(path):
        return
    with writing(path):
        if is_directory(path):
            remove_tree = shutil.rmtree if is_local(path) else _gfile(path).rmtree
            remove_tree(path)
        else:
            remove_file = os.remove if is_local(path) else _gfile(path).remove
            remove_file(path)


def reading(path: str) -> contextlib.AbstractContextManager[None]:
    """Turns any file system's error in the block into a FileNotFoundError or a FileError."""
    return _explaining(FileError, f"Cannot read {path}")


def writing(path: str) -> contextlib.AbstractContextManager[None]:
    """Turns any file system's error in the block into a FileNotFoundError or a WriteError."""
    return _explaining(WriteError, f"Cannot write to {path}")


@contextlib.contextmanager
def _explaining(kind: type[FileError], failure: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, FileError):
        raise
    except OSError as error:
        raise _file_error(kind, f"{failure}: {error.strerror or error}.", error.errno) from error
    except Exception as error:
        tf = sys.modules.get("tensorflow")  # If it is not loaded, the error cannot be its own.
        if not (tf and isinstance(error, tf.errors.OpError)):
            raise
        cause = tf_errors.cause(error)
        if isinstance(error, tf.errors.NotFoundError):
            raise FileNotFoundError(cause) from error
        number = errno.EACCES if isinstance(error, tf.errors.PermissionDeniedError) else None
        raise _file_error(kind, f"{failure}: {cause}.", number) from error


def _file_error(kind: type[FileError], message: str, number: int | None) -> FileError:
    error = kind(message)
    error.errno = number
    error.exit_code = ConfigError.exit_code if number in _LASTING else RunError.exit_code
    return error


def _local_mode(path: str) -> int | None:
    """Returns a file's mode, or None if it is absent.

    Unlike `os.path.exists`, it does not take a failing disk for a missing file.
    """
    try:
        return os.stat(path).st_mode
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def _open(path: str, mode: str) -> IO[bytes]:
    return open(path, mode) if is_local(path) else _gfile(path).GFile(path, mode)


def _gfile(path: str) -> ModuleType:
    """Returns `tf.io.gfile`, and refuses a path whose scheme it does not know."""
    import tensorflow as tf

    scheme = path.partition("://")[0]
    known = tf.io.gfile.get_registered_schemes()
    if scheme not in known:
        listed = ", ".join(f"{name}://" for name in sorted(known) if name)
        raise ConfigError(
            f"TensorFlow has no file system for {path}. It has {listed}. Mount the store as a "
            f"folder, or import a plugin that registers {scheme}://."
        )
    return tf.io.gfile
