"""The table of names in stored runs."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from controller.compat import gin_private
from controller.errors import ConfigError
from controller.migration import names, stored_config
from controller.policy.objective import Objective
from controller.records import sweep_folder
from controller.records.config import Config
from controller.sweeps.settings import Sweep
from controller.sweeps.study import Study
from tests.helpers import ROOT

CONTROLLER = "controller.loop.controller.Controller"
KERAS_TASK = "controller.keras_fit.keras_task.KerasTask"
PLATEAU = "controller.hooks.plateau.PlateauHook"
SWEEP = "controller.sweeps.settings.Sweep"
OURS = [CONTROLLER, KERAS_TASK, PLATEAU, SWEEP]


def config(*lines):
    return Config.parse("\n".join(lines))


@pytest.mark.parametrize("selector", sorted({*names.MOVED.values(), *names.NEW_IN_FORMAT_2}))
def test_the_table_leads_to_configurables_that_exist(selector):
    importlib.import_module(selector.rpartition(".")[0])
    assert gin_private.matching_selectors(selector) == [selector]


@pytest.mark.parametrize(("old", "new"), names.MOVED.items())
def test_every_suffix_of_a_moved_selector_leads_to_todays(old, new):
    parts = old.split(".")
    for start in range(len(parts)):
        assert names.selector_today(".".join(parts[start:]), OURS) == new


@pytest.mark.parametrize(
    ("name", "theirs", "meant"),
    [
        ("loop.Controller", "loop.Controller", "loop.Controller"),
        ("sweep.Sweep", "project.sweep.Sweep", "project.sweep.Sweep"),
        ("controller.loop.Controller", "loop.Controller", CONTROLLER),
        ("loop.Controller", "mine.Controller", CONTROLLER),
        ("controller.Controller", "robot.controller.Controller", "robot.controller.Controller"),
        ("PlateauHook", "mine.PlateauHook", "mine.PlateauHook"),
        ("plateau.PlateauHook", "mine.PlateauHook", PLATEAU),
        ("Controller", "mine.Controller", None),
        ("other.Controller", "mine.Controller", None),
    ],
)
def test_a_name_means_what_it_meant_beside_a_users_namesake(name, theirs, meant):
    assert names.selector_today(name, [*OURS, theirs]) == meant


def test_only_the_imports_of_moved_modules_change():
    text = "import controller.sweep\nimport sweep\nimport controller.sweeps\n\nA.b = 'import x'\n"
    expected = text.replace("controller.sweep\n", "controller.sweeps.settings\n")
    assert stored_config.with_todays_imports(text) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A.b = [@x/controller.interop.keras_task.KerasTask()]", "A.b = [@x/KerasTask()]"),
        ("A.b = @interop.keras_task.KerasTask", f"A.b = @{KERAS_TASK}"),
        ("loop.Controller.steps_per_loop = 3", "controller.Controller.steps_per_loop = 3"),
        ("x/PlateauHook.word = 'a'", "x/mine.PlateauHook.word = 'a'"),
        ("loop.Controller.gain = 1", "loop.Controller.gain = 1"),
    ],
)
def test_a_move_is_no_change_of_the_config(old, new):
    assert config(new).changes_from(config(old)) == []


def test_a_real_change_shows_under_todays_name():
    (change,) = config("Controller.steps_per_loop = 4").changes_from(
        config("controller.loop.Controller.steps_per_loop = 3")
    )
    assert str(change) == "Controller.steps_per_loop: 3 -> 4"
    assert config("A.b = @mine.KerasTask()").changes_from(config(f"A.b = @{KERAS_TASK}()"))


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_a_sweep_over_a_users_own_plateau_hook_goes_on_under_its_longer_name(sampler):
    def open_study(hook):
        space = {f"{hook}.word": ["a", "b", "c"], "Toy.width": [2, 3]}
        settings = {f"Sweep.space[{name!r}]": str(values) for name, values in space.items()}
        sweep_folder.require_same("sweep", settings)
        return Study("sweep", Sweep(space, sampler=sampler), Objective("validation/loss", "min"), 0)

    Path("sweep").mkdir()
    released = open_study("PlateauHook")
    released.record(released.add_trial().number, "complete", 1.0)
    unfinished = released.add_trial()
    today = open_study("mine.PlateauHook")
    assert today.bindings(today.trials()[1]) == [
        f"Toy.width = {unfinished.params['Toy.width']}",
        f"mine.PlateauHook.word = {unfinished.params['PlateauHook.word']}",
    ]
    assert set(today.add_trial().params) == {"mine.PlateauHook.word", "Toy.width"}


def test_a_sweep_goes_on_after_a_move():
    Path("sweep").mkdir()
    first = {"Experiment.task": "'@controller.interop.keras_task.KerasTask()'"}
    sweep_folder.require_same("sweep", first)
    sweep_folder.require_same("sweep", {"Experiment.task": "'@KerasTask()'"})
    with pytest.raises(ConfigError, match="other settings"):
        sweep_folder.require_same("sweep", {"Experiment.task": "'@Other()'"})


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        (["ProgressHook#2", "ConfigHook#2"], ["ProgressHook", "ConfigHook"]),
        (["ProgressHook#2", "ProgressHook#3"], ["ProgressHook", "ProgressHook#2"]),
        (["ProgressHook", "ProgressHook#2"], ["ProgressHook", "ProgressHook#2"]),
        (["Diary#2"], ["Diary#2"]),
    ],
)
def test_format_1_numbered_a_hook_that_was_named_like_one_of_ours(stored, today):
    renamed = names.hook_states_of_format_1({name: n for n, name in enumerate(stored)})
    assert renamed == {name: n for n, name in enumerate(today)}
    assert names.hook_states_of_format_1(renamed) == renamed  # A fork copies it, still as format 1.


def test_a_stored_run_with_old_paths_and_its_own_plateau_hook_resumes_and_replays(launch):
    shutil.copytree(ROOT / "tests/fixtures/format_2/project", ".", dirs_exist_ok=True)
    Path("mine.py").write_text(
        "import gin, controller\n"
        "@gin.configurable\n"
        "class PlateauHook(controller.Hook):\n"
        "    def __init__(self, word): self.word = word\n"
        "    def on_end(self, state): print(self.word)\n"
        "@gin.configurable\n"
        "class Controller: pass\n"
    )

    def as_released(text):
        dropped = ("PlateauHook.", "Controller.", "Experiment.hooks", "import ")
        lines = [
            "import line",
            "import mine",
            "import controller.sweep",
            "Experiment.hooks = [@PlateauHook()]",
            "PlateauHook.word = 'my own hook'",
            "loop.Controller.steps_per_loop = 2",
            *(line for line in text.splitlines() if not line.startswith(dropped)),
        ]
        return "\n".join(lines) + "\n"

    run = Path("runs/line")
    record = json.loads((run / "run.json").read_text())
    record["config"] = as_released(record["config"])
    (run / "run.json").write_text(json.dumps(record))
    (run / "config.gin").write_text(record["config"])
    entries = [json.loads(line) for line in (run / "timeline.jsonl").read_text().splitlines()]
    entries[0]["config"] = as_released(entries[0]["config"])
    (run / "timeline.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    result = launch("Experiment.train_steps = 16", gin_file=None, model_dir=run)
    assert "my own hook" in result.out and not result.err
    assert "PlateauHook" not in result.out and "steps_per_loop" not in result.out
    stored = Config.parse((run / "config.gin").read_text()).bindings
    assert stored["Experiment.hooks"] == "[@mine.PlateauHook()]"
    assert stored["controller.Controller.steps_per_loop"] == "2"
    launch(gin_file=None, model_dir=run, mode="replay", checkpoint=14)
    launch(gin_file=None, model_dir=run, mode="plan")

    refusal = launch("PlateauHook.word = 'new'", gin_file=None, model_dir=run, expect=2).err
    assert f"PlateauHook is ambiguous. Write {PLATEAU} or mine.PlateauHook." in refusal


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("loop.Controller.steps_per_loop = 2", "loop.Controller has moved. Write Controller."),
        ("import controller.sweep", "controller.sweep has moved. Remove this line"),
    ],
)
def test_an_old_path_in_a_users_own_file_is_refused_with_the_remedy(launch, line, message):
    assert message in launch(line, expect=2).err
