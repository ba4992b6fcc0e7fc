"""Epochs and percentages."""

import json
import math
from pathlib import Path

import gin
import pytest

import controller
from tests import toy
from tests.helpers import assert_identical, rows, saved, steps, tensors

IN_EPOCHS = (
    "Experiment.train_steps = '8 epochs'",
    "SummaryHook.every_steps = '1 epoch'",
    "EvalHook.every_steps = '25%'",
    "CheckpointHook.every_steps = '0.5 Epoch'",
    "CheckpointHook.keep_every_steps = '3 epochs'",
    "CheckpointHook.max_to_keep = 1",
    "CheckpointHook.keep_best = 0",
    "Controller.steps_per_loop = '10%'",
    "Experiment.hooks = [@Diary()]",
    "Diary.at_steps = ['1.5 epochs', '90%', 3]",
)


def plan(launch, *bindings):
    return json.loads(launch(*bindings, mode="plan", json="true").out)


def test_epochs_end_on_their_last_example_across_a_restart_and_as_planned(launch):
    planned = plan(launch, *IN_EPOCHS)
    launch(*toy.BARE, *IN_EPOCHS, "Experiment.max_run_secs = 1e-3", expect=75)
    launch(*toy.BARE, *IN_EPOCHS)
    assert steps() == [math.ceil(k * 50 / 8) for k in range(1, 9)]
    assert steps() == planned["events"]["SummaryHook"]["steps"]
    assert steps("validation") == [13, 25, 38, 50] == planned["events"]["EvalHook"]["steps"]
    assert json.loads(Path("run/diary.json").read_text())["calls"] == [3, 10, 45]
    assert saved() == [19, 38, 50] == [each["step"] for each in planned["remaining"]["checkpoints"]]
    assert "every 1 epoch (6.25 steps)" in launch(*toy.BARE, *IN_EPOCHS, mode="plan").out
    assert "keep_every_steps" in launch(mode="status", gin_file=None).out


@pytest.mark.parametrize(
    ("bindings", "last"),
    [
        (["Toy.feed = 'dataset'"], 14),
        (["Toy.feed = 'generator'", "Experiment.steps_per_epoch = 4.5"], 9),
        (["Experiment.num_virtual_cpus = 2"], 13),
    ],
)
def test_where_the_size_comes_from(launch, bindings, last):
    launch(*toy.BARE, "Experiment.train_steps = '2 epochs'", *bindings)
    assert saved() == [last]


def test_a_schedule_in_durations_is_the_one_in_steps(launch):
    wsd = "Solver.learning_policy = 'wsd'"
    launch(
        *toy.BARE,
        wsd,
        "Experiment.train_steps = '4 epochs'",
        "Solver.warmup_steps = '10%'",
        "Solver.decay_steps = '1 epoch'",
    )
    launch(
        *toy.BARE,
        wsd,
        "Experiment.train_steps = 25",
        "Solver.warmup_steps = 3",
        "Solver.decay_steps = 7",
        model_dir="steps",
    )
    assert_identical(tensors(), tensors("steps"))


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Toy.feed = 'generator'", "EvalHook.every_steps = '1 epoch'"], "steps_per_epoch"),
        (["Experiment.train_steps = '50%'"], "steps or epochs"),
        (["Experiment.train_steps = '3 epocs'"], "'3 epochs' or '10%'"),
        (["EvalHook.every_steps = '0 epochs'"], "more than 0"),
        (["Solver.warmup_steps = '120%'"], "at most 100%"),
        (["EarlyStoppingHook.patience = '3 epochs'"], "counts evaluations"),
    ],
)
@pytest.mark.parametrize("mode", ["train", "plan"])
def test_bad_durations(launch, bindings, words, mode):
    assert words in launch(*bindings, mode=mode, expect=2).err and not Path("run").exists()


@gin.configurable
class WithoutData(toy.Toy):
    def build_inputs(self, split, context):
        raise FileNotFoundError("the data is elsewhere")


def test_plan_reads_data_only_for_the_size(launch):
    task = "Experiment.task = @WithoutData()"
    assert plan(launch, task, "EvalHook.every_steps = '50%'")["events"]["EvalHook"]["steps"] == [
        15,
        30,
    ]
    epochs = "Experiment.train_steps = '2 epochs'"
    assert plan(launch, task, epochs, "Experiment.steps_per_epoch = 9")["train_steps"] == 18
    with pytest.raises(FileNotFoundError):
        plan(launch, task, epochs)


@pytest.mark.launches
def test_from_python_with_the_epoch_in_the_progress_line(monkeypatch, capsys):
    monkeypatch.setattr("controller.display.progress._LINE_SECS", 0.05)
    hooks = [toy.Sleep(0.5, at_steps="1 epoch"), controller.ProfileHook("10%", "2 epochs")]
    experiment = controller.Experiment(
        task=toy.Toy(), train_steps="3 epochs", batch_size=10, hooks=hooks, jit_compile=False
    )
    assert controller.train(experiment, "run").step == 15 == rows()[-1]["step"]
    out = capsys.readouterr().out
    assert "step 5/15  epoch 1.0/3.0" in out and "profile up to step 10" in out
