"""Files that are deleted or edited between launches."""

import contextlib
import itertools
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from controller import Run
from controller.cli import main
from controller.jobs import destination
from controller.records.config import Config
from tests import toy
from tests.helpers import (
    assert_identical,
    flags_for,
    history,
    rows,
    saved,
    served,
    tensors,
    wait_until,
)

BEST, LATEST = 2, 6
FINISHED = (
    *toy.BARE,
    *toy.scripted([9, 5, 1, 4, 3, 6, 7]),
    f"Experiment.train_steps = {LATEST}",
    "CheckpointHook.every_steps = 1",
    "CheckpointHook.max_to_keep = 1",
    "EvalHook.every_steps = 1",
    "SummaryHook.every_steps = 2",
)
HARMS = ["delete", "empty", "cut"]
FILES = [
    *("run.json", "best.json", "config.gin", "checkpoint", "evaluator.json"),
    *(f"{split}/{name}" for split in ("train", "validation") for name in ("metrics.*", "events.*")),
    *(f"ckpt-{step}.{part}" for step in (BEST, LATEST) for part in ("json", "index", "data*")),
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    assert main.run(flags_for(FINISHED, {"model_dir": run})) == 0
    assert saved(run) == [BEST, LATEST]
    return run


@pytest.fixture
def finished(original):
    shutil.copytree(original, "run")


@pytest.fixture
def attempt(capsys):
    """A mode on the stored config. An exception that would give a traceback fails the test."""

    def run(*bindings, **flags):
        capsys.readouterr()
        code = main.run(flags_for(bindings, {"gin_file": None} | flags))
        return code, *capsys.readouterr()

    return run


def kept_for(launch):
    report = json.loads(launch(mode="status", json="true", gin_file=None).out)
    return {each["step"]: each["kept_for"] for each in report["checkpoints"]}


def harm(pattern, how):
    path = next(Path("run").glob(pattern), Path("run", pattern))
    content = path.read_bytes() if path.exists() else b'{"expires": 1}'
    cut = random.Random(pattern).randrange(1, len(content) - 1)
    path.write_bytes(content[: cut if how == "cut" else 0])
    if how == "delete":
        path.unlink()


def require_a_true_status(attempt, harmed):
    """`harmed` is the step of the checkpoint that was damaged, if any was."""
    code, out, _ = attempt(mode="status", json="true")
    report = json.loads(out)
    problems = [each["step"] for each in report["checkpoints"] if each["problem"]]
    assert code == 0 and problems == [harmed] * bool(harmed)
    assert report["best_step"] == BEST or harmed == BEST
    assert harmed or (report["state"], report["latest_step"]) == ("complete", LATEST)


def step_of(pattern):
    return int(pattern[5]) if pattern.startswith("ckpt-") else None


@pytest.mark.launches
@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("pattern", FILES)
def test_status_and_plan_are_right_or_say_what_is_wrong(finished, attempt, pattern, how):
    harm(pattern, how)
    require_a_true_status(attempt, step_of(pattern))
    assert attempt(mode="plan")[0] == 0


# No file in a group is rebuilt from another in it, so they can be damaged together.
GROUPS = [
    "run.json checkpoint train/metrics.* validation/events.*",
    "config.gin best.json evaluator.json train/events.* validation/metrics.*",
]


@pytest.mark.launches
@pytest.mark.parametrize(
    ("patterns", "how"),
    [
        *itertools.product(GROUPS, HARMS),
        (f"ckpt-{BEST}.json", "delete"),
        (f"ckpt-{BEST}.index", "empty"),
        (f"ckpt-{BEST}.data*", "cut"),
        (f"ckpt-{LATEST}.json", "cut"),
        (f"ckpt-{LATEST}.index", "delete"),
        (f"ckpt-{LATEST}.data*", "empty"),
    ],
)
def test_each_job_is_right_or_says_what_is_wrong(finished, original, attempt, patterns, how):
    for pattern in patterns.split():
        harm(pattern, how)
    harmed = step_of(patterns)
    require_a_true_status(attempt, harmed)

    for mode in ("export", "eval"):
        code, out, err = attempt(mode=mode, checkpoint="best")
        assert (code == 0 and f"ckpt-{BEST}" in out) or (harmed == BEST and f"ckpt-{BEST}" in err)
    if not harmed:
        assert attempt(mode="continuous_eval")[0] == 0

    code, out, err = attempt()
    assert code == 0 and (not harmed or f"ckpt-{harmed}" in err)
    for step in {BEST, LATEST} - {BEST if harmed == BEST else None}:
        assert step in saved()
        assert_identical(tensors(step=step), tensors(original, step))
    for split in ("train", "validation"):
        assert history(split) == history(split, original)
    assert Config.parse(Path("run/config.gin").read_text()).values() == Run(original).config


@pytest.mark.parametrize("lost", [[], ["best.json"], ["best.json", "run.json"]])
def test_the_best_outlives_its_scores(finished, launch, lost):
    shutil.rmtree("run/validation")
    for name in lost:
        Path("run", name).unlink()
    for length in (LATEST, 9):
        launch(*FINISHED, f"Experiment.train_steps = {length}")
        assert "best" in " ".join(kept_for(launch)[BEST])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (["Experiment.best_metric = 'validation/loss'"], "best by validation/score"),
        (["Experiment.best_mode = 'max'"], "best by validation/score (min)"),
        (
            ["Experiment.best_metric = None", "Experiment.best_mode = None"],
            "best by validation/score",
        ),
        (
            ["Toy.eval_splits = ['dev']", "Experiment.best_metric = 'dev/score'"],
            "best by validation/score",
        ),
    ],
)
def test_the_best_outlives_its_measure(finished, launch, changes, reason):
    launch(*FINISHED, *changes, "Experiment.train_steps = 8")
    assert reason in kept_for(launch)[BEST]


