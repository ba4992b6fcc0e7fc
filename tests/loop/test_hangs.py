"""A stop ends a run whose input hangs, and a stall is reported."""

import functools
import json
import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from controller.policy.stillness import StallTimer
from tests import hanging, toy
from tests.helpers import assert_identical, history, saved, steps, tensors, wait_until

EVERY_TEN = "CheckpointHook.every_steps = 10", "SummaryHook.every_steps = 7"


def task(kind, split="train", after=150):
    settings = {"kind": kind, "split": split, "after": after}
    return (
        *toy.BARE,
        "import tests.hanging",
        "Experiment.task = @Hanging()",
        *(f"Hanging.{name} = {value!r}" for name, value in settings.items()),
    )


@pytest.fixture
def hung(spawn):
    def start(*bindings, before=hanging.shorten_waits, **flags):
        Path("hang").touch()
        Path("hanging").unlink(missing_ok=True)
        process = spawn("import tests.hanging", *bindings, before=before, **flags)
        wait_until(hanging.has_hung, process)
        return process

    return start


def status(launch):
    return json.loads(launch(mode="status", json="true", gin_file=None).out)


@pytest.mark.parametrize(
    ("kind", "set_ups"),
    [
        ("source", [hanging.on_one_thread]),
        ("plain", [hanging.shorten_waits, hanging.on_one_thread]),
        ("prefetching", [hanging.on_one_thread]),
        ("py_dataset", [hanging.on_one_thread]),
    ],
)
def test_a_stop_saves_the_last_step_and_the_run_resumes_exactly(hung, launch, kind, set_ups):
    bindings = *task(kind), *EVERY_TEN, "Experiment.train_steps = 60"
    bindings += "Toy.stochastic = True", "Toy.eval_splits = ()"
    for before in set_ups:
        process = hung(*bindings, before=before)
        wait_until(lambda: "no progress" in process.output(), process)  # noqa: B023
        reached = status(launch)["step"]
        process.terminate()
        assert process.wait(60) == 143, process.output()
        assert saved()[-1] == reached == tensors()["optimizer/iterations"] > 0
        bindings += (f"Hanging.after = {8 * reached * (kind in ('plain', 'prefetching')) + 60}",)
    Path("hang").unlink()
    launch(*bindings)
    launch(*bindings, model_dir="straight")
    assert_identical(tensors(), tensors("straight"))
    assert history() == history(run="straight")


@pytest.mark.parametrize(  # Batches of 1 are enough to be scored many to a call.
    ("kind", "size"), [("source", 1), ("prefetching", 1), ("py_dataset", 8)]
)
def test_a_stop_leaves_an_evaluation_that_hangs(hung, launch, kind, size):
    often = "EvalHook.every_steps = 3", f"Experiment.eval_batch_size = {size}"
    bindings = *task(kind, "validation", after=140), *often
    process = hung(*bindings, "CheckpointHook.at_steps = []", "CheckpointHook.keep_best = 0")
    process.terminate()
    assert process.wait(60) == 143, process.output()
    assert tensors()["step"] == saved()[-1] >= max(steps("validation"), default=3)
    Path("hang").unlink()
    launch(*bindings)
    assert steps("validation") == list(range(3, 31, 3))


READ_AHEAD_HANGS = (
    *toy.BARE,
    "import tests.hanging",
    "Experiment.task = @ReadAheadHangs()",
    "EvalHook.every_steps = 5",
    "CheckpointHook.at_steps = []",
)


@pytest.mark.parametrize(
    "binding", ["Experiment.num_virtual_cpus = 2", "ReadAheadHangs.caches = True"]
)
def test_a_stop_between_batches_does_not_wait_for_an_evaluations_read_ahead(spawn, binding):
    process = spawn(*READ_AHEAD_HANGS, binding, before=hanging.shorten_waits)
    assert process.wait(120) == 143 and saved() == [5], process.output()
    assert not steps("validation")


def test_nor_does_an_error(spawn):
    process = spawn(*READ_AHEAD_HANGS, "ReadAheadHangs.fails = True", before=hanging.shorten_waits)
    assert process.wait(120) == 1 and "ZeroDivisionError" in process.output()


def test_a_stop_saves_a_bad_step_whose_batch_cannot_be_read_again(spawn):
    bindings = "import tests.hanging", "Experiment.task = @HangsAtABadStep()"
    bindings += "Experiment.max_bad_steps = 1", "Experiment.train_steps = 8"
    process = spawn(*toy.BARE, *bindings, before=hanging.shorten_waits)
    wait_until(hanging.has_hung, process)
    process.terminate()
    assert process.wait(60) == 143 and saved() == [4], process.output()
    assert "Step 4 was taken back" in process.output()


