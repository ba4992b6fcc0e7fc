"""Signals, failures and second trainers."""

import importlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import gin
import pytest
import tensorflow as tf

import controller
from controller.checkpoints.store import CheckpointStore
from controller.records.journal import Journal
from tests import forked, toy
from tests.helpers import (
    AS_BY_DEFAULT,
    ROOT,
    assert_identical,
    rows,
    saved,
    steps,
    tensors,
    wait_until,
)

ONE_ENDLESS_LOOP = (
    *toy.BARE,
    "Experiment.train_steps = 1e9",
    "Controller.steps_per_loop = 1e9",
    *(f"{hook}Hook.at_steps = []" for hook in ("Checkpoint", "Summary", "Eval")),
)


def journal():
    path = Path("run/run.json")
    return json.loads(path.read_text()) if path.exists() else {"launches": [{"last_step": 0}]}


def has_trained():
    return journal()["launches"][-1]["last_step"] > 0


@pytest.mark.parametrize(  # test_controller.py sends each of the signals.
    ("number", "xla"), [(signal.SIGTERM, AS_BY_DEFAULT), (signal.SIGINT, "")]
)
def test_a_signal_ends_an_endless_inner_loop_and_loses_no_step(launch, number, xla):
    sender = threading.Thread(
        target=lambda: (wait_until(has_trained), os.kill(os.getpid(), number))
    )
    sender.start()
    result = launch(*ONE_ENDLESS_LOOP, xla, expect=128 + number)
    sender.join()
    (step,) = saved()
    assert f"Interrupted at step {step:,}" in result.out
    assert tensors()["optimizer/iterations"] == step == journal()["launches"][0]["last_step"]
    assert steps() == steps("validation") == []
    launch(*toy.BARE, xla, f"Experiment.train_steps = {step}", mode="train", model_dir="straight")
    assert_identical(tensors(), tensors("straight"))


def test_max_run_secs_exits_75_having_made_progress(launch):
    launch(*ONE_ENDLESS_LOOP, "Experiment.max_run_secs = 1e-3", expect=75)
    launch(*ONE_ENDLESS_LOOP, "Experiment.max_run_secs = 1e-3", expect=75)
    assert saved() == [1, 2]


@gin.configurable
class SignalsInEvaluation(toy.Toy):
    batches = 0

    def aggregate_logs(self, state, step_logs):
        self.batches += 1
        if self.batches == 2:  # The first is the trial before training.
            os.kill(os.getpid(), signal.SIGTERM)


def test_an_interrupted_evaluation_is_done_at_the_restart(launch):
    launch(
        *toy.BARE,
        "Experiment.task = @SignalsInEvaluation()",
        "EvalHook.every_steps = 12",
        expect=143,
    )
    assert (saved(), steps("validation")) == ([12], [])
    launch(*toy.BARE, "EvalHook.every_steps = 12")
    assert steps("validation") == [12, 24, 30]


@gin.configurable
class SlowInEvaluation(toy.Toy):
    batches = 0

    def validation_step(self, inputs, model):
        tf.numpy_function(self._dawdle, [], [])
        return super().validation_step(inputs, model)

    def _dawdle(self):
        SlowInEvaluation.batches += 1
        if self.batches == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)


def test_a_signal_ends_an_evaluation_from_memory_part_way(launch):
    launch(
        *toy.BARE,
        "Experiment.task = @SlowInEvaluation()",
        "Toy.eval_size = 8000",
        "EvalHook.every_steps = 12",
        expect=143,
    )
    assert (saved(), steps("validation")) == ([12], [])
    assert SlowInEvaluation.batches < 100


