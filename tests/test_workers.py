"""Two real worker processes on loopback."""

import json
import signal
import socket
import time
from pathlib import Path

import pytest

from tests import test_weights, toy
from tests.helpers import (
    assert_close,
    assert_identical,
    history,
    rows,
    saved,
    steps,
    tensors,
    wait_until,
)

ENDLESS = "Experiment.train_steps = 1e9"


@pytest.fixture
def cluster(spawn):
    def start(*bindings, **flags):
        with socket.socket() as first, socket.socket() as second:
            for each in (first, second):
                each.bind(("127.0.0.1", 0))
            hosts = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
        configs = [
            {"cluster": {"worker": hosts}, "task": {"type": "worker", "index": n}} for n in (0, 1)
        ]
        return [spawn(*bindings, env={"TF_CONFIG": json.dumps(each)}, **flags) for each in configs]

    return start


def finish(workers, code=0):
    outputs = [worker.communicate()[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [code, code], outputs
    return outputs


def test_two_workers_match_two_devices_and_one_and_resume_on_one(launch, cluster):
    digits = {"gin_file": "digits.gin"}
    same = (
        "mlp.dropout = 0",
        "Solver.learning_policy = 'constant'",
        "Solver.optimizer = 'sgd'",
        "Experiment.train_steps = 100",
    )
    workers = cluster(*same, **digits)
    launch(
        *same,
        "Experiment.train_steps = 130",
        "CheckpointHook.every_steps = 100",
        model_dir="one",
        **digits,
    )
    launch(*same, "Experiment.num_virtual_cpus = 2", model_dir="two", **digits)
    finish(workers)
    assert_close(tensors(), tensors("two"))
    assert_close(tensors(), tensors("one", step=100))
    assert history()[0][1] == pytest.approx(history(run="one")[0][1], abs=1e-5)
    launch(*same, "Experiment.train_steps = 130", **digits)
    assert_close(tensors(), tensors("one"))


def test_stops_and_deaths_of_either_worker_lose_nothing(cluster):
    same = (
        "Toy.feed = 'dataset'",
        "SummaryHook.every_steps = 5",
        "CheckpointHook.max_to_keep = None",
    )
    workers = cluster(*same, ENDLESS, "CheckpointHook.at_steps = []")
    wait_until(steps, *workers)
    workers[1].terminate()
    finish(workers, 128 + signal.SIGTERM)
    assert saved() == [json.loads(Path("run/run.json").read_text())["launches"][0]["last_step"]]

    for victim in (0, 1):
        before, workers = saved(), cluster(*same, ENDLESS, "CheckpointHook.every_steps = 20")
        wait_until(lambda before=before: saved() != before, *workers)
        workers[victim].kill()
        survivor = workers[1 - victim]
        output = survivor.communicate(timeout=60)[0]
        assert survivor.returncode == 1 and "Lost touch" in output, output

    length = f"Experiment.train_steps = {saved()[-1] + 20}"
    finish(cluster(*same, length))
    finish(cluster(*same, length, model_dir="straight"))
    assert_identical(tensors(), tensors("straight"))
    assert steps() == steps(run="straight")
    assert rows()[-1]["metrics"]["loss"] == pytest.approx(
        rows(run="straight")[-1]["metrics"]["loss"]
    )


def test_clock_cadences_hold_when_one_worker_lags(cluster):
    clocks = (
        "SummaryHook.every_secs = 0.1",
        "CheckpointHook.every_secs = 0.3",
        "EvalHook.every_secs = 0.2",
    )
    workers = cluster(ENDLESS, *clocks)
    wait_until(steps, *workers)
    while len(steps("validation")) < 4 and workers[0].poll() is None:
        for number in (signal.SIGSTOP, signal.SIGCONT):
            workers[1].send_signal(number)
            time.sleep(0.15)
    workers[0].send_signal(signal.SIGUSR1)
    finish(workers, 128 + signal.SIGUSR1)
    assert len(steps()) >= 4 and tensors()["optimizer/iterations"] == saved()[-1]


@pytest.mark.parametrize(
    ("predict", "code", "words"),
    [(True, 2, "Call the model instead"), (False, 1, "different values")],
)
def test_a_hook_that_would_part_the_workers_ends_them_all(cluster, predict, code, words):
    hook = (
        "Experiment.hooks = [@Meddle()]",
        f"Meddle.predict = {predict}",
        "Meddle.at_steps = [5]",
    )
    assert words in finish(cluster(*hook), code)[0] and not saved()


def test_a_weighted_loss_is_the_same_on_two_workers(launch, cluster):
    same = (
        "import tests.test_weights",
        *test_weights.tagger("keras"),
        "Tagger.weights = 'rows'",
        "Solver.accumulation_steps = 2",
    )
    workers = cluster(*same)
    launch(*same, model_dir="one")
    finish(workers)
    assert_close(tensors(), tensors("one"))
    assert history()[0][1] == pytest.approx(history(run="one")[0][1], abs=1e-5)


def test_everyday_training_is_the_same_on_two_workers(launch, cluster):
    same = (
        *toy.scripted([9, *[5] * 7, 6]),
        "import tests.test_fine_tuning",
        "Experiment.task = @WithATest()",
        "Experiment.train_steps = '4 epochs'",
        "EvalHook.every_steps = '1 epoch'",
        "Solver.ema_decay = 0.9",
        "Solver.freeze = ['blocks']",
        "Solver.unfreeze_at = '40%'",
        "Solver.log_gradient_norm = True",
        "PlateauHook.patience = 1",
    )
    workers = cluster(*same)
    launch(*same, model_dir="one")
    finish(workers)
    assert_close(tensors(under=("model/", "ema/")), tensors("one", under=("model/", "ema/")))
    for split in ("train", "test"):
        assert history(split)[0][1] == pytest.approx(history(split, "one")[0][1], abs=1e-5)
    assert rows()[0]["metrics"]["learning_rate"] == pytest.approx(0.0025)
