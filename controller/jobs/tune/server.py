"""The program that forks a process for each trial, and ends one that outgrows its limits.

It imports TensorFlow once and never runs it, so that it can be forked and each trial starts at
once. Its arguments are the file descriptor on which `processes` sends it requests, and a folder
for temporary files.
"""

import functools
import importlib
import os
import shutil
import signal
import sys
import time
from multiprocessing.connection import Connection

from controller.config import imports
from controller.errors import ConfigError
from controller.jobs.children import Ask, Child, ChildOutcome
from controller.jobs.tune import memory, pickling
from controller.jobs.tune.processes import Ending, Outcome, Request

_WATCH_SECS = 0.005


def serve(connection: Connection) -> None:
    """Answers requests until the caller has gone."""
    imports.import_tensorflow(show_logs=False)
    imports.import_shared()
    importlib.import_module("controller.jobs.tune.trials")
    while True:
        try:
            connection.send(_run_watched(connection.recv(), connection))
        except (EOFError, ConnectionError):
            return


def _run_watched(request: Request, connection: Connection) -> Outcome:
    """Runs a trial, and kills it if it takes too much memory or time."""
    began = time.monotonic()
    child = Child(functools.partial(_run_trial, request), request.log_path)
    peak_bytes = 0
    exceeded = None
    while not (exceeded or child.has_ended_or_spoken(_WATCH_SECS)):
        peak_bytes = max(peak_bytes, memory.bytes_held_by(child.pid))
        if peak_bytes > request.max_bytes:
            exceeded = Ending.OUT_OF_MEMORY
        elif time.monotonic() - began > request.max_secs:
            exceeded = Ending.TOO_SLOW
        if connection.poll():  # The caller sends nothing during a trial, so it has gone.
            child.kill()
            child.wait()
            raise EOFError
    if exceeded:
        child.kill()
    answer = child.wait()
    ending, problem = (exceeded, "") if exceeded else _ending_of(answer, child.exit_code)
    return Outcome(
        ending=ending,
        result=answer.result,
        problem=problem,
        peak_bytes=peak_bytes,
        secs=time.monotonic() - began,
    )


def _ending_of(answer: ChildOutcome, exit_code: int | None) -> tuple[Ending, str]:
    """Returns how a trial ended by itself, and any problem."""
    was_killed = answer.has_died and exit_code == -signal.SIGKILL  # The kernel was quicker.
    if was_killed or answer.result is Ending.OUT_OF_MEMORY:
        return Ending.OUT_OF_MEMORY, ""
    if answer.has_died:
        return Ending.FAILED, f"A trial's process died with exit code {exit_code}."
    if isinstance(answer.error, ConfigError):
        return Ending.REFUSED, answer.error.message
    if answer.error:
        return Ending.FAILED, f"A trial failed: {answer.error}"
    return Ending.FINISHED, ""


def _run_trial(request: Request, _: Ask) -> object:
    """Makes the Experiment and runs the trial, in the trial's own process."""
    import tensorflow as tf

    from controller.config import origins
    from controller.jobs.tune import trials

    memory.volunteer_to_be_killed()
    try:
        experiment = pickling.loads(request.recipe).make(request.settings)
        with origins.of(experiment).applied():
            return getattr(trials, request.trial)(experiment, **request.arguments)
    except (MemoryError, tf.errors.ResourceExhaustedError):  # A GPU's memory runs out in this way.
        return Ending.OUT_OF_MEMORY


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    shutil.rmtree(sys.argv[2])  # The caller was killed, or it would have ended this process.
    os.killpg(os.getpid(), signal.SIGKILL)  # Its group holds any workers that a trial has left.
