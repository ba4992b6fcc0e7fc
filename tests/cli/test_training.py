"""Tasks, trained through the command line."""

import json
import math
from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import controller
from tests import toy
from tests.helpers import events, rows, saved, steps, tensors


@pytest.mark.parametrize(
    ("library", "policy", "formula"),
    [
        ("keras", "poly", lambda t: (1 - t) ** 0.9),
        ("tf_keras", "cosine", lambda t: (1 + math.cos(math.pi * t)) / 2),
    ],
)
def test_each_cadence_is_exact_and_the_rate_is_that_of_the_step(launch, library, policy, formula):
    launch(
        *toy.BARE,
        f"Toy.library = {library!r}",
        f"Solver.learning_policy = {policy!r}",
        "Controller.steps_per_loop = 7",
        "CheckpointHook.every_steps = 10",
        "SummaryHook.every_steps = 4",
        "Experiment.train_steps = 25",
    )
    assert saved() == [10, 20, 25]
    assert steps() == [4, 8, 12, 16, 20, 24, 25]
    assert [tensors(step=step)["optimizer/iterations"] for step in saved()] == saved()
    expected = {"loss", "accuracy", "learning_rate", "steps_per_second", "examples_per_second"}
    assert rows()[0]["metrics"].keys() == expected
    rates = [row["metrics"]["learning_rate"] for row in rows()]
    assert rates == pytest.approx([0.01 * formula(step / 25) for step in steps()], abs=1e-8)


def test_digits(launch):
    result = launch(gin_file="digits.gin", model_dir=None)
    assert rows("validation", "runs/digits")[-1]["metrics"]["accuracy"] >= 0.97
    assert "tensorboard --logdir runs/digits" in result.out
    assert "Best checkpoint" in result.out and "ckpt-3000" in result.out
    assert result.err == ""
    for split in ("train", "validation"):
        curve = EventAccumulator(f"runs/digits/{split}").Reload().Scalars("accuracy")
        assert [point.step for point in curve] == steps(split, "runs/digits")


def test_summaries_average_since_the_last_one(launch):
    launch(*toy.BARE, "SummaryHook.every_steps = 1", model_dir="each")
    launch(*toy.BARE, "SummaryHook.every_steps = 10")
    for name in ("loss", "accuracy"):
        each = np.reshape([row["metrics"][name] for row in rows(run="each")], (3, 10))
        assert [row["metrics"][name] for row in rows()] == pytest.approx(each.mean(axis=1))


@pytest.mark.parametrize("feed", ["source", "dataset"])
@pytest.mark.usefixtures("each_way_of_scoring")
def test_evaluation_counts_every_example_once_in_each_split(launch, trained, feed):
    common = (f"Toy.feed = {feed!r}", "Toy.eval_splits = ['validation', 'hard']")
    trained(*toy.BARE, *common, "Experiment.eval_batch_size = 23", model_dir="whole")
    launch(*toy.BARE, *common, "Experiment.eval_batch_size = 8")
    for split in ("validation", "hard"):
        assert rows(split)[0]["metrics"] == pytest.approx(rows(split, "whole")[0]["metrics"])
    assert rows("hard")[0]["metrics"] != rows("validation")[0]["metrics"]


def scored_again(launch, eval_steps):
    """The metrics of the latest checkpoint, on at most `eval_steps` batches."""
    flags = {"mode": "eval", "checkpoint": "latest", "gin_file": None}
    launch(f"EvalHook.eval_steps = {eval_steps}", output=f"scores-{eval_steps}", **flags)
    return rows("validation", f"scores-{eval_steps}")[0]["metrics"]


def test_eval_steps(launch):
    launch(*toy.BARE, *toy.scripted([0]), "EvalHook.eval_steps = 2")
    assert rows("validation")[0]["metrics"]["examples"] == 16
    assert [scored_again(launch, limit)["examples"] for limit in (None, 9)] == [23, 23]


@gin.configurable
class SumsOdd(toy.Toy):
    """Evaluates on the odd numbers below 200, from memory."""

    def build_inputs(self, split, context):
        if context.training:
            return super().build_inputs(split, context)
        numbers = np.arange(200)
        return controller.data.from_arrays(np.ones((200, 4)), numbers).subset(numbers % 2 == 1)

    def build_metrics(self, training):
        self.total = keras.metrics.Sum(name="total")
        return [] if training else [self.total]

    def validation_step(self, inputs, model):
        self.total.update_state(inputs[1])
        return {"loss": 0.0}


def test_batches_scored_many_to_a_call_each_count_once(launch):
    launch(
        *toy.BARE,
        "Experiment.task = @SumsOdd()",
        "Experiment.eval_batch_size = 3",
        "EvalHook.every_steps = 10",
        "EvalHook.eval_steps = 20",
    )
    assert [row["metrics"]["total"] for row in rows("validation")] == [60**2] * 3
    for eval_steps, examples in [(None, 100), (1, 3), (99, 100)]:
        assert scored_again(launch, eval_steps)["total"] == examples**2


