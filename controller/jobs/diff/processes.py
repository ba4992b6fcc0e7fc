"""Replays a run in a process of its own, if this one cannot give it what it had.

TensorFlow fixes its threads and its use of oneDNN when it starts, and Python holds one module of
each name. So two runs that differ in those cannot both be replayed in one process.
"""

import contextlib
import importlib.machinery
import os
import pickle
import subprocess
import sys
from pathlib import Path

import tensorflow as tf

from controller.compat import functions_private, tf_private
from controller.config import relocation
from controller.engine.training import op_threads
from controller.errors import Terminated
from controller.jobs.diff import passes
from controller.jobs.diff.passes import Failure, Request, Result
from controller.jobs.diff.run_records import RunRecords
from controller.records.config import Config
from controller.support.stopping import StopToken
from controller.types import Json

_OUR_ROOT = Path(__file__).resolve().parents[3]
_STDERR = 2
# TensorFlow is imported as the command line imports it, so that it is quiet.
_PROGRAM = f"""
from controller.config import imports
from controller.support import stopping
with stopping.quitting_on_signals():
    imports.import_tensorflow(show_logs=False)
    from {__name__} import serve
    serve()
"""


def needs_own_process(records: RunRecords, step: int, *, beside: RunRecords | None) -> bool:
    """Returns whether a run must be replayed elsewhere from `step` on, and can be.

    Args:
      beside: A run that this process replays.
    """
    if not records.run.is_portable:
        return False
    conditions = _conditions(records, step)
    if conditions.get("threads", op_threads.count()) != op_threads.count():
        return True
    is_onednn_on = functions_private.is_onednn_on()
    if conditions.get("TF_ENABLE_ONEDNN_OPTS", is_onednn_on) != is_onednn_on:
        return True
    modules = _module_files(records, step)
    taken = {name: getattr(sys.modules.get(name), "__file__", None) for name in modules}
    if beside:
        taken |= _module_files(beside, step)
    if any(
        taken[name] and not os.path.samefile(taken[name] or "", modules[name]) for name in modules
    ):
        return True
    return _lacks_devices(conditions, _conditions(beside, step) if beside else None)


def run_elsewhere(request: Request, records: RunRecords) -> Result | Failure:
    """Runs a pass in a new process. The result comes through a pipe, since it holds examples."""
    conditions = _conditions(records, request.first)
    environment = dict(os.environ)
    search_path = [str(_OUR_ROOT), *filter(None, [environment.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    if threads := conditions.get("threads"):
        environment["TF_NUM_INTRAOP_THREADS"] = str(threads)
    is_onednn_on = conditions.get("TF_ENABLE_ONEDNN_OPTS")
    if is_onednn_on not in (None, functions_private.is_onednn_on()):
        environment["TF_ENABLE_ONEDNN_OPTS"] = str(is_onednn_on)

    exit_code, answer = _ask_new_process(pickle.dumps(request), environment)
    if exit_code > 128:
        raise Terminated(exit_code)
    if exit_code:
        return Failure(records.directory, f"Its process ended with the code {exit_code}.")
    outcome: Result | Failure = pickle.loads(answer)
    return outcome


def _ask_new_process(question: bytes, environment: dict[str, str]) -> tuple[int, bytes]:
    """Has a new process `serve` a question, and returns its exit code and its answer.

    A signal may reach this process alone, so it is passed on, and that process ends first.
    """
    stop = StopToken()
    reading_end, writing_end = os.pipe()
    with stop.watching(), open(reading_end, "rb") as answers, open(writing_end, "wb") as for_child:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(writing_end)],
            stdin=subprocess.PIPE,
            stdout=_STDERR,  # Its progress must not get into a report in JSON.
            env=environment,
            pass_fds=[writing_end],
        )
        for_child.close()
        stop.on_request(child.terminate)
        with child:
            try:
                assert child.stdin
                # If it has ended already, its exit code says why.
                with contextlib.suppress(BrokenPipeError), child.stdin:
                    child.stdin.write(question)
                answer = b"" if stop.is_requested() else answers.read()
                if not stop.is_requested():
                    child.wait()
            finally:
                child.terminate()
    if stop.is_requested():
        raise Terminated(stop.exit_code)
    return child.returncode, answer


def serve() -> None:
    """Answers the one request of `run_elsewhere`, in the process that it started."""
    outcome = passes.run(pickle.load(sys.stdin.buffer))
    with open(int(sys.argv[1]), "wb") as answers:
        pickle.dump(outcome, answers)


def _conditions(records: RunRecords, step: int) -> dict[str, Json]:
    return dict(records.timeline.launch_going_on_from(step).conditions)


def _lacks_devices(conditions: dict[str, Json], beside: dict[str, Json] | None) -> bool:
    """Returns whether the run needs more virtual CPUs than this process has or will have."""
    replicas = conditions.get("replicas", 1)
    if conditions.get("device") != "CPU" or replicas == 1:
        return False
    if tf_private.has_started():
        return bool(replicas > len(tf.config.list_logical_devices("CPU")))
    return beside is not None and replicas > beside.get("replicas", 1)


def _module_files(records: RunRecords, step: int) -> dict[str, str]:
    """Returns the file of each of the user's modules that the run imports, by its name."""
    config = Config.parse(records.timeline.launch_going_on_from(step).config or "")
    folders = relocation.import_folders(records.directory, config.imports)
    names = {module.partition(".")[0] for module in config.imports}
    specs = {name: importlib.machinery.PathFinder.find_spec(name, folders) for name in names}
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
