"""Against a real MLflow server on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests import toy
from tests.helpers import contents, free_ports, rows, saved, steps, wait_until

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


class Server:
    def __init__(self, folder):
        self._folder, (self.port,) = folder, free_ports(1)
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={self.port}"]
        command += ["--host=127.0.0.1", "--backend-store-uri=sqlite:///mlflow.db"]
        options = {"cwd": self._folder, "env": os.environ | QUIET, "start_new_session": True}
        self._process = subprocess.Popen(command, **options)
        wait_until(self._answers, self._process)

    def _answers(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.uri}/health").ok

    def stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def ask(self, path, **fields):
        method = {"params": fields} if "get" in path else {"json": fields}
        url = f"{self.uri}/api/2.0/mlflow/{path}"
        return requests.request("GET" if "get" in path else "POST", url, **method).json()

    def runs(self, experiment):
        found = self.ask("experiments/get-by-name", experiment_name=experiment).get("experiment")
        ids = found and [found["experiment_id"]]
        return self.ask("runs/search", experiment_ids=ids).get("runs", []) if ids else []

    def curve(self, experiment, key):
        found = [
            self.ask("metrics/get-history", run_id=run["info"]["run_id"], metric_key=key)
            for run in self.runs(experiment)
        ]
        return sorted((p["step"], p["value"]) for each in found for p in each.get("metrics", []))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (running := Server(tmp_path_factory.mktemp("mlflow"))).start()
    yield running
    running.stop()


def tracked(uri, experiment):
    return (
        "Experiment.hooks = [@MLflowHook(), @Sleep()]",
        f"MLflowHook.tracking_uri = {uri!r}",
        f"MLflowHook.experiment = {experiment!r}",
        "Sleep.secs = 0.05",
        "Sleep.every_steps = 5",
        "SummaryHook.every_steps = 5",
        "EvalHook.every_steps = 20",
    )


def assert_mirrored(server, experiment):
    for split in ("train", "validation"):
        recorded = [(row["step"], row["metrics"]["loss"]) for row in rows(split)]
        assert server.curve(experiment, f"{split}/loss") == recorded


def pairs(run, kind):
    return {each["key"]: each.get("value") for each in run["data"][kind]}


def test_one_run_has_each_step_once_through_an_outage_and_a_kill(server, spawn):
    name, uri = "it's [ours]", server.uri.replace("//", "//me:hunter2@")
    same = (*tracked(uri, name), "CheckpointHook.every_steps = 100")
    trainer = spawn(*same, "Experiment.train_steps = 1e9")
    wait_until(lambda: server.curve(name, "validation/loss"), trainer)
    server.stop()
    wait_until(lambda: "Cannot log to MLflow" in trainer.output(), trainer)
    during = steps()[-1] + 50
    wait_until(lambda: steps()[-1] > during, trainer)
    server.start()

    def is_ahead_of_the_checkpoint():
        return server.curve(name, "train/loss")[-1][0] > max(during, *saved())

    wait_until(lambda: "caught up" in trainer.output() and is_ahead_of_the_checkpoint(), trainer)
    trainer.kill()
    trainer.wait()

    last = spawn(*same, f"Experiment.train_steps = {steps()[-1] + 40}")
    assert last.wait() == 0, last.output()
    assert_mirrored(server, name)
    (run,) = server.runs(name)
    assert (
        run["info"]["status"] == "FINISHED" and pairs(run, "tags")["epicycle.status"] == "complete"
    )
    assert pairs(run, "params")["Solver.base_learning_rate"] == "0.01"
    assert pairs(run, "tags")["changed.Experiment.train_steps"] == str(saved()[-1])
    everything = [trainer.output(), last.output(), str(run), *map(str, contents().values())]
    assert not any("hunter2" in each for each in everything)


def test_a_silent_tracker_holds_nothing_up_and_a_later_launch_catches_up(server, spawn):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        trainer = spawn(*tracked(f"http://127.0.0.1:{silent.getsockname()[1]}", "late"))
        assert trainer.wait() == 0 and "catches up at the next launch" in trainer.output()
    assert spawn(*tracked(server.uri, "late")).wait() == 0
    assert_mirrored(server, "late")
    shutil.copytree("run", "copy")
    assert spawn(*tracked(server.uri, "late"), model_dir="copy").wait() == 0
    assert len(server.runs("late")) == 2


def test_a_failure_is_the_outcome_and_a_fresh_start_is_another_run(server, spawn):
    wild = "Solver.optimizer = 'sgd'", "Solver.base_learning_rate = 1e38"
    assert spawn(*tracked(server.uri, "wild"), *wild).wait() == 1
    (run,) = server.runs("wild")
    assert run["info"]["status"] == "FAILED" and "diverged" in pairs(run, "tags")["epicycle.reason"]
    assert spawn(*tracked(server.uri, "wild"), *toy.scripted([1])).wait() == 0
    assert len(server.runs("wild")) == 2


def test_a_password_is_in_no_plan_or_error(launch):
    hidden = "URI = 'https://me:hun/ter@2@host'", "Experiment.hooks = [@MLflowHook()]"
    assert "'https://host'" in launch(*hidden, "MLflowHook.tracking_uri = %URI", mode="plan").out
    for slip in ("MLflowHook.tracking_url = 'http://me:hunter2@x'", "A.b = http://me:hunter2@x"):
        assert "hunter2" not in launch(slip, expect=2).err


def test_a_missing_extra_is_named_before_anything_is_written(launch, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install '.[mlflow]'" in launch("Experiment.hooks = [@MLflowHook()]", expect=2).err
    assert not Path("run").exists()
