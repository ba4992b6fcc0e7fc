"""Sweeps as real processes, and the table that compares runs."""

import json
import logging
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gin
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

import controller
from controller.compat import tf_private
from controller.errors import ConfigError
from controller.jobs.children import ChildOutcome
from controller.policy.objective import Objective
from controller.records import comparison
from controller.support import secrets
from controller.sweeps import rehearsal, study
from controller.sweeps.settings import Sweep
from tests import toy
from tests.helpers import ROOT, contents, history, rows, saved, steps, wait_until

RATE = "'Solver.base_learning_rate'"
SPACE = f"Sweep.space = {{{RATE}: {{'low': 1e-5, 'high': 1.0, 'log': True}}, 'Toy.width': [2, 8]}}"
OFTEN = ("EvalHook.every_steps = 10", "CheckpointHook.every_steps = 7")


@pytest.fixture
def sweep(spawn):
    def start(*bindings, **flags):
        return spawn(*toy.BARE, *bindings, mode="sweep", **flags)

    return start


class InThisProcess:
    """Stands in for a rehearsal's `Child`, since a process that has run TensorFlow cannot fork."""

    def __init__(self, work):
        self._work = work

    def wait(self):
        log = logging.getLogger("epicycle")
        level = log.level
        try:
            return ChildOutcome(result=self._work(None))
        except Exception as error:
            return ChildOutcome(error=error)
        finally:
            log.setLevel(level)


@pytest.fixture
def refusal(launch, monkeypatch):
    """Returns what a sweep says that is refused before its first trial. It starts no process."""
    monkeypatch.setattr(rehearsal, "Child", InThisProcess)
    monkeypatch.setattr(tf_private, "has_started", lambda: False)
    return lambda *bindings: launch(*toy.BARE, *bindings, mode="sweep", expect=2).err