@gin.configurable
class Summarising(toy.Toy):
    traces = 0

    def build_losses(self, labels, outputs):
        Summarising.traces += 1
        tf.summary.histogram("logits", outputs)
        return super().build_losses(labels, outputs)


@pytest.mark.usefixtures("each_way_of_scoring")
def test_a_tasks_own_summaries_follow_the_cadence(launch):
    launch(
        *toy.BARE,
        "Experiment.task = @Summarising()",
        "SummaryHook.every_steps = 12",
        "EvalHook.at_steps = 5",
    )
    assert events("logits") == [12, 24, 30]
    assert events("logits", "validation") == [5, 30]


def test_a_tasks_own_summaries_follow_the_clock_too(launch):
    launch(*toy.BARE, "Experiment.task = @Summarising()", "SummaryHook.every_secs = 1e-6")
    assert len(steps()) >= 15
    assert events("logits") == steps()


def test_nothing_is_traced_again_however_often_it_runs(launch):
    counts = []
    for every in (30, 1):
        Summarising.traces = 0
        launch(
            *toy.BARE,
            "Experiment.task = @Summarising()",
            f"EvalHook.every_steps = {every}",
            model_dir=every,
        )
        counts.append(Summarising.traces)
    assert counts[0] == counts[1]


@gin.configurable
class Constant(controller.Task):
    def build_model(self):
        regulariser = keras.regularizers.L2(0.5)
        dense = keras.layers.Dense(2, kernel_initializer="ones", kernel_regularizer=regulariser)
        return keras.Sequential([dense])

    def build_inputs(self, split, context):
        return controller.data.from_arrays(np.ones((8, 3)), np.zeros((8, 2)))

    def build_losses(self, labels, outputs):
        return {"square": (outputs - labels) ** 2, "plain": outputs[:, 0]}


def test_named_losses_are_averaged_and_the_models_own_added(launch):
    launch("Experiment.task = @Constant()", "Experiment.train_steps = 1")
    metrics = rows()[0]["metrics"]
    assert (metrics["square"], metrics["plain"], metrics["loss"]) == (9, 3, 9 + 3 + 0.5 * 6)


def test_a_user_hook_hears_of_everything(launch):
    launch(
        *toy.BARE,
        "Experiment.hooks = [@Diary]",
        "Diary.every_steps = 9",
        "Diary.at_steps = [1]",
        "CheckpointHook.every_steps = 14",
        "CheckpointHook.keep_best = 0",
        "EvalHook.every_steps = 20",
    )
    diary = json.loads(Path("run/diary.json").read_text())
    assert diary["calls"] == [1, 9, 18, 27]
    assert diary["checkpoints"] == [14, 28, 30]
    assert diary["evaluations"] == [[r["step"], r["metrics"]["loss"]] for r in rows("validation")]
    assert diary["status"] == "complete"


def test_a_hooks_stop_ends_the_run_properly_and_holds(launch):
    stop = ("Experiment.hooks = [@Stop()]", "Stop.at_steps = [7]")
    assert "Stopped early at step 7 of 30: seen [enough]" in launch(*toy.BARE, *stop).out
    assert saved() == steps() == steps("validation") == [7]
    assert "already stopped early" in launch(*toy.BARE, *stop).out
    assert "already stopped early" in launch(gin_file=None).out
    assert saved() == [7]
    launch(*toy.BARE)
    assert saved() == [7, 30]


def test_train_mode_does_not_evaluate(trained):
    trained(*toy.BARE, mode="train")
    assert saved() == [30]
    assert not Path("run/validation").exists()


def test_profile_hook_writes_a_trace(launch):
    result = launch(*toy.BARE, "Experiment.hooks = [@ProfileHook()]")
    assert "profile up to step 20" in result.out
    (trace,) = Path("run/train/plugins/profile").rglob("*.xplane.pb")
    assert b"MatMul" in trace.read_bytes()


@gin.configurable
class OnlyALoss(toy.Toy):
    def validation_step(self, inputs, model):
        return {"loss": super().validation_step(inputs, model)["loss"]}


def test_a_metric_that_nothing_updates_is_refused_or_left_out_of_a_run_that_has_begun(launch):
    assert (
        "no figure for 'accuracy'"
        in launch(*toy.BARE, "Experiment.task = @OnlyALoss()", expect=2).err
    )
    launch(*toy.BARE, "Experiment.train_steps = 1")
    assert "'accuracy' is left out" in launch(*toy.BARE, "Experiment.task = @OnlyALoss()").err
    assert rows("validation")[-1]["metrics"].keys() == {"loss"}
