"""`--mode=diff`: the cause and the first step of each difference, and how far it replays."""

import shutil
from pathlib import Path

import gin
import pytest

import controller
from controller.engine.training import op_threads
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


# By name: the other run, then the first step, the cause, its layer, and a subject on record.
DIFFERENCES = {
    "a seed": (base("Experiment.seed = 1"), 0, "weights", 0, "Experiment.seed"),
    "a dropout's seed": (base(dropout_seed=2), 1, "draws", 2, "Questioned.dropout_seed"),
    "a rate from step 14": (base(*halving_at(13)), 14, "rate", None, "the hook HalveTheRate"),
    "an edited layer": (
        base(edits={1: {"activation": "elu"}}),
        1,
        "outputs",
        1,
        "the model or the loss",
    ),
    "the loss": (base(loss_scale=1.01), 1, "gradients", 3, "the model or the loss"),
    "a weight decay": (base("Solver.weight_decay = 0.01"), 1, "update", 0, "Solver.weight_decay"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_it_names_the_cause_and_the_first_step(name, trained, launch):
    bindings, step, kind, layer, subject = DIFFERENCES[name]
    trained(*base())
    launch(*bindings, model_dir="other")
    found = report(launch, "diff", other="other")
    cause = found["cause"]
    assert (found["first_step"], cause["kind"], cause["is_rounding"]) == (step, kind, False), found
    assert cause["layer"] == (None if layer is None else f"model/layers/{layer}")
    assert subject in [each["subject"] for each in found["differences"]]
    assert found["is_proven"]


def test_it_names_one_edited_row(trained, launch):
    trained(*base())
    launch(*base(edited_row=EDITED_ROW), model_dir="other")
    out = launch(mode="diff", gin_file=None, other="other").out
    assert f"The labels differ in 1 example (example {EDITED_ROW})." in out
    assert "the labels of the 'train' split" in out
    assert "The weights part at step 7." in out
    blamed = report(launch, "blame", checkpoint=7)["examples"]  # It lists that step's batch.
    assert f"example {EDITED_ROW}" in [each["name"] for each in blamed]


def test_another_thread_count_is_rounding(launch, spawn):
    wide = questioned(
        "Experiment.batch_size = 8192",
        "Experiment.train_steps = 2",
        "Solver.base_learning_rate = 1.0",
    )
    threads = 1 if op_threads.count() > 1 else 4
    process = spawn(*wide, model_dir="other", env={"TF_NUM_INTRAOP_THREADS": str(threads)})
    assert process.wait() == 0
    launch(*wide)
    found = report(launch, "diff", other="other")
    assert found["not_replayable"] == {}
    assert (found["first_step"], found["cause"]["is_rounding"]) == (1, True), found
    (difference,) = found["differences"]
    assert (difference["subject"], difference["other"]) == ("threads", str(threads))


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
