"""One trainer for a directory, and one writer for its evaluations.

The kernel drops a lock when its holder dies, so none is ever stale. Object stores have no locks.
"""

import contextlib
import errno
import fcntl
import logging
import os
import time
from collections.abc import Iterator

from controller.errors import ConfigError, FileError
from controller.support import files

_TRAINING, _EVALUATION = ".training.lock", ".evaluation.lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_log = logging.getLogger("epicycle")
_held: set[int] = set()


def training_lock(directory: str) -> contextlib.AbstractContextManager[None]:
    return _lock(directory, _TRAINING, _second_trainer(directory))


@contextlib.contextmanager
def for_trainer(directory: str, evaluates: bool) -> Iterator[None]:
    of_scores = evaluation_lock(directory) if evaluates else contextlib.nullcontext()
    with training_lock(directory), of_scores:
        yield


def evaluation_lock(directory: str) -> contextlib.AbstractContextManager[None]:
    refusal = ConfigError(
        f"Another process is recording evaluations in {directory}. Only one may: run the trainer "
        "with --mode=train, beside a single --mode=continuous_eval."
    )
    return _lock(directory, _EVALUATION, refusal)


@contextlib.contextmanager
def if_free(directory: str, name: str) -> Iterator[bool]:
    """Yields whether it has the lock."""
    with _opened(directory, name) as descriptor:
        yield _try_lock(descriptor, fcntl.LOCK_EX)


@contextlib.contextmanager
def waiting_for(directory: str, name: str) -> Iterator[None]:
    with _opened(directory, name) as descriptor:
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            time.sleep(0.02)
        yield


def has_trainer(directory: str) -> bool:
    """Writes nothing, so that it can be asked of any directory."""
    path = os.path.join(directory, _TRAINING)
    if not files.is_local(path) or not os.path.exists(path):
        return False
    with files.reading(path), open(path, "rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def refuse_second_trainer(directory: str) -> None:
    if has_trainer(directory):
        raise _second_trainer(directory)


def _second_trainer(directory: str) -> ConfigError:
    return ConfigError(
        f"Another trainer is running in {directory}. Stop it, or choose another --model_dir."
    )


@contextlib.contextmanager
def _lock(directory: str, name: str, refusal: ConfigError) -> Iterator[None]:
    if not files.is_local(directory):
        files.make_directory(directory)
        yield
        return
    with _opened(directory, name) as descriptor:
        # `has_trainer` holds the lock for an instant, which must not turn a trainer away.
        for _ in range(10):
            if _try_lock(descriptor, fcntl.LOCK_EX):
                break
            time.sleep(0.02)
        else:
            raise refusal
        yield


@contextlib.contextmanager
def _opened(directory: str, name: str) -> Iterator[int]:
    try:
        with files.writing(directory):
            os.makedirs(directory, exist_ok=True)
            descriptor = os.open(os.path.join(directory, name), os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror}.") from error
    except FileError as error:
        if error.exit_code == ConfigError.exit_code:
            raise ConfigError(error.message) from error
        raise
    _held.add(descriptor)
    try:
        yield descriptor
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _log.warning("This file system has no locks, so a second trainer would go unnoticed.")
    return True


def _drop_inherited_locks() -> None:
    """A forked data loader that outlives a killed trainer must not keep its lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)