def test_the_best_by_an_earlier_measure_stays_until_keep_best_is_lowered(finished, launch):
    for length in (LATEST + 1, 8):
        launch(*FINISHED, "Toy.eval_size = 11", f"Experiment.train_steps = {length}")
    assert "best by validation/score before a change" in kept_for(launch)[BEST]
    launch("CheckpointHook.keep_best = 0", gin_file=None)
    assert saved() == [8]


def test_an_unknown_key_in_the_journal_is_passed_over(finished, launch):
    content = json.loads(Path("run/run.json").read_text())
    for each in (content, content["objective"], content["launches"][0]):
        each["added later"] = 1
    Path("run/run.json").write_text(json.dumps(content))
    result = launch(mode="export", gin_file=None)
    assert f"ckpt-{BEST}" in result.out and result.err == ""


def test_a_launch_that_takes_no_step_leaves_the_config_of_the_weights(finished, launch):
    launch(*FINISHED, "Solver.base_learning_rate = 0.5", accept_changes=True)
    assert "0.5" not in Path("run/config.gin").read_text().partition("# Defaults")[0]
    launch(*FINISHED, "Solver.base_learning_rate = 0.5", "Experiment.train_steps = 7")
    assert "base_learning_rate = 0.5" in Path("run/config.gin").read_text()


def _wait_to_write():
    """Makes two exports fill their drafts at the same time."""
    replacing_folder = destination.replacing_folder

    @contextlib.contextmanager
    def meeting(*arguments):
        with replacing_folder(*arguments) as draft:
            yield draft
            Path(f"ready-{os.getpid()}").touch()
            wait_until(lambda: len(list(Path().glob("ready-*"))) == 2)

    destination.replacing_folder = meeting


def test_two_exports_at_once_each_get_their_own_weights(finished, spawn):
    flags = {"mode": "export", "gin_file": None, "before": _wait_to_write}
    exports = [spawn(checkpoint=step, **flags) for step in (BEST, LATEST)]
    assert [each.wait(240) for each in exports] == [0, 0] and len(list(Path().glob("ready-*"))) == 2
    features = toy.examples(3, 0)[0]
    for step in (BEST, LATEST):
        weights = {key[6:]: value for key, value in tensors(step=step).items()}
        hidden = np.tanh(features @ weights["blocks/0/kernel"] + weights["blocks/0/bias"])
        expected = hidden @ weights["heads/class/kernel"] + weights["heads/class/bias"]
        found = served(f"run/export/{step}", features)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not list(Path("run").glob("*.draft"))


def test_a_running_tensorboard_does_not_double_back(launch):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    often = "SummaryHook.every_steps = 2", "CheckpointHook.at_steps = [4]", "EvalHook.at_steps = []"
    with pytest.raises(ZeroDivisionError):
        launch(*toy.BARE, *often, "Experiment.hooks = [@Crash()]", "Crash.at_steps = [11]")
    board = EventAccumulator("run/train", size_guidance={"tensors": 0}).Reload()
    assert [each.step for each in board.Tensors("loss")] == [2, 4, 6, 8, 10]
    launch(*toy.BARE, *often, "Solver.base_learning_rate = 0.1")
    shown = [
        (each.step, tf.make_ndarray(each.tensor_proto)) for each in board.Reload().Tensors("loss")
    ]
    assert shown == [(row["step"], np.float32(row["metrics"]["loss"])) for row in rows()]


def test_after_a_launch_that_renames_the_split_and_takes_no_step_every_mode_agrees(
    finished, launch
):
    launch(*FINISHED, "Toy.eval_splits = ['dev']", "Experiment.best_metric = 'dev/score'")
    best = Run("run").best_step
    for mode in ("eval", "export"):
        assert f"ckpt-{best}" in launch(mode=mode, gin_file=None).out
    launch(gin_file=None)
    assert Run("run").best_step == BEST
