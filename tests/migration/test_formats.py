"""Runs that earlier code wrote. A fixture of a released format is never made again."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import controller
from tests import toy
from tests.fitting import forget_this_process
from tests.helpers import (
    AS_BY_DEFAULT,
    ROOT,
    assert_close,
    assert_identical,
    contents,
    history,
    saved,
    steps,
    tensors,
)

NO_XLA = "Experiment.jit_compile = False"  # Quicker, but dropout then draws other masks.


def formats():
    paths = [Path("run/run.json"), *sorted(Path("run").glob("ckpt-*.json"))]
    return [json.loads(path.read_text())["format"] for path in paths]


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_run_of_format_1_opens_whole(launch, library):
    shutil.copytree(ROOT / "tests/fixtures/format_1" / library, "run")
    report = json.loads(launch(mode="status", json=True).out)
    assert (report["state"], report["step"], report["best_step"]) == ("interrupted", 13, 10)
    launch(mode="export", gin_file=None)
    launch("Signal.at_steps = []", gin_file=None, fork_from="run", checkpoint=13, model_dir="fork")
    result = launch("Signal.at_steps = []", gin_file=None)
    assert result.err == "" and "ckpt-13" in result.out
    assert_identical(tensors("fork"), tensors())
    launch(AS_BY_DEFAULT, f"Toy.library = {library!r}", model_dir="straight")
    for key, value in tensors("straight").items():  # The fixture came from another processor.
        assert tensors()[key] == pytest.approx(value, abs=1e-3), key
    assert json.loads(Path("run/diary.json").read_text())["calls"] == [5, 10, 15, 20, 25, 30]


@pytest.mark.parametrize("library", toy.LIBRARIES)
@pytest.mark.parametrize("number", [1, 2])
def test_slots_helpers_and_statistics_come_back_and_only_training_changes_the_format(
    launch, trained, library, number
):
    shutil.copytree(ROOT / f"tests/fixtures/format_{number}/habits_{library}", "run")
    before = contents()
    assert not launch(mode="eval", gin_file=None).err + launch(mode="export", gin_file=None).err
    ((_, again),), ((_, recorded),) = (
        history("validation", "run/evaluations/1"),
        history("validation"),
    )
    assert again == pytest.approx(recorded, abs=1e-4) and again["count"] == 13
    assert before.items() <= contents().items()
    launch(gin_file=None)
    assert formats() == [number, number]

    longer = "Experiment.train_steps = 20", NO_XLA
    assert not launch(*longer, gin_file=None).err
    trained(
        *longer, f"Habits.library = {library!r}", gin_file="run/config.gin", model_dir="straight"
    )
    assert_close(tensors(), tensors("straight"), 1e-4)
    assert formats() == [3, number, 3]


def test_format_1_refuses_other_frozen_layers_until_it_has_trained_on(launch):
    shutil.copytree(ROOT / "tests/fixtures/format_1/habits_keras", "run")
    thawed = "Habits.frozen = None", "Experiment.train_steps = 20", NO_XLA
    assert "keys slots by position" in launch(*thawed, gin_file=None, expect=2).err
    launch("Experiment.train_steps = 14", NO_XLA, gin_file=None)
    assert "Newly trainable" in launch(*thawed, gin_file=None).out


STOPPED = {
    "patience": ("has not improved in 2 evaluations", "EarlyStoppingHook.patience = 50"),
    "hook": ("seen [enough]", "Stop.at_steps = [50]"),
}


@pytest.mark.parametrize("name", STOPPED)
def test_a_run_that_format_1_stopped_stays_stopped_until_a_setting_changes(launch, name):
    shutil.copytree(ROOT / f"tests/fixtures/format_1/stopped_by_{name}", "run")
    shutil.copytree("run", "changed")
    (reason, change), before = STOPPED[name], saved()
    for gin_file in (ROOT / f"tests/fixtures/stopped_by_{name}.gin", None, None):
        result = launch(gin_file=gin_file)
        assert "already stopped early" in result.out and reason in result.out
        assert saved() == before and not result.err
    for run in ("run", "changed"):
        assert "Complete at step 30" in launch(change, NO_XLA, gin_file=None, model_dir=run).out


def test_fully_qualified_names_and_a_hook_named_like_an_old_one_of_ours_resume(launch):
    shutil.copytree(ROOT / "tests/fixtures/format_1/qualified", "run")
    assert not launch("Experiment.train_steps = 20", gin_file=None).err
    assert steps() == [4, 8, 12, 13, 16, 20]
    assert json.loads(Path("run/diary.json").read_text())["calls"] == [5, 10, 15, 20]


def test_a_setting_that_a_later_release_adds_does_not_restart_a_stopped_run(launch):
    stop = "Experiment.hooks = [@Stop()]", "Stop.at_steps = [5]"
    launch(*toy.BARE, *stop)
    record = json.loads(Path("run/run.json").read_text())
    settings = record["stop"]["settings"]
    del settings["patience"], settings["config"][1]["Experiment.seed"]
    Path("run/run.json").write_text(json.dumps(record))
    assert "already stopped early" in launch(*toy.BARE, *stop).out


def test_format_1_resumes_with_an_optimizer_that_build_optimizer_put_on_the_model(launch):
    shutil.copytree(ROOT / "tests/fixtures/format_1/compiles_late", "run")
    assert not launch("Experiment.train_steps = 20", NO_XLA, gin_file=None).err
    launch(gin_file="run/config.gin", model_dir="straight")
    assert_close(tensors(), tensors("straight"), 1e-3)


@pytest.fixture
def project_of_format_2():
    """It was made in another folder, so it has also been moved."""
    shutil.copytree(ROOT / "tests/fixtures/format_2/project", ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("project_of_format_2")
@pytest.mark.parametrize("name", ["line", "fork"])
def test_a_run_and_a_fork_of_format_2_resume_score_export_and_fork(launch, name):
    run = controller.Run(path := f"runs/{name}")
    recorded = run.history("validation")["loss"]
    assert run.evaluate()["validation/loss"] == pytest.approx(recorded.min(), abs=1e-5)
    assert Path(run.export(), "saved_model.pb").exists()
    assert "already" in launch(gin_file=None, model_dir=path).out
    refusal = launch("Experiment.seed = 5", gin_file=None, model_dir=path, expect=2).err
    assert "Experiment.seed was 0, and is 5" in refusal

    longer = "Experiment.train_steps = 16"
    assert not launch(longer, gin_file=None, fork_from=path, checkpoint=8, model_dir="new").err
    assert not launch(longer, gin_file=None, model_dir=path).err
    assert_close(tensors("new"), tensors(path), 1e-5)
    assert run.best_step == run.history("validation")["loss"].idxmin()


@pytest.mark.usefixtures("project_of_format_2")
def test_a_sweep_of_format_2_takes_another_trial(launch, spawn):
    process = spawn("Sweep.trials = 3", gin_file="line.gin", mode="sweep", model_dir="runs/sweep")
    assert process.wait(240) == 0, process.output()
    report = launch(mode="compare", model_dir="runs/sweep", gin_file=None, json=True).out
    assert [(each["state"], each["data"]) for each in json.loads(report)["runs"]] == [
        ("complete", 1)
    ] * 3


@pytest.mark.launches
@pytest.mark.usefixtures("project_of_format_2")
def test_a_two_phase_fit_of_format_2_resumes_in_the_middle_of_an_epoch():
    train = runpy.run_path("two_phases.py")["train"]
    unbroken, *expected = train("unbroken")
    for _ in range(2):
        forget_this_process()
        model, *histories = train("runs/fit")
        for found, wanted in zip(histories, expected, strict=True):
            assert found.epoch == wanted.epoch
            assert found.history["val_loss"] == pytest.approx(wanted.history["val_loss"], abs=1e-5)
        for found, wanted in zip(model.get_weights(), unbroken.get_weights(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    score = histories[1].run.evaluate()["validation/loss"]
    assert score == pytest.approx(expected[1].history["val_loss"][-1], abs=1e-5)
