"""Work in processes that are forked from this one, which has imported TensorFlow but not run it."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from controller.errors import ConfigError, EpicycleError
from controller.support import stopping, threads

Ask = Callable[[Any], Any]  # A child puts a question to its parent.


@dataclasses.dataclass(frozen=True)
class Ending:
    result: Any = None
    error: Exception | None = None

    @property
    def has_died(self) -> bool:
        return self.result is None and self.error is None


class Child:
    """It dies with its parent, which is as safe as any crash. `log` takes all that it prints."""

    def __init__(self, work: Callable[[Ask], Any], log: str | None = None) -> None:
        forks = multiprocessing.get_context("fork")
        self._line, theirs = forks.Pipe()
        self._process = forks.Process(target=_run, args=(work, theirs, log))
        self._process.start()
        theirs.close()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def stop(self) -> None:
        self._process.terminate()

    def wait(self, answer: Ask = lambda _: None) -> Ending:
        ending = Ending()
        try:
            # Its own children may hold the line open after it has gone.
            while self._process.is_alive() or self._line.poll():
                if not self._line.poll(0.2):
                    continue
                if isinstance(message := self._line.recv(), Ending):
                    ending = message
                    break
                self._line.send(answer(message))
        except (EOFError, ConnectionError):
            pass  # It has died, which its exit code shows.
        except BaseException:
            self._process.kill()
            raise
        finally:
            self._process.join()
            self._line.close()
        return ending


def _run(work: Callable[[Ask], Any], line: Any, log: str | None) -> None:
    def ask(question: Any) -> Any:
        line.send(question)
        return line.recv()

    threads.start("parent", _die_with_parent)
    if log:
        sys.stdout = sys.stderr = open(log, "a", buffering=1, errors="backslashreplace")  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
    try:
        ending = Ending(work(ask))
    except EpicycleError as error:
        kind = ConfigError if error.exit_code == ConfigError.exit_code else type(error)
        ending = Ending(error=kind(error.message))
    except Exception as error:
        traceback.print_exc()
        ending = Ending(error=Exception(f"{type(error).__name__}: {error}".partition("\n")[0]))
    with contextlib.suppress(ConnectionError):
        line.send(ending)
    stopping.exit_now(0)  # TensorFlow takes longer to tear down than a small trial to train.


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
