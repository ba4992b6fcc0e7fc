"""`--mode=diff`: the cause and the first step of each difference, and how far it replays."""

import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import gin
import pytest

import controller
from controller.cli import diff_report
from controller.engine.training import op_threads
from controller.errors import ConfigError, Terminated
from controller.jobs.diff import processes
from tests.fitting import by_us, network, table
from tests.jobs.asking.planted import EDITED_ROW, questioned, report

DROPOUT = {"dropout_seed": 1}


@gin.configurable
class HalveTheRate(controller.Hook):
    def __call__(self, state):
        state.set_rate_multiplier(0.5)


def halving_at(step):
    return "Experiment.hooks = [@HalveTheRate()]", f"HalveTheRate.at_steps = {step}"


def base(*bindings, **options):
    return questioned(*bindings, **DROPOUT | options)


class Planted(NamedTuple):
    """A difference, and what `diff` must say of it.

    Attributes:
      subject: Something that the records must show to differ.
      shared: The bindings that both runs have.
      threads: The other run's, if it needs a process of its own.
    """

    other: tuple[str, ...]
    step: int
    kind: str | None
    layer: int | None
    subject: str
    words: str = ""
    shared: tuple[str, ...] = ()
    threads: int | None = None


WIDE = (
    "Experiment.batch_size = 8192",
    "Experiment.train_steps = 2",
    "Solver.base_learning_rate = 1.0",
)
MODEL = "the model or the loss"
DIFFERENCES = {
    "a seed": Planted(base("Experiment.seed = 1"), 0, "weights", 0, "Experiment.seed"),
    "one row": Planted(
        base(edited_row=EDITED_ROW),
        7,
        "batch",
        None,
        "the labels of the 'train' split",
        words=f"The labels differ in 1 example (example {EDITED_ROW}).",
    ),
    "a dropout's seed": Planted(base(dropout_seed=2), 1, "draws", 2, "Questioned.dropout_seed"),
    "a rate from step 14": Planted(
        base(*halving_at(13)), 14, "rate", None, "the hook HalveTheRate"
    ),
    "an edited layer": Planted(base(edits={1: {"activation": "elu"}}), 1, "outputs", 1, MODEL),
    "the loss": Planted(base(loss_scale=1.01), 1, "gradients", 3, MODEL),
    "a weight decay": Planted(
        base("Solver.weight_decay = 0.01"), 1, "update", 0, "Solver.weight_decay"
    ),
    # Which part of the step first rounds otherwise depends on the processor.
    "the thread count": Planted(
        base(),
        1,
        None,
        None,
        "threads",
        words="as small as rounding",
        shared=WIDE,
        threads=1 if op_threads.count() > 1 else 4,
    ),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_it_names_the_cause_and_the_first_step(name, trained, launch, spawn):
    planted = DIFFERENCES[name]
    if planted.threads:
        environment = {"TF_NUM_INTRAOP_THREADS": str(planted.threads)}
        assert (
            spawn(*planted.other, *planted.shared, model_dir="other", env=environment).wait() == 0
        )
    else:
        launch(*planted.other, *planted.shared, model_dir="other")
    trained(*base(*planted.shared))
    found = report(launch, "diff", other="other")
    cause = found["cause"]
    assert found["first_step"] == planted.step, found
    assert cause["is_rounding"] == (planted.kind is None), found
    if planted.kind:
        assert cause["kind"] == planted.kind
        assert cause["layer"] == (
            None if planted.layer is None else f"model/layers/{planted.layer}"
        )
    assert planted.subject in [each["subject"] for each in found["differences"]]
    assert planted.words in diff_report.render(found)
    assert found["is_proven"]


def test_a_signal_to_this_process_alone_ends_the_other(monkeypatch):
    program = "import os, time; os.kill(os.getppid(), 15); time.sleep(30)"
    monkeypatch.setattr(processes, "_PROGRAM", program)
    began = time.monotonic()
    with pytest.raises(Terminated):
        processes._ask_new_process(b"", dict(os.environ))
    assert time.monotonic() - began < 20


def test_each_call_of_fit_is_inspected_and_compared_by_its_own_steps():
    x, y = table()
    edited = y.copy()
    edited[9] = (y[9] + 1) % 3

    def calls(model_dir, *labels):
        model = network()
        options = {"batch_size": 8, "shuffle": False, "verbose": 0, "model_dir": model_dir}
        return [by_us(model, x, each, **options).run for each in labels]

    first, second = calls("run", y, y)
    other_first, other_second = calls("other", edited, y)
    assert list(second.inspect().index.unique("step")) == [4, 5, 6]
    found = first.diff(other_first)
    assert (found["first_step"], found["cause"]["examples"]) == (2, ["example 9"])
    assert found["this"]["last_step"] == 3
    assert [each["subject"] for each in found["differences"]] == ["the labels of the 'train' split"]
    (reason,) = second.diff(other_second)["not_replayable"].values()
    assert "an earlier call" in reason


def test_long_runs_are_replayed_only_from_their_nearest_checkpoints(launch):
    cadences = (
        "Experiment.train_steps = 100_000",
        "SummaryHook.at_steps = 99_100",
        "SummaryHook.every_steps = 1000",
        "CheckpointHook.every_steps = 49_000",
        "CheckpointHook.max_to_keep = None",
    )
    tiny = questioned(*cadences, "Experiment.jit_compile = True", depth=0)
    launch(*tiny)
    launch(*tiny, *halving_at(99_020), model_dir="other")
    found = controller.Run("run").diff("other")
    assert (found["first_step"], found["cause"]["kind"]) == (99_021, "rate")
    stretches = [(each["first"], each["last"]) for each in found["replayed"]]
    assert stretches == [(98_000, 99_100), (98_000, 99_100), (99_000, 99_021)]


def test_runs_with_the_same_digests_are_not_replayed(trained, launch):
    trained(*base())
    shutil.copytree("run", "other")
    out = launch(mode="diff", gin_file=None, other="other").out
    assert "the same, bit for bit, up to step 20" in out and "Replaying" not in out


def test_a_run_whose_code_is_gone_is_compared_by_its_records(trained, launch):
    trained(*base())
    trained(*questioned(), model_dir="other")
    timeline = Path("run/timeline.jsonl")
    timeline.write_text(timeline.read_text().replace("@Questioned", "@SinceDeleted"))
    out = launch(mode="diff", gin_file=None, other="other").out
    assert "run cannot be replayed today" in out and "The weights differ by step 10" in out
    assert "Questioned.dropout_seed: 1 | None" in out


def test_bad_input_gets_a_short_message(trained, launch):
    trained(*base())
    trained(model_dir="toy")
    for other, message in [
        ("toy", "unrelated models"),
        (".", "Check --other"),
        (None, "needs --other"),
    ]:
        error = launch(mode="diff", gin_file=None, other=other, expect=2).err
        assert message in error and error.count("\n") == 1
    with pytest.raises(ConfigError, match="needs a Run"):
        controller.Run("run").diff(None)
