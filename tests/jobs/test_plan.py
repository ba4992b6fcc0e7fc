import functools
import json
import random
from pathlib import Path

import gin
import pytest

import controller
from controller.jobs import plan as planning
from tests import toy
from tests.helpers import saved, steps
from tests.loop.test_controller import World


def random_settings(draws, most_steps):
    settings = [f"Experiment.train_steps = {draws.randint(12, most_steps)}"]
    for hook in ("CheckpointHook", "SummaryHook", "EvalHook", "Diary"):
        settings.append(f"{hook}.every_steps = {draws.choice([None, *range(1, 12)])}")
        settings.append(f"{hook}.at_steps = {draws.sample(range(most_steps), draws.randint(0, 3))}")
    return [
        *settings,
        "Experiment.hooks = [@Diary()]",
        f"Controller.steps_per_loop = {draws.randint(1, 20)}",
        f"CheckpointHook.max_to_keep = {draws.choice([None, 1, 2, 5, 30])}",
        f"CheckpointHook.keep_every_steps = {draws.choice([None, *range(2, 25, 3)])}",
        "CheckpointHook.keep_best = 0",
    ]


def plan(launch, *settings, **flags):
    return json.loads(launch(*settings, mode="plan", json=True, **flags).out)


def train_without_a_task(*settings):
    """Runs the Controller with these settings on a trainer that traces nothing."""
    gin.clear_config()
    gin.parse_config(settings)
    hooks = controller.CheckpointHook(), controller.SummaryHook(), controller.EvalHook()
    World().run(gin.query_parameter("Experiment.train_steps"), *hooks, toy.Diary())


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_is_what_happens(launch, seed):
    settings = random_settings(random.Random(seed), 60)
    train = functools.partial(launch, *toy.BARE) if seed < 2 else train_without_a_task
    if seed % 2:
        train(*settings, "Experiment.train_steps = 11")
    planned = plan(launch, *settings)
    assert Path("run").exists() == bool(seed % 2)
    train(*settings)
    diary = json.loads(Path("run/diary.json").read_text())
    happened = {
        "SummaryHook": steps(),
        "Diary": diary["calls"],
        "CheckpointHook": diary["checkpoints"],
        "EvalHook": steps("validation"),
    }
    for name, fired in happened.items():
        fired = [step for step in fired if step > 11 or not seed % 2]
        assert (planned["events"][name]["steps"], planned["events"][name]["count"]) == (
            fired,
            len(fired),
        )
    report = json.loads(launch(mode="status", json=True).out)
    assert planned["remaining"] == {
        "count": len(saved()),
        "checkpoints": [
            {"step": c["step"], "kept_for": c["kept_for"]} for c in report["checkpoints"]
        ],
    }


def test_an_abridged_plan_agrees_with_the_full_one(launch, monkeypatch):
    for seed in range(60):
        settings = random_settings(random.Random(seed), 400)
        monkeypatch.setattr(planning, "_LISTED", 500)
        full = plan(launch, *settings)["remaining"]
        monkeypatch.setattr(planning, "_LISTED", 4)
        short = plan(launch, *settings)["remaining"]
        assert short["count"] == full["count"] == len(full["checkpoints"]), settings
        assert all(each in full["checkpoints"] for each in short["checkpoints"]), settings
        assert short["checkpoints"][-3:] == full["checkpoints"][-3:], settings


def test_a_billion_steps_make_a_short_plan_and_read_no_data(launch, monkeypatch):
    monkeypatch.delattr(toy, "examples")
    text = launch(
        "Experiment.train_steps = 1e9",
        "Experiment.seed = 0",
        "CheckpointHook.every_steps = 3",
        "CheckpointHook.keep_every_steps = 1000",
        "EvalHook.every_secs = 600",
        mode="plan",
    ).out
    assert text.count("\n") < 50
    assert "333,333,334 times: 3, 6, 9, 12, ..." in text and "remain: 1,000,004" in text
    assert "Clock: EvalHook also fires every 600 s" in text and "Scores: the best 1" in text
    assert "CheckpointHook.every_steps = 3" in text and "Experiment.seed" not in text
