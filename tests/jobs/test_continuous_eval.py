"""A trainer and an evaluator in separate processes."""

import json
from pathlib import Path

from controller.records.ranking import claim
from tests import toy
from tests.helpers import contents, events, flip_a_byte, rows, saved, steps, wait_until

EVERY_10 = "CheckpointHook.every_steps = 10"


def test_a_slow_evaluator_that_is_killed_half_way_scores_every_checkpoint(launch, spawn):
    evaluator = spawn(mode="continuous_eval", gin_file=None)
    wait_until(Path("run/evaluator.json").exists, evaluator)
    trainer = spawn(
        *toy.BARE,
        *toy.scripted([0, 5, 4, 1, 3]),
        "Scripted.eval_secs = 0.3",
        "Experiment.hooks = [@Sleep()]",
        "Sleep.secs = 0.1",
        "Sleep.every_steps = 1",
        "Experiment.train_steps = 10",
        "CheckpointHook.every_steps = 1",
        "CheckpointHook.max_to_keep = 2",
        mode="train",
    )
    wait_until(lambda: len(steps("validation")) >= 5, evaluator)
    evaluator.kill()
    evaluator.wait()
    assert trainer.wait() == 0
    launch(mode="continuous_eval", gin_file=None)
    assert steps("validation") == events("score", "validation") == list(range(1, 11))
    launch(mode="train", gin_file=None)
    assert saved() == [3, 9, 10]


def test_its_scores_stop_the_trainer(launch, spawn):
    settings = (
        *toy.scripted([1]),
        "Experiment.train_steps = 1e9",
        "CheckpointHook.every_steps = 500",
        "EarlyStoppingHook.patience = 2",
    )
    evaluator = spawn(*toy.BARE, *settings, mode="continuous_eval")
    wait_until(Path("run/evaluator.json").exists, evaluator)
    assert "Stopped early" in launch(*toy.BARE, *settings, mode="train").out
    assert evaluator.wait() == 0
    assert steps("validation")[-1] == saved()[-1]
    assert steps("validation")[0] in saved()


def test_it_changes_none_of_the_trainers_files(launch, trained):
    trained(*toy.BARE, EVERY_10, mode="train")
    before = contents()
    launch(mode="continuous_eval", gin_file=None)
    assert before.items() <= contents().items()
    launch(*toy.BARE, EVERY_10, "EvalHook.every_steps = 10", model_dir="alone")
    assert [row["metrics"] for row in rows("validation")] == [
        row["metrics"] for row in rows("validation", "alone")
    ]


def test_a_claim_is_bounded_and_expires(launch):
    settings = (
        "CheckpointHook.every_steps = 5",
        "CheckpointHook.max_to_keep = 1",
        "CheckpointHook.keep_unevaluated = 3",
    )
    Path("run").mkdir()
    claim.renew("run")
    launch(*toy.BARE, *settings, mode="train")
    assert saved() == [5, 10, 15, 30]
    Path("run/evaluator.json").write_text('{"expires": 0}')
    launch(*toy.BARE, *settings, mode="train")
    assert saved() == [30]


def test_it_gives_up_after_its_timeout(launch):
    launch(*toy.BARE, *toy.stop_at(5), mode="train", expect=143)
    result = launch(*toy.BARE, "EvalHook.continuous_timeout_secs = 0.1", mode="continuous_eval")
    assert "No new checkpoint" in result.out and steps("validation") == [5]


def test_a_score_counts_only_for_the_checkpoint_that_earned_it(launch, trained):
    def scores():
        report = json.loads(launch(mode="status", json=True).out)
        return {
            each["step"]: each["scores"].get("validation/loss") for each in report["checkpoints"]
        }

    trained(*toy.BARE, EVERY_10, mode="train")
    launch(*toy.BARE, mode="continuous_eval")
    before = scores()
    flip_a_byte("run/ckpt-30.index")
    launch(*toy.BARE, EVERY_10, "Solver.base_learning_rate = 0.5", mode="train")
    assert scores() == {**before, 30: None}
    launch(*toy.BARE, mode="continuous_eval")
    assert steps("validation") == events("loss", "validation") == [10, 20, 30]
    assert scores()[30] not in (None, before[30])


def test_it_does_not_wait_for_ever_for_a_trainer_if_told_so(launch):
    timeout = "EvalHook.continuous_timeout_secs = 0.1"
    assert (
        "Check --model_dir" in launch(timeout, mode="continuous_eval", gin_file=None, expect=2).err
    )
    assert not Path("run/evaluator.json").exists()


def test_it_names_checkpoints_that_earlier_evaluations_skipped(launch):
    launch(*toy.BARE, EVERY_10, "EvalHook.every_steps = 20")
    assert "can score them: 10." in launch(*toy.BARE, mode="continuous_eval").out