def ended(process, code=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == code and "Traceback" not in output, output
    return output


def trials(folder="run"):
    """As Optuna itself reads them."""
    storage = optuna.storages.JournalStorage(JournalFileBackend(f"{folder}/optuna.journal"))
    found = optuna.load_study(study_name="sweep", storage=storage).trials
    return [(each.params, each.state.name, each.value) for each in found]


def prune_early():
    study._TRIALS_BEFORE_PRUNING = 1


def test_a_sweep_that_is_killed_and_stopped_ends_as_an_unbroken_one(sweep, launch):
    same = (SPACE, *OFTEN, "Sweep.trials = 3", "Sweep.prune = True")
    output, draws = ended(sweep(*same, model_dir="unbroken", before=prune_early)), random.Random(0)
    for number, reached in ((signal.SIGKILL, 1), (signal.SIGTERM, 2)):
        process = sweep(*same, before=prune_early)
        wait_until(Path(f"run/trial-{reached:03}/run.json").exists, process)
        time.sleep(draws.uniform(0, 0.1))
        process.send_signal(number)
        ended(process, -number if number == signal.SIGKILL else 128 + number)
    ended(sweep(*same, before=prune_early))
    assert trials() == trials("unbroken")
    assert {state for _, state, _ in trials()} == {"COMPLETE", "PRUNED"}
    for number, (params, _, score) in enumerate(trials()):
        name = f"trial-{number:03}"
        scores = history("validation", f"run/{name}")
        assert scores == history("validation", f"unbroken/{name}")
        assert score == min(each["loss"] for _, each in scores)
        assert f"Toy.width = {params['Toy.width']}\n" in Path("run", name, "config.gin").read_text()
    pruned = next(each for each in comparison.gather("run")["runs"] if each["state"] == "pruned")
    assert "already stopped early" in launch(gin_file=None, model_dir=pruned["model_dir"]).out
    params, _, _ = min(trials(), key=lambda each: each[2])
    assert "".join(f"{name} = {value}\n" for name, value in sorted(params.items())) in output


def open_study(folder, **settings):
    Path(folder).mkdir(exist_ok=True)
    space = {"Solver.base_learning_rate": {"low": 1e-5, "high": 1.0, "log": True}}
    return study.Study(folder, Sweep(space, **settings), Objective("validation/loss", "min"), 0)


def test_a_study_that_is_opened_again_for_each_trial_proposes_and_prunes_alike():
    def take_a_trial(opened):
        trial = opened.add_trial()
        (score,) = trial.params.values()
        is_pruned = opened.should_prune(trial.number, {10: score})
        opened.record(trial.number, study.PRUNED if is_pruned else study.COMPLETE, score)

    unbroken = open_study("unbroken", prune=True)
    for _ in range(13):  # The sampler draws the first ten at random.
        take_a_trial(unbroken)
        take_a_trial(open_study("run", prune=True))
    assert trials() == trials("unbroken")
    states = [state for _, state, _ in trials()]
    assert states[:3] == ["COMPLETE"] * 3 and "PRUNED" in states


@gin.configurable
class Waits(controller.Hook):
    """Holds a trial at step 10 until the second trial has begun."""

    def __init__(self):
        super().__init__(at_steps=[10])

    def __call__(self, state):
        wait_until(Path("run/trial-001").exists)


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_two_processes_share_a_grid_and_take_up_a_dead_ones_trial(sweep, storage):
    same = ("Sweep.space = {'Toy.width': [2, 3], 'Experiment.seed': [0]}", *OFTEN)
    same += ("Sweep.sampler = 'grid'", f"Sweep.storage = {storage!r}")
    same += ("import tests.sweeps.test_sweeps", "Experiment.hooks = [@Waits()]")
    doomed = sweep(*same)
    wait_until(lambda: saved("run/trial-000"), doomed)
    doomed.kill()
    outputs = [ended(each) for each in [sweep(*same), sweep(*same)]]
    taken = [[n for n in range(2) if f"trial-{n:03}: " in each] for each in outputs]
    assert sorted(taken) == [[0], [1]]
    assert "Resuming from" in Path("run/trial-000/log.txt").read_text()
    runs = comparison.gather("run")["runs"]
    assert len({tuple(each["settings"].items()) for each in runs}) == 2


@pytest.mark.launches
def test_a_study_in_a_database_belongs_to_one_folder():
    open_study("run", storage="sqlite:///study.db")
    shutil.move("run", "moved")
    with pytest.raises(ConfigError, match="is another folder's"):
        open_study("run", storage="sqlite:///study.db")


@gin.configurable
class Fragile(toy.Toy):
    def __init__(self, breaks=False):
        super().__init__()
        self._breaks = breaks

    def build_losses(self, labels, outputs):
        assert not self._breaks or Path("mended").exists(), "a bug in the user's Task"
        return super().build_losses(labels, outputs)


def test_trials_that_diverge_or_fail_are_recorded(sweep):
    space = f"Sweep.space = {{{RATE}: [0.01, 1e38], 'Experiment.task': [@Fragile(), @a/Fragile()]}}"
    task = "import tests.sweeps.test_sweeps", "a/Fragile.breaks = True"
    output = ended(sweep(space, *task, "Sweep.sampler = 'grid'"))
    assert "Diverged. Training diverged" in output and "Failed. AssertionError" in output
    assert sorted(state for _, state, _ in trials()) == ["COMPLETE", "FAIL", "RUNNING", "RUNNING"]
    assert "Experiment.task = @Fragile()\nSolver.base_learning_rate = 0.01\n" in output
    Path("mended").touch()
    ended(sweep(space, *task, "Sweep.sampler = 'grid'"))
    assert sorted(state for _, state, _ in trials()) == ["COMPLETE", "COMPLETE", "FAIL", "FAIL"]


def test_a_trial_whose_process_keeps_dying_is_recorded_as_failed(sweep):
    dying = toy.stop_at(1, number=int(signal.SIGKILL))
    process = sweep("Sweep.space = {'Toy.width': [2]}", "Sweep.sampler = 'grid'", *dying)
    assert "Failed. Its process died." in ended(process, code=1)


def test_the_budget_may_grow_and_nothing_else_may_change(sweep, launch, refusal):
    ended(sweep(SPACE, "N = 1", "controller.sweeps.settings.Sweep.trials = %N"))
    assert "holds a sweep" in launch(expect=2).err
    before = contents("run/trial-000")
    ended(sweep(SPACE, "Sweep.trials = 3", "Experiment.max_run_secs = 0.01"), 75)
    ended(sweep(SPACE, "Sweep.trials = 2"))
    assert contents("run/trial-000") == before and steps(run="run/trial-001")[-1] == 30
    assert "[2, 8] -> [2, 9]" in refusal(SPACE.replace("8]", "9]"))
    assert "every_steps: unset -> 3" in refusal(SPACE, "EvalHook.every_steps = 3")
    assert "train_steps: 30 -> 40" in refusal(SPACE, "Experiment.train_steps = 40")


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ("{'WIDHT': [1]}", "no macro has that name"),
        ("{'Experiment.batch_size': [8, 0]}", "with Experiment.batch_size = 0"),
        ("{'Experiment.batch_size': {'low': 8.0, 'high': 64.0}}", "with Experiment.batch_size ="),
        ("{'Toy.width': [4, -4]}", "with Toy.width = -4"),
        ("{'Solver.warmup_steps': {'low': 1e2, 'high': 1e4}}", "with Solver.warmup_steps = 3251."),
        ("{'Solver.freeze': [['blocks'], ['nope']]}", "'nope' in Solver.freeze"),
        ("{'Experiment.num_virtual_cpus': [2, 3]}", "does not divide among 3"),
        (
            "{'Toy.width': [2]}\nExperiment.best_metric = 'validation/los_loss'",
            "evaluation reports",
        ),
        ("{'Experiment.best_mode': ['max']}", "may not vary"),
    ],
)
def test_a_value_that_no_trial_could_use_exits_2(refusal, space, words):
    assert words in refusal(f"Sweep.space = {space}") and not Path("run").exists()


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ("{'Solver.base_learning_rat': [1]}", "Did you mean base_learning_rate"),
        ("{'Toy.library': ['keras', 'torch']}", "with Toy.library = 'torch'"),
    ],
)
def test_our_errors_and_the_users_come_back_from_a_rehearsals_process(sweep, space, words):
    process = sweep(f"Sweep.space = {space}")
    assert process.wait() == 2 and words in process.output() and not Path("run").exists()


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("Sweep.space = None", "a dict from gin names"),
        ("Sweep.space = {'Toy.width': []}", "has no choices"),
        ("Sweep.space = {'Toy.width': 4}", "must be a list of choices"),
        ("Sweep.space = {'Toy.width': {'low': 4, 'high': 4}}", "empty range"),
        ("Sweep.space = {'Toy.width': {'low': 0, 'high': 4, 'log': True}}", "above 0"),
        ("Sweep.space = {'Toy.width': {'low': 0, 'high': 1}}", "Write 0.0 for a range"),
        ("Sweep.space = {'Toy.width': {'low': '1', 'high': 4}}", "needs numbers"),
        ("Sweep.sampler = 'grid'", "takes only lists"),
        ("Sweep.trails = 3", "Did you mean trials"),
    ],
)
def test_bad_settings(launch, binding, words):
    assert words in launch(SPACE, binding, mode="sweep", expect=2).err and not Path("run").exists()