def test_a_signal_during_a_save_lets_it_finish(launch, monkeypatch):
    save = CheckpointStore.save

    def signalled(*arguments, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return save(*arguments, **options)

    monkeypatch.setattr(CheckpointStore, "save", signalled)
    launch(
        *toy.BARE,
        "CheckpointHook.every_steps = 10",
        "CheckpointHook.background = False",
        expect=143,
    )
    assert saved()[0] == 10 and saved()[-1] == journal()["launches"][0]["last_step"] < 30


def test_training_goes_on_during_a_save_which_holds_its_own_step(launch, monkeypatch):
    launch(*toy.BARE, "Experiment.train_steps = 10", model_dir="ten")
    save = CheckpointStore.save

    def slow(*arguments, **options):
        wait_until(lambda: 30 in steps())
        return save(*arguments, **options)

    monkeypatch.setattr(CheckpointStore, "save", slow)
    launch(*toy.BARE, "CheckpointHook.at_steps = [10]")
    assert_identical(tensors(step=10), tensors("ten"))


@gin.configurable
class Diverging(toy.Toy):
    def __init__(self, what):
        super().__init__()
        self._what = what

    def build_model(self):
        model = super().build_model()
        size = 2**24 if self._what == "large weight" else 1
        model.spare = model.add_weight(shape=[size], initializer="zeros", trainable=False)
        model.mask = model.add_weight(shape=[1], initializer="zeros", trainable=False)
        model.mask.assign([-float("inf")])
        return model

    def train_step(self, inputs, model, optimizer):
        logs = super().train_step(inputs, model, optimizer)
        poison = tf.where(optimizer.iterations.value == 17, float("nan"), 0.0)
        if self._what == "loss":
            return {"loss": logs["loss"] + poison}
        model.spare.assign(model.spare + poison)
        return logs


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("loss", "the loss became non-finite at step 17"),
        ("weight", "model/spare became non-finite at step 17"),
        ("large weight", "model/spare became non-finite between steps 11 and 20"),
    ],
)
def test_divergence_is_never_committed(launch, what, words):
    result = launch(
        *toy.BARE,
        AS_BY_DEFAULT,
        "Experiment.task = @Diverging()",
        f"Diverging.what = {what!r}",
        "CheckpointHook.every_steps = 10",
        "CheckpointHook.max_to_keep = 1",
        expect=1,
    )
    assert words in result.err
    assert saved() == [10] and rows() == []
    assert journal()["status"] == "failed" and words in journal()["reason"]


def cap_file_size():
    sys.dont_write_bytecode = True  # Python would cache half a module, and then fail to import it.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_full_disk_ends_the_run(launch, spawn):
    launch(*toy.BARE, "Toy.width = 2000")
    bindings = ("Toy.width = 2000", *ONE_ENDLESS_LOOP, "CheckpointHook.at_steps = [40]")
    process = spawn(*bindings, before=cap_file_size)
    output = process.communicate()[0]
    assert process.returncode == 1, output
    assert "Could not write" in output and "Traceback" not in output
    assert {path.name.split(".")[0] for path in Path("run").glob("ckpt-*")} == {"ckpt-30"}
    launch(*toy.BARE, "Toy.width = 2000", "Experiment.train_steps = 31")


def test_a_live_trainer_is_exclusive_and_a_dead_one_is_not(launch, spawn):
    process = spawn(*ONE_ENDLESS_LOOP)
    wait_until(has_trained, process)
    assert "Another trainer is running" in launch(*toy.BARE, expect=2).err
    assert "--mode=train" in launch(mode="continuous_eval", expect=2).err
    assert "Running at step" in launch(mode="status").out
    process.kill()
    process.wait()
    assert "the trainer was killed" in launch(mode="status").out
    launch(*toy.BARE)
    assert saved() == [30]


def test_a_second_ctrl_c_quits_at_once(launch, spawn):
    stuck = ("Experiment.hooks = [@Sleep()]", "Sleep.secs = 1e4", "Sleep.at_steps = [20]")
    process = spawn(
        *toy.BARE, *stuck, "CheckpointHook.every_steps = 10", "SummaryHook.every_steps = 20"
    )
    wait_until(lambda: steps() == [20] and saved() == [10], process)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "Press Ctrl-C again" in process.output(), process)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert "ckpt-10" in launch(*toy.BARE).out


def test_a_short_soak(launch, monkeypatch, capsys):
    """The soak's unbroken and last launches run in this process, which has TensorFlow loaded."""

    def launch_here(gin_file, model_dir, length):
        launch(length, gin_file=gin_file, model_dir=model_dir)

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(forked.FORKS, "set_forkserver_preload", lambda modules: None)
    soak = importlib.import_module("soak")
    monkeypatch.setattr(soak, "launch", launch_here)
    monkeypatch.setattr(sys, "argv", ["soak.py", "--kills=3", "--steps=200"])
    soak.main()
    out = capsys.readouterr().out
    assert "3 kills" in out and "SIGKILL" in out and "identical" in out


@gin.configurable
class UsesAPool(controller.Hook):
    def __call__(self, state):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map_async(time.sleep, [60, 60])  # Leaving the block terminates the workers.


def test_a_signal_to_a_forked_worker_is_not_ours(launch):
    launch(*toy.BARE, "Experiment.hooks = [@UsesAPool()]", "UsesAPool.every_steps = 10")
    assert saved() == [30]


def test_a_lost_heartbeat_does_not_end_the_run(launch, monkeypatch):
    write, failures = Journal.write, []

    def flaky(*arguments):
        if threading.current_thread() is not threading.main_thread() and not failures:
            failures.append(OSError("a hiccup"))
            os.kill(os.getpid(), signal.SIGTERM)
            raise failures[0]
        write(*arguments)

    monkeypatch.setattr(Journal, "write", flaky)
    assert "a hiccup" in launch(*ONE_ENDLESS_LOOP, expect=143).err
    assert len(saved()) == 1
