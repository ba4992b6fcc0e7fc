"""Reads and writes files, alike on a disk and in a bucket.

A local path goes to the operating system, and one with a scheme to its `storage`.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from controller.errors import ConfigError, FileError, RunError, WriteError
from controller.support import tf_errors
from controller.support.storage import registry, scratch
from controller.support.storage.connections import is_bucket
from controller.support.storage.registry import storage_of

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
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path))
    scheme, _, rest = path.partition("://")
    return f"{scheme}://{rest.rstrip('/')}"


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
    elif is_bucket(path):
        _require_access(path)
    return path


def _require_access(directory: str) -> None:
    """Refuses a bucket that does not exist, or credentials that its store does not take."""
    try:
        is_directory(directory)
    except FileError as error:
        if error.exit_code == ConfigError.exit_code:
            raise ConfigError(error.message) from error
        raise


def exists(path: str) -> bool:
    with reading(path):
        return _local_mode(path) is not None if is_local(path) else storage_of(path).exists(path)


def is_directory(path: str) -> bool:
    with reading(path):
        if is_local(path):
            return stat.S_ISDIR(_local_mode(path) or 0)
        return storage_of(path).is_directory(path)


def list_names(directory: str) -> list[str]:
    """Returns the sorted names in `directory`, or none if it does not exist."""
    with reading(directory):
        if is_local(directory):
            return sorted(os.listdir(directory)) if exists(directory) else []
        return sorted(storage_of(directory).list_names(directory.rstrip("/")))


def size(path: str) -> int:
    found = version(path)
    if found is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return found[0]


def version(path: str) -> tuple[int, int] | None:
    """Returns a file's size and the time of its last change in nanoseconds, or None if absent."""
    with reading(path):
        if not is_local(path):
            return storage_of(path).version(path)
        if not exists(path):
            return None
        local = os.stat(path)
        return local.st_size, local.st_mtime_ns


def read(path: str) -> bytes:
    with reading(path):
        if not is_local(path):
            return storage_of(path).read(path)
        with open(path, "rb") as file:
            return file.read()


def open_for_reading(path: str) -> BinaryIO:
    """Opens a file without a buffer, for reads at scattered offsets."""
    if is_local(path):
        return open(path, "rb", buffering=0)
    return storage_of(path).open_for_reading(path)


def write(path: str, content: bytes) -> None:
    """Writes a file. On a disk it does so in place, and a crash can leave part of `content`."""
    with writing(path):
        if not is_local(path):
            storage_of(path).write(path, content)
            return
        with open(path, "wb") as file:
            file.write(content)


def replace(path: str, content: bytes, *, writer: str = "") -> None:
    """Writes a file durably and atomically, so a crash leaves the old content or the new.

    Processes that may replace one file at once each give a `writer` of their own.
    """
    if not is_local(path):
        write(path, content)
        return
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
    folder = directory if is_local(path) else scratch.new_folder()
    draft = os.path.join(folder, f".{name[:100]}{unique_name()}.draft")
    try:
        write(draft, b"")
        yield draft
        if is_local(path):
            sync(draft)
            rename(draft, path)
        else:
            copy(draft, path)
    finally:
        remove(draft if is_local(path) else folder)


def readable_folder(paths: Sequence[str]) -> str:
    """Returns a folder from which TensorFlow can read these files of one directory.

    Files in a bucket are fetched, unless this process has them already.
    """
    if is_local(paths[0]):
        return os.path.dirname(paths[0])
    with reading(paths[0]):
        return storage_of(paths[0]).readable_folder(paths)


@contextlib.contextmanager
def writable_folder(directory: str) -> Iterator[str]:
    """Yields a folder for TensorFlow to write to. After the block, its files are in `directory`."""
    if is_local(directory):
        yield directory
        return
    with contextlib.ExitStack() as staging:
        with writing(directory):
            folder = staging.enter_context(storage_of(directory).writable_folder(directory))
        yield folder
        with writing(directory):
            staging.close()


def appendable_path(path: str) -> str:
    """Returns a local path by which a library can append to a file. A bucket must be leased."""
    mirror = registry.mirror_of(path)
    with writing(path):
        return mirror.local_file(path) if mirror else path


def wait_for_upload(directory: str) -> None:
    """Returns once other processes can read all that this one has written to a run."""
    if mirror := registry.mirror_of(directory):
        mirror.uploader.flush()


def refresh(directory: str) -> None:
    """Makes sure that later reads see what other processes have written to a run by now."""
    if mirror := registry.mirror_of(directory):
        with reading(directory):
            mirror.uploader.refresh()


def unique_name() -> str:
    """Returns a dot and some random characters, to make a file's name unique."""
    return f".{uuid.uuid4().hex[:12]}"


def append(path: str, content: bytes) -> None:
    """Adds to the end of a file. An object in a bucket is sent again whole."""
    with writing(path):
        if not is_local(path):
            storage_of(path).append(path, content)
            return
        with open(path, "ab") as file:
            file.write(content)


def sync(path: str) -> None:
    """Flushes a file, or a directory's entries, to disk."""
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
            storage_of(source).rename(source, target)


def copy(source: str, target: str) -> None:
    """Copies a file, and overwrites any at `target`."""
    with writing(target):
        if is_local(source) and is_local(target):
            shutil.copyfile(source, target)
        elif is_local(source):
            storage_of(target).upload(source, target)
        elif is_local(target):
            storage_of(source).download(source, target)
        else:
            with drafting(target) as draft:
                copy(source, draft)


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
            storage_of(path).make_directory(path)


def make_new_directory(path: str) -> bool:
    """Makes a directory, and returns False if it was there already.

    Only one of several processes gets True.
    """
    if exists(path):
        return False
    make_directory(os.path.dirname(path))
    with writing(path):
        if not is_local(path):
            return storage_of(path).make_new_directory(path)
        try:
            os.mkdir(path)
        except FileExistsError:
            return False
    return True


def remove(path: str) -> None:
    """Removes a file or a whole directory, if it is there."""
    with writing(path):
        if not is_local(path):
            storage_of(path).remove(path.rstrip("/"))
        elif is_directory(path):
            shutil.rmtree(path)
        elif exists(path):
            os.remove(path)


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
