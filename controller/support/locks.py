"""Keeps a run directory to one trainer, and to one writer of its evaluations.

The kernel drops a lock when its holder dies. A file server keeps the lock of a machine that has
died, so there a lock that is held is waited for. Object stores have no locks.
"""

import contextlib
import errno
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator

from controller.errors import ConfigError, FileError, RunError
from controller.support import files, mounts
from controller.support.layout import Name

_TRAINING = ".training.lock"
_EVALUATION = ".evaluation.lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_RETRY_SECS = 0.02
_MAX_TRIES = 10
_SERVER_WAIT_SECS = 120.0  # An NFSv4 server usually lets a dead client's lock go after 90 s.
_SERVER_RETRY_SECS = 0.5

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
        refusal = _second_trainer(directory)
        _outwait(directory, _TRAINING, refusal, is_free=lambda: not has_trainer(directory))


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
            _outwait(directory, name, refusal, is_free=lambda: _try_lock(descriptor, fcntl.LOCK_EX))
        yield


def _outwait(
    directory: str, name: str, refusal: ConfigError, *, is_free: Callable[[], bool]
) -> None:
    """Returns once a lock that is held has come free, if its holder may be a dead machine.

    It raises `refusal` if the holder is alive. If it cannot tell it raises a RunError, so that a
    scheduler tries again.
    """
    if not mounts.is_on_a_server(directory):
        raise refusal
    path = os.path.join(directory, name)
    _log.info("Waiting for %s, which a machine that has died may still hold.", path)
    deadline = time.monotonic() + _SERVER_WAIT_SECS
    journal = _read_journal(directory)
    while not is_free():
        if name == _TRAINING and _read_journal(directory) != journal:
            raise refusal
        if time.monotonic() > deadline:
            raise RunError(
                f"{path} is still locked after {_SERVER_WAIT_SECS:g} s, perhaps by a machine that "
                "has died. Launch again later. NFSv3 keeps such a lock until that machine is back: "
                "if you are sure that nothing is using the run, delete the file."
            )
        time.sleep(_SERVER_RETRY_SECS)


def _read_journal(directory: str) -> bytes | None:
    """Returns the run's journal, which a live trainer writes anew each second."""
    path = os.path.join(directory, Name.JOURNAL)
    return files.read(path) if files.exists(path) else None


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
