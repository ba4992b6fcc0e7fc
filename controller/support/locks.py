"""Keeps a run directory to one trainer, and to one writer of its evaluations.

The kernel drops a lock when its holder dies. A file server keeps the lock of a machine that has
died, so there a lock that is held is waited for. In a bucket, each lock is a lease.
"""

import contextlib
import errno
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping

from controller.errors import ConfigError, FileError, RunError
from controller.support import files, mounts
from controller.support.layout import Name
from controller.support.storage import lease, registry
from controller.support.storage.connections import is_bucket

_TRAINING = ".training.lock"
_EVALUATION = ".evaluation.lock"
_SWEEP = ".sweep.lease"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_RETRY_SECS = 0.02
_MAX_TRIES = 10
_SERVER_WAIT_SECS = 120.0  # An NFSv4 server usually lets a dead client's lock go after 90 s.
_SERVER_RETRY_SECS = 0.5

_log = logging.getLogger("epicycle")
_held: set[int] = set()  # The descriptors of the lock files that this process has open.


def are_possible_in(directory: str) -> bool:
    """Returns whether the directory has locks. One on a file system of TensorFlow's has none."""
    return files.is_local(directory) or is_bucket(directory)


def training_lock(directory: str) -> contextlib.AbstractContextManager[None]:
    """Holds the right to train in `directory`, or raises a ConfigError if another process does."""
    return for_trainer(directory, evaluates=False)


@contextlib.contextmanager
def for_trainer(directory: str, evaluates: bool) -> Iterator[None]:
    """Holds the training lock, and also the evaluation lock for a trainer that `evaluates`."""
    refusals = {_TRAINING: _second_trainer(directory)}
    if evaluates:
        refusals[_EVALUATION] = _second_evaluator(directory)
    with _exclusive(directory, refusals, is_sole_writer=evaluates):
        yield


def evaluation_lock(directory: str) -> contextlib.AbstractContextManager[None]:
    """Holds the right to record evaluations, or raises a ConfigError if another process does."""
    return _exclusive(directory, {_EVALUATION: _second_evaluator(directory)}, is_sole_writer=False)


def for_sweep(directory: str) -> contextlib.AbstractContextManager[None]:
    """Keeps other processes out of a sweep in a bucket. On a disk, any number may share one."""
    if not is_bucket(directory):
        return contextlib.nullcontext()
    refusal = ConfigError(
        f"Another process is running the sweep in {directory}. In a bucket, only one may."
    )
    # What a trial writes is looked for when it has ended.
    return _exclusive(directory, {_SWEEP: refusal}, is_sole_writer=True)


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
    if is_bucket(path):
        with files.reading(path):
            return lease.seems_held(path)
    if not files.is_local(path) or not os.path.exists(path):
        return False
    with files.reading(path), open(path, "rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def refuse_second_trainer(directory: str) -> None:
    """Raises a ConfigError if a trainer is running in `directory`."""
    refusal = _second_trainer(directory)
    if is_bucket(directory):
        with _refusing_if_unwritable(directory):
            lease.wait_until_free(os.path.join(directory, _TRAINING), refusal)
    elif has_trainer(directory):
        _outwait(directory, _TRAINING, refusal, is_free=lambda: not has_trainer(directory))


def _second_trainer(directory: str) -> ConfigError:
    return ConfigError(
        f"Another trainer is running in {directory}. Stop it, or choose another --model_dir."
    )


def _second_evaluator(directory: str) -> ConfigError:
    return ConfigError(
        f"Another process is recording evaluations in {directory}. Only one may: run the trainer "
        "with --mode=train, beside a single --mode=continuous_eval."
    )


@contextlib.contextmanager
def _exclusive(
    directory: str, refusals: Mapping[str, ConfigError], *, is_sole_writer: bool
) -> Iterator[None]:
    """Holds each lock that `refusals` names, or raises the refusal of one that is taken.

    In a bucket the locks are leases, and leaving the block waits for the upload.
    """
    with contextlib.ExitStack() as held:
        if is_bucket(directory):
            leased = registry.leased(directory, refusals, follows_others=not is_sole_writer)
            with _refusing_if_unwritable(directory):
                held.enter_context(leased)
        else:
            for name, refusal in refusals.items():
                held.enter_context(_lock(directory, name, refusal))
        yield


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
    path = os.path.join(directory, name)
    if not mounts.is_on_a_server(directory) or mounts.is_locked_from_here(path):
        raise refusal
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
    with _refusing_if_unwritable(directory):
        path = files.appendable_path(os.path.join(directory, name))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        yield descriptor
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


@contextlib.contextmanager
def _refusing_if_unwritable(directory: str) -> Iterator[None]:
    """Turns a failure to write into a ConfigError, if another launch would fail likewise."""
    try:
        with files.writing(directory):
            yield
    except FileNotFoundError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror}.") from error
    except FileError as error:
        if error.exit_code == ConfigError.exit_code:
            raise ConfigError(error.message) from error
        raise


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