def test_a_run_ends_though_its_read_ahead_hangs(hung):
    process = hung(*task("source", after=8 * 6 + 1), "Experiment.train_steps = 2")
    assert process.wait(60) == 0 and saved() == [2], process.output()


def test_max_run_secs_applies_to_a_first_loop_that_hangs(hung):
    process = hung(*task("py_dataset", after=24), "Experiment.max_run_secs = 1e-3")
    assert process.wait(60) == 75, process.output()


@pytest.mark.parametrize(
    ("binding", "code"), [("Experiment.max_run_secs = 1", 75), ("Experiment.stall_secs = 2", 1)]
)
def test_limits_apply_to_a_first_batch_that_hangs(hung, binding, code):
    process = hung(*task("plain", after=0), binding)
    assert process.wait(60) == code and not Path("run").exists(), process.output()


def test_a_signal_ends_a_launch_whose_first_batch_hangs(hung):
    process = hung(*task("plain", after=0))
    process.terminate()
    assert process.wait(60) == 143


def test_a_stall_is_in_the_log_and_in_status_until_the_run_moves(hung, launch):
    process = hung(*task("plain"))
    wait_until(lambda: Path("run/run.json").exists() and status(launch)["stall"], process)
    for text in (process.output(), launch(mode="status", gin_file=None).out):
        assert "no progress" in text and "at step 1" in text and " in hang\n" in text
    Path("hang").unlink()
    assert process.wait(60) == 0 and status(launch)["stall"] is None


def test_stall_secs_saves_and_exits_1_and_reading_the_way_back_is_progress(hung, spawn, launch):
    bindings = *task("plain"), "Experiment.stall_secs = 2", "Experiment.train_steps = 20"
    process = hung(*bindings)
    assert process.wait(60) == 1
    assert "past Experiment.stall_secs" in process.output() and "Traceback" not in process.output()
    report = status(launch)
    assert report["state"] == "failed" and saved() == [report["step"]] != [0]

    Path("hang").unlink()
    process = spawn(*bindings, "Hanging.read_secs = 0.025", before=hanging.shorten_waits)
    assert process.wait(120) == 0 and "batches again" in process.output(), process.output()


def test_a_step_that_hangs_half_taken_is_not_saved(hung, launch):
    process = hung(*toy.BARE, "Experiment.task = @HangsInTheStep()", *EVERY_TEN)
    process.terminate()
    assert process.wait(60) == 143 and saved() == [10]
    assert "resume from step 10" in process.output() and status(launch)["reason"] == "SIGTERM"


def test_stall_secs_ends_a_hook_that_hangs(hung):
    hook = "Experiment.hooks = [@HangsInAHook()]", "HangsInAHook.at_steps = [15]"
    process = hung(*toy.BARE, *hook, *EVERY_TEN, "Experiment.stall_secs = 2")
    assert process.wait(60) == 1 and saved() == [10] and "where hooks run" in process.output()


def test_slow_steps_and_long_pauses_raise_the_bar():
    still = StallTimer(0, 0, step=0, place="training")
    for now in range(1, 21):
        still.observe(now, cpu_secs=min(now, 15), step=0, place="training")
    assert (still.secs, still.idle_secs, still.stall_secs) == (20, 5, 30)
    still.observe(21, 15, step=1, place="training")
    assert (still.secs, still.idle_secs, still.stall_secs) == (0, 0, 200)
    still.observe(22, 15, step=2, place="training")
    assert still.stall_secs == 40
    still.observe(3600, 15, step=2, place="training")  # It was suspended.
    assert still.secs == 2


def test_under_nohup_a_hangup_changes_nothing(launch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        launch(*toy.BARE, *toy.stop_at(5, number=int(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved() == [30]


def _on_terminal(name):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    os.setsid()
    terminal = os.open(name, os.O_RDWR)  # Which makes it the controlling one.
    sys.stdout, sys.stderr = (os.fdopen(os.dup2(terminal, each), "w") for each in (1, 2))


def test_closing_the_terminal_saves_and_stops(spawn, launch):
    ours, theirs = pty.openpty()
    before = functools.partial(_on_terminal, os.ttyname(theirs))
    process = spawn(*toy.BARE, "Experiment.train_steps = 1e9", before=before)
    shown = b""
    while b"steps/s" not in shown or not steps():
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert process.wait(60) == 129
    report = status(launch)
    assert report["reason"] == "SIGHUP" and saved()[-1] == report["step"]
