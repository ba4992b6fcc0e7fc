"""Work in processes that are forked from this one, which has imported TensorFlow but not run it."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from controller.display.console import printing_messages
from controller.errors import ConfigError, EpicycleError
from controller.support import stopping, threads
from controller.support.storage import connections

# Puts a child's question to its parent, and returns the answer. Both must be picklable.
Ask = Callable[[Any], Any]

_POLL_SECS = 0.2


@dataclasses.dataclass(frozen=True)
class ChildOutcome:
    """What a child's work returned or raised. It has neither if the process died."""

    result: Any = None
    error: Exception | None = None

    @property
    def has_died(self) -> bool:
        return self.result is None and self.error is None


class Child:
    """A forked process, which starts at once. It dies with its parent, as safely as in any crash.

    Args:
      work: What the process does. It must not return None.
      log_path: A file that takes all that the process prints.
    """

    def __init__(self, work: Callable[[Ask], object], log_path: str | None = None) -> None:
        context = _forking_context()
        self._pipe, childs_end = context.Pipe()
        self._process = context.Process(target=_run, args=(work, childs_end, log_path))
        self._process.start()
        childs_end.close()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def stop(self) -> None:
        """Sends the process SIGTERM."""
        self._process.terminate()

    def wait(self, answer: Ask = lambda _: None) -> ChildOutcome:
        """Answers the child's questions until it has ended, and returns how it did."""
        try:
            # Its own children may hold the pipe open after it has gone.
            while self._process.is_alive() or self._pipe.poll():
                if not self._pipe.poll(_POLL_SECS):
                    continue
                message = self._pipe.recv()
                if isinstance(message, ChildOutcome):
                    return message
                self._pipe.send(answer(message))
        except (EOFError, ConnectionError):
            pass  # It has died, which its exit code shows.
        except BaseException:
            self._process.kill()
            raise
        finally:
            self._process.join()
            self._pipe.close()
        return ChildOutcome()


def _forking_context() -> Any:
    """Returns what forks a child. A bucket's client does not survive a fork of this process."""
    if not connections.has_connected():
        return multiprocessing.get_context("fork")
    multiprocessing.set_forkserver_preload(["controller.sweeps.preloading"])
    return multiprocessing.get_context("forkserver")


def _run(work: Callable[[Ask], object], pipe: Connection, log_path: str | None) -> None:
    """Does the work in the child, sends the outcome to the parent, and exits."""

    def ask(question: object) -> object:
        pipe.send(question)
        return pipe.recv()

    threads.start("parent", _die_with_parent)
    if log_path:
        _redirect_output(log_path)
    try:
        with printing_messages():
            outcome = ChildOutcome(result=work(ask))
    except EpicycleError as error:
        kind = ConfigError if error.exit_code == ConfigError.exit_code else type(error)
        outcome = ChildOutcome(error=kind(error.message))
    except Exception as error:
        traceback.print_exc()
        first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
        outcome = ChildOutcome(error=Exception(first_line))
    with contextlib.suppress(ConnectionError):
        pipe.send(outcome)
    stopping.exit_now(0)  # TensorFlow takes longer to tear down than a small trial to train.


def _redirect_output(path: str) -> None:
    """Appends to a file all that the process prints, from Python or from C."""
    log = open(path, "a", buffering=1, errors="backslashreplace")  # noqa: SIM115
    sys.stdout = sys.stderr = log
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
