"""Runs each trial in a process of its own, whatever this process has done before."""

import contextlib
import dataclasses
import enum
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from controller.errors import ConfigError, RunError
from controller.jobs.tune import pickling
from controller.jobs.tune.recipe import Recipe, Settings

_LINES_OF_A_LOG = 20
# With -P, no module in the working directory can stand in for one that the server imports.
_SERVER = (sys.executable, "-P", "-m", "controller.jobs.tune.server")


class Ending(enum.StrEnum):
    """How a trial's process ended."""

    FINISHED = "finished"
    OUT_OF_MEMORY = "out of memory"
    TOO_SLOW = "too slow"
    REFUSED = "refused"  # Epicycle does not take these settings.
    FAILED = "failed"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A trial, as the server is asked for it.

    Attributes:
      trial: The name of a function in `trials`.
      recipe: The pickled Recipe. Only the trial's process unpickles it, since that runs user code.
      settings: What to change in the Experiment.
      arguments: The function's further arguments.
    """

    trial: str
    recipe: bytes
    settings: Settings
    arguments: dict[str, Any]
    max_bytes: int
    max_secs: float
    log_path: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """What came of a trial.

    Attributes:
      result: What the trial's function returned, if it finished.
      problem: Why it was refused or failed.
      peak_bytes: The most memory that its process was seen to hold.
    """

    ending: Ending
    result: Any = None
    problem: str = ""
    peak_bytes: int = 0
    secs: float = 0.0

    def require_result(self) -> Any:
        """Returns the result, or raises an error that says why there is none."""
        if self.ending is Ending.FINISHED:
            return self.result
        if self.ending is Ending.REFUSED:
            raise ConfigError(self.problem)
        raise RunError(self.problem or f"A trial was {self.ending}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialRunner:
    """Has the server run trials of one Experiment, one at a time.

    Attributes:
      max_bytes: A trial is ended as soon as it holds more memory than this.
    """

    connection: Connection
    recipe: bytes
    max_bytes: int
    scratch: Path

    def run(
        self, trial: str, settings: Settings, *, max_secs: float = float("inf"), **arguments: Any
    ) -> Outcome:
        """Calls the function of `trials` with that name, and returns what came of it."""
        log = self.scratch / "trial.log"
        log.write_text("")
        request = Request(
            trial=trial,
            recipe=self.recipe,
            settings=settings,
            arguments=arguments,
            max_bytes=self.max_bytes,
            max_secs=max_secs,
            log_path=str(log),
        )
        try:
            self.connection.send(request)
            outcome: Outcome = self.connection.recv()
        except (EOFError, ConnectionError) as error:
            printed = _end_of(self.scratch / "server.log")
            raise RunError(f"The process that starts the trials has ended.\n{printed}") from error
        if outcome.ending is Ending.FAILED:
            return dataclasses.replace(outcome, problem=f"{outcome.problem}\n{_end_of(log)}")
        return outcome


@contextlib.contextmanager
def running_trials(recipe: Recipe, max_bytes: int) -> Iterator[TrialRunner]:
    """Starts the server, and yields a runner. No process or file outlasts the block."""
    pickled = pickling.dumps(recipe)
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(prefix="epicycle-tune-") as scratch, ours:
        with theirs, Path(scratch, "server.log").open("w") as log:
            server = subprocess.Popen(
                [*_SERVER, str(theirs.fileno()), scratch],
                env=_environment(scratch),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the caller, which then ends the server.
            )
        try:
            yield TrialRunner(
                connection=ours, recipe=pickled, max_bytes=max_bytes, scratch=Path(scratch)
            )
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # Its group holds any trial that is under way.
            server.wait()


def _environment(scratch: str) -> dict[str, str]:
    """Returns the server's environment, in which it finds this very package, and no cluster."""
    environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    package_root = str(Path(__file__).resolve().parents[3])
    folders = [*filter(None, [environment.get("PYTHONPATH")])]
    if not package_root.endswith("site-packages"):
        folders.insert(0, package_root)
    # A trial that is killed cannot remove its own temporary files.
    return environment | {"PYTHONPATH": os.pathsep.join(folders), "TMPDIR": scratch}


def _end_of(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_OF_A_LOG:])
