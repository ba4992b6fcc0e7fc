"""Starts launch.py as a real process, forked from one that has done the slow imports."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

LAUNCH_PY = str(Path(__file__).resolve().parent.parent / "launch.py")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["orbit", "pandas", "sklearn.datasets"])


def _run(script, arguments, environment, log, before):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if before:
        before()
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


class Launch:
    """Like a `Popen` whose two streams are one. `before` is called first, in the new process."""

    def __init__(self, arguments, env=None, before=None, script=LAUNCH_PY):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = os.environ | (env or {})
        self._process = FORKS.Process(
            target=_run, args=(script, arguments, environment, self._log.name, before)
        )
        self._process.start()
        self.pid = self._process.pid

    def output(self):
        return Path(self._log.name).read_text()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, self.output()
        return self.poll()

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.output(), None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
