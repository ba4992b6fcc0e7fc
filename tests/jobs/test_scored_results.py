"""What evaluation, export and prediction give after the code is edited, or the project moved."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np
import pytest

import controller
from tests import toy
from tests.helpers import ROOT, assert_identical, contents, saved, served, tensors

PROJECT = ROOT / "tests/fixtures/format_2/project"
LINE = {"gin_file": "project/line.gin", "model_dir": "project/run"}


def edit(path, old, new):
    """Also makes this process import the file again, as a new launch would."""
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
    forget_the_module()


def forget_the_module():
    if sys.modules.pop("line", None):
        gin.config._REGISTRY.pop("line.Line")
    sys.path[:] = [each for each in sys.path if not Path(each, "line.py").exists()]
    sys.path_importer_cache.clear()


@pytest.fixture
def line(launch, monkeypatch):
    """Launches the Task of a project in ./project, with no bytecode to outlive an edit."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copytree(PROJECT, "project", ignore=shutil.ignore_patterns("runs", "__pycache__"))
    return lambda *bindings, **others: launch(*bindings, **LINE | others)


@pytest.fixture
def finished(line, trained):
    """Puts a finished run in the project."""
    trained(**LINE)


def accepted(run="project/run"):
    lines = Path(run, "accepted_changes.jsonl").read_text().splitlines()
    return [json.loads(each) for each in lines]


def test_a_changed_model_is_refused_until_that_is_accepted(finished, line):
    edit("project/line.py", '"tanh"', '"relu"')
    before = contents("project/run")
    jobs = [{"mode": "eval"}, {"mode": "export"}, {"mode": "predict", "split": "test"}]
    for flags in jobs:
        message = line(expect=2, **flags).err
        assert "is not the one that" in message and "--accept_changes" in message
    with pytest.raises(controller.ConfigError, match="is not the one that"):
        controller.Run("project/run").load_model()
    assert contents("project/run") == before

    for flags in jobs:
        line(accept_changes=True, **flags)
    controller.Run("project/run").load_model(accept_changes=True)
    assert [each["job"] for each in accepted()] == ["eval", "export", "predict", "load_model"]
    assert all("an output that was" in each["changes"][0] for each in accepted())


@pytest.mark.parametrize(("kind", "output"), [("saved_model", "out"), ("keras", "out.keras")])
def test_an_export_that_was_not_scored_never_replaces_one_that_was(finished, kind, output):
    run = controller.Run("project/run")
    scored = [Path(run.export(format=kind)), Path(run.export(format=kind, output=output))]
    before = [contents(each) or each.read_bytes() for each in scored]
    edit("project/line.py", '"tanh"', '"relu"')
    assert Path(run.export(format=kind, accept_changes=True)).stem.endswith("-changed")
    with pytest.raises(controller.ConfigError, match="holds a model that was scored"):
        run.export(format=kind, output=output, accept_changes=True)
    assert [contents(each) or each.read_bytes() for each in scored] == before


def test_the_rounding_of_another_processor_is_no_change(finished, line, monkeypatch):
    """TF32 keeps ten bits of each factor, which moves outputs by some parts in a thousand."""
    from controller.engine.model.probe import Probe

    exact = Probe._outputs
    monkeypatch.setattr(Probe, "_outputs", lambda *given: [x * 1.004 for x in exact(*given)])
    assert not line(mode="export").err + line().err


def test_a_copied_project_uses_its_own_code(finished):
    shutil.copytree("project", "copy")
    edit("copy/line.py", "(labels - outputs) ** 2", "0 * (labels - outputs) + 7")
    assert controller.Run("copy/run").evaluate()["validation/loss"] == 7
    forget_the_module()
    assert controller.Run("project/run").evaluate()["validation/loss"] != 7


def test_a_run_learns_the_new_name_of_its_task(finished, line):
    edit("project/line.py", "Line", "Straight")
    gin_file = Path("project/line.gin")
    gin_file.write_text(gin_file.read_text().replace("Line", "Straight"))
    line()
    assert "@Straight()" in Path("project/run/config.gin").read_text()


def test_a_moved_project_resumes_its_runs_and_forks(finished, line, launch):
    line(fork_from="project/run", checkpoint=8, model_dir="project/fork", gin_file=None)
    Path("project").rename("moved")
    forget_the_module()
    longer = "Experiment.train_steps = 16"
    launch(longer, gin_file=None, model_dir="moved/run")
    launch(longer, gin_file=None, model_dir="moved/fork", fork_from="moved/run", checkpoint=8)
    assert_identical(tensors("moved/fork", 16), tensors("moved/run", 16))


def test_an_unchanged_fork_has_the_best_checkpoint_of_its_parent(launch):
    launch(
        *toy.BARE,
        *toy.scripted([9] * 5 + [1] * 6 + [5]),
        "EvalHook.every_steps = 10",
        "CheckpointHook.every_steps = 10",
    )
    parent, fork = controller.Run("run"), controller.Run("fork")
    launch(fork_from="run", checkpoint=saved()[-2], model_dir="fork", gin_file=None)
    assert fork.best_step == parent.best_step == 10 < saved()[-2]
    features = np.ones((1, 4), "float32")
    np.testing.assert_equal(*(served(each.export(), features).numpy() for each in (fork, parent)))


def test_predictions_for_other_inputs_get_another_file(finished):
    run = controller.Run("project/run")
    first = Path(run.predict("test"))
    content = first.read_text()
    assert run.predict("test") == str(first)
    edit("project/line.py", 'RandomState(split == "test")', 'RandomState(5 * (split == "test"))')
    assert Path(run.predict("test")).read_text() != content == first.read_text()


def test_compare_ranks_only_runs_that_were_scored_on_the_same_data(launch):
    for name, score, size in (("a", 3, 23), ("b", 1, 9), ("c", 2, 23)):
        settings = f"Toy.eval_size = {size}", "Experiment.train_steps = 1"
        launch(*toy.BARE, *toy.scripted([score]), *settings, model_dir=f"runs/{name}")
    flags = {"mode": "compare", "model_dir": "runs", "gin_file": None}
    runs = json.loads(launch(json=True, **flags).out)["runs"]
    assert [(each["name"], each["data"]) for each in runs] == [("c", 1), ("a", 1), ("b", 2)]
    assert "scored on different data" in launch(**flags).out


def test_a_sweep_refuses_to_go_on_with_other_data(line, spawn):
    def sweep(trials):
        flags = {"gin_file": "project/line.gin", "mode": "sweep", "model_dir": "sweep"}
        process = spawn(f"Sweep.trials = {trials}", env={"PYTHONDONTWRITEBYTECODE": "1"}, **flags)
        return process.wait(240), process.output()

    assert sweep(1)[0] == 0
    module = Path("project/line.py")
    module.write_text(module.read_text().replace("x[:, :1] +", "0.1 * x[:, :1] +"))
    code, output = sweep(2)
    assert code == 2 and "labels have changed" in output
    assert not Path("sweep/trial-001").exists()


def test_the_git_commit_is_recorded_and_named_in_a_refusal(line):
    def commit():
        git = ["git", "-C", "project", "-c", "user.name=a", "-c", "user.email=a@example.com"]
        for command in (["init"], ["add", "line.py"], ["commit", "-m", "Edit"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    first = commit()
    line()
    assert first in Path("project/run/timeline.jsonl").read_text()
    edit("project/line.py", "** 2", "** 4")
    commit()
    assert f"made at the git commit {first[:12]}" in line(expect=2).err
