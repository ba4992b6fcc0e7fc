"""Keeps a run directory to one trainer, and to one writer of its evaluations.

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

_TRAINING = ".training.lock"
_EVALUATION = ".evaluation.lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_RETRY_SECS = 0.02
_MAX_TRIES = 10

_log = logging.getLogger("epicycle")
_held: set[int] = set()  # The descriptors of the lock files that this process has open.


def training_lock(directory: str) -> contextlib.AbstractContextManager[None]:
    """Holds the right to train in `directory`, or raises a ConfigError if another process does."""
    return _lock(directory, _TRAINING, _second_trainer(directory))


@contextlib.contextmanager
def for_trainer(directory: str, evaluates: bool) -> Iterator[None]:
    """Holds the training lock, and also the evaluation lock for a trainer that `evaluates`."""
    scores_lock = evaluation_lock(directory) if evaluates else contextlib.nullcontext()
    with training_lock(directory), scores_lock:
        yield


def evaluation_lock(directory: str) -> contextlib.AbstractContextManager[None]:
    """Holds the right to record evaluations, or raises a ConfigError if another process does."""
    refusal = ConfigError(
        f"Another process is recording evaluations in {directory}. Only one may: run the trainer "
        "with --mode=train, beside a single --mode=continuous_eval."
    )
    return _lock(directory, _EVALUATION, refusal)


@contextlib.contextmanager
def if_free(directory: str, name: str) -> Iterator[bool]:
    """Takes the lock called `name` if it is free, and yields whether it did."""
    with _opened(directory, name) as descriptor:
        yield _try_lock(descriptor, fcntl.LOCK_EX)


@contextlib.contextmanager
def waiting_for(directory: str, name: str) -> Iterator[None]:
    """Holds the lock called `name`, after waiting for as long as another process has it."""
    with _opened(directory, name) as descriptor:
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            time.sleep(_RETRY_SECS)
        yield


def has_trainer(directory: str) -> bool:
    """Returns whether a trainer is running. It writes nothing, so any directory can be asked."""
    path = os.path.join(directory, _TRAINING)
    if not files.is_local(path) or not os.path.exists(path):
        return False
    with files.reading(path), open(path, "rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def refuse_second_trainer(directory: str) -> None:
    """Raises a ConfigError if a trainer is running in `directory`."""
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
        for _ in range(_MAX_TRIES):
            if _try_lock(descriptor, fcntl.LOCK_EX):
                break
            time.sleep(_RETRY_SECS)
        else:
            raise refusal
        yield


@contextlib.contextmanager
def _opened(directory: str, name: str) -> Iterator[int]:
    """Yields the descriptor of a lock file, which it creates if need be."""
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
    """Returns whether it got the lock, without waiting. Where there are no locks, it says yes."""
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
    """Closes a forked child's locks, since a data loader may outlive a trainer that is killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)
