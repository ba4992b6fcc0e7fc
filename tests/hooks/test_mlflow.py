"""Against a real MLflow server on loopback."""

import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
import requests
import werkzeug.serving

from controller.hooks import mlflow as mlflow_hook
from controller.hooks import mlflow_batches, mlflow_mirror
from tests.helpers import contents, free_ports, rows, saved, steps, wait_until

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


class Unlogged(werkzeug.serving.WSGIRequestHandler):
    def log_request(self, *_):
        pass


class Server:
    """Serves MLflow's own web application on a thread, since a process takes long to start."""

    def __init__(self, folder):
        import mlflow.server

        database = f"sqlite:///{folder}/mlflow.db"
        mlflow.server.handlers.initialize_backend_stores(database, database, str(folder))
        self._app = mlflow.server.app
        (self.port,) = free_ports(1)
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        self._server = werkzeug.serving.make_server(
            "127.0.0.1", self.port, self._app, request_handler=Unlogged
        )
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
        self._thread.start()

    def stop(self):
        self._server.shutdown()
        self._thread.join()  # It closes the port as it ends.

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
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        running = Server(tmp_path_factory.mktemp("mlflow"))
        running.start()
        yield running
        running.stop()


def retry_soon():
    mlflow_hook._PERIOD_SECS = mlflow_hook._RETRY_SECS = 0.2


def tracked(uri, experiment):
    return (
        "Experiment.hooks = [@MLflowHook(), @Sleep()]",
        f"MLflowHook.tracking_uri = {uri!r}",
        f"MLflowHook.experiment = {experiment!r}",
        "Toy.stochastic = False",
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


def test_one_run_has_each_step_once_through_an_outage_and_a_kill(server, spawn, launch):
    name, uri = "it's [ours]", server.uri.replace("//", "//me:hunter2@")
    same = (*tracked(uri, name), "CheckpointHook.every_steps = 100")
    trainer = spawn(*same, "Experiment.train_steps = 1e9", before=retry_soon)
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

    last = launch(*same, f"Experiment.train_steps = {steps()[-1] + 40}")
    assert_mirrored(server, name)
    (run,) = server.runs(name)
    assert (
        run["info"]["status"] == "FINISHED" and pairs(run, "tags")["epicycle.status"] == "complete"
    )
    assert pairs(run, "params")["Solver.base_learning_rate"] == "0.01"
    assert pairs(run, "tags")["changed.Experiment.train_steps"] == str(saved()[-1])
    everything = [trainer.output(), last.out, last.err, str(run), *map(str, contents().values())]
    assert not any("hunter2" in each for each in everything)


def test_a_silent_tracker_holds_nothing_up_and_a_later_launch_catches_up(server, launch):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlflow_hook, "_LAST_WAIT_SECS", 0.1)
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "catches up at the next launch" in launch(*tracked(uri, "late")).err
    wait_until(lambda: not any("mlflow" in thread.name for thread in threading.enumerate()))
    launch(*tracked(server.uri, "late"))
    assert_mirrored(server, "late")
    shutil.copytree("run", "copy")
    launch(*tracked(server.uri, "late"), model_dir="copy")
    assert len(server.runs("late")) == 2


def test_a_failure_is_the_outcome_and_a_fresh_start_is_another_run(server, launch):
    wild = "Solver.optimizer = 'sgd'", "Solver.base_learning_rate = 1e38", "Toy.stochastic = True"
    launch(*tracked(server.uri, "wild"), *wild, expect=1)
    (run,) = server.runs("wild")
    assert run["info"]["status"] == "FAILED" and "diverged" in pairs(run, "tags")["epicycle.reason"]
    launch(*tracked(server.uri, "wild"))
    assert len(server.runs("wild")) == 2


def test_what_is_refused_is_reported_once_and_holds_up_nothing(server, launch, monkeypatch):
    refused = {"train/accuracy": "../accuracy", "Solver.base_learning_rate": "rate?"}
    escape = mlflow_mirror._valid_name
    monkeypatch.setattr(mlflow_mirror, "_valid_name", lambda name: refused.get(name, escape(name)))
    monkeypatch.setattr(mlflow_mirror, "_MAX_METRICS", 10)
    err = launch(*tracked(server.uri, "picky")).err
    assert err.count("MLflow") == 2
    assert "refuses the metric '../accuracy'" in err and "refuses the parameter 'rate?'" in err
    assert_mirrored(server, "picky")
    (run,) = server.runs("picky")
    assert run["info"]["status"] == "FINISHED" and "Experiment.batch_size" in pairs(run, "params")


def test_no_entry_is_blamed_for_a_run_that_was_deleted(server, caplog):
    import mlflow

    client = mlflow.MlflowClient(server.uri)
    run_id = client.create_run("0").info.run_id
    client.delete_run(run_id)
    with pytest.raises(mlflow.MlflowException, match="active"):
        mlflow_batches.BatchSender().send(client, run_id, [mlflow.entities.RunTag("a", "b")])
    assert "refuses" not in caplog.text


def test_a_passing_fault_of_the_database_loses_nothing(server, monkeypatch):
    import mlflow

    client = mlflow.MlflowClient(server.uri)
    run_id = client.create_run("0").info.run_id
    log_batch = client.log_batch

    def fail_once(*_, **__):
        monkeypatch.setattr(client, "log_batch", log_batch)
        code = mlflow.protos.databricks_pb2.BAD_REQUEST
        raise mlflow.MlflowException("QueuePool limit reached", error_code=code)

    monkeypatch.setattr(client, "log_batch", fail_once)
    mlflow_batches.BatchSender().send(client, run_id, [mlflow.entities.Metric("a", 1.0, 0, 0)])
    assert client.get_run(run_id).data.metrics == {"a": 1.0}


def test_a_password_is_in_no_plan_or_error(launch):
    hidden = "URI = 'https://me:hun/ter@2@host'", "Experiment.hooks = [@MLflowHook()]"
    assert "'https://host'" in launch(*hidden, "MLflowHook.tracking_uri = %URI", mode="plan").out
    for slip in ("MLflowHook.tracking_url = 'http://me:hunter2@x'", "A.b = http://me:hunter2@x"):
        assert "hunter2" not in launch(slip, expect=2).err


def test_a_missing_extra_is_named_before_anything_is_written(launch, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install '.[mlflow]'" in launch("Experiment.hooks = [@MLflowHook()]", expect=2).err
    assert not Path("run").exists()