def test_a_module_that_starts_threads_when_it_is_imported(sweep):
    Path("threaded.py").write_text("import tensorflow as tf\nTABLE = tf.ones(3) * 2\n")
    space = "WIDTHS = [2, 3]", "Sweep.space = {'Toy.width': %WIDTHS}", "Sweep.sampler = 'grid'"
    assert "2 complete" in ended(sweep("import threaded", *space))


def test_a_process_that_has_run_tensorflow_is_refused(launch, trained):
    trained(model_dir="first")
    assert "needs a new process" in launch(SPACE, mode="sweep", expect=2).err


def test_a_missing_extra_is_named(launch, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "pip install '.[sweep]'" in launch(SPACE, mode="sweep", expect=2).err


def test_other_modes_pass_over_a_sweep_and_its_password(launch):
    storage = "URL = 'postgresql://me:hunter2@db/x'", "Sweep.storage = %URL"
    assert not launch(*toy.BARE, SPACE, *storage).err
    assert rows() and not any(b"hunter2" in each for each in contents().values())


@pytest.mark.parametrize("rest", ["me:it's-hunter2@db", "hunter2@db", "db/x?password=hunter2"])
def test_a_password_is_dropped_wherever_a_databases_url_has_it(rest):
    assert "hunter2" not in secrets.without_credentials(f"postgresql://{rest}")


def test_compare_lists_the_best_first_with_only_what_differs(launch):
    cadence, rates = "SummaryHook.every_steps = 10", {"slow": 1e-4, "more/quick": 0.01}
    for name, rate in rates.items():
        launch(*toy.BARE, cadence, f"Solver.base_learning_rate = {rate}", model_dir=f"runs/{name}")
    launch(*toy.BARE, cadence, *toy.stop_at(5), model_dir="runs/stopped", mode="train", expect=143)
    Path("runs/future").mkdir()
    Path("runs/future/run.json").write_text('{"format": 99}')
    flags = {"mode": "compare", "model_dir": "runs", "gin_file": None}
    report = json.loads(launch(json=True, **flags).out)
    assert [each["name"] for each in report["runs"]] == ["more/quick", "slow", "stopped"]
    best, _, stopped = report["runs"]
    assert best["best_score"] == rows("validation", "runs/more/quick")[0]["metrics"]["loss"]
    assert (best["best_step"], stopped["state"], stopped["step"]) == (30, "interrupted", 5)
    assert best["settings"] == {
        "Experiment.hooks": "()",
        "Signal.at_steps": None,
        "Signal.number": None,
        "Solver.base_learning_rate": "0.01",
    }
    assert "Cannot read future" in launch(**flags).out
    assert "There is no run" in launch(**flags | {"model_dir": "nowhere"}, expect=2).err


def test_two_runs_part_at_a_summary_and_compare_needs_no_tensorflow(launch):
    cadences = "SummaryHook.every_steps = 5", "CheckpointHook.every_steps = 10"
    launch(*toy.BARE, *cadences, model_dir="runs/a")
    fork = {"fork_from": "runs/a", "checkpoint": 10, "gin_file": None}
    launch("Solver.base_learning_rate = 0.1", model_dir="runs/b", **fork)
    command = [sys.executable, "-X", "importtime", ROOT / "launch.py", "--mode=compare"]
    result = subprocess.run([*command, "--model_dir=runs"], capture_output=True, text=True)
    assert "first differ at the summary of step 15. They were the same at step 10." in result.stdout
    assert "tensorflow" not in result.stderr
