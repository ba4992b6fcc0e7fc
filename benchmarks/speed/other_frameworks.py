"""JAX and Lightning as contenders, if `make other-frameworks` has made their environment."""

import contextlib
import functools
import subprocess

from benchmarks.common import ROOT

TITLES = {"JAX": "jax_loop", "Lightning": "lightning_loop"}
_PYTHON = ROOT / ".venv-others" / "bin" / "python"
_WORKLOADS = ("mlp", "transformer")


@contextlib.contextmanager
def running(workload, batch_size):
    """Yields their turns. Each is a process that reads a count of steps, and writes the seconds."""
    turns = {}
    with contextlib.ExitStack() as cleanup:
        for title, module in TITLES.items() if _PYTHON.exists() and workload in _WORKLOADS else ():
            command = [_PYTHON, "-m", f"benchmarks.speed.{module}", workload, str(batch_size)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = cleanup.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
            turns[title] = functools.partial(_turn, process)
        yield turns


def _turn(process, steps):
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())
