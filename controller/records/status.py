"""Reports how a run stands. It reads the run's directory without TensorFlow."""

import collections
import itertools
import math
from collections.abc import Sequence

from controller.checkpoints import manifest
from controller.errors import ConfigError
from controller.records import journal, replays, timeline
from controller.records.journal import Journal, LaunchRecord
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, strict
from controller.records.ranking import claim
from controller.records.ranking.scores import Scores
from controller.types import Json

_CURVE_POINTS = 240


def gather(directory: str) -> dict[str, Json]:
    """Returns the report of --mode=status."""
    is_live = Journal.read(directory).is_live(directory)
    record = Journal.read(directory)  # Read again, in case the trainer has just finished.
    if not record.launches and not manifest.committed_steps(directory):
        raise ConfigError(f"There is no run in {directory}. Check --model_dir.")
    state, reason = state_of(record, is_live)
    scores = Scores(directory, record, record.objective)
    checkpoints = _checkpoints(directory, record, scores, is_live)
    usable = [checkpoint["step"] for checkpoint in checkpoints if not checkpoint["problem"]]
    best_step = next(iter(scores.rank(usable)), None)
    latest_step = max(usable, default=None)
    tested_step = latest_step if best_step is None else best_step
    plotted = _curves(directory, record, scores)
    return {
        "model_dir": directory,
        "state": state,
        "reason": reason,
        "stall": record.stall if is_live else None,
        "step": record.launches[-1].last_step if record.launches else max(usable, default=0),
        "train_steps": record.train_steps,
        "best_metric": record.objective.metric if record.objective else None,
        "best_step": best_step,
        "latest_step": latest_step,
        "checkpoints": checkpoints,
        "replays": list(replays.standing(directory, record)),
        "parent": record.parent,
        "bad_steps": [vars(bad_step) for bad_step in timeline.bad_steps(directory)],
        "changes": [
            {"step": start.step, "changes": list(start.changes)}
            for start in timeline.starts_with_changes(directory)
        ],
        "test_scores": _test_scores(directory, record, tested_step),
        "curves": plotted,
        "launches": len(record.launches),
        **_time_spent(record.launches),
        "input_wait_share": _input_wait_share(record.launches),
    }


def state_of(record: Journal, is_live: bool) -> tuple[str, str | None]:
    """Returns the run's state, and the reason for it if there is one."""
    if is_live:
        return journal.RUNNING, None
    if record.status == journal.RUNNING:
        return journal.INTERRUPTED, "the trainer was killed"
    return record.status or "unknown", record.reason


def _checkpoints(
    directory: str, record: Journal, scores: Scores, is_live: bool
) -> list[dict[str, Json]]:
    """Returns each checkpoint's scores, why it stays, and what is wrong with it."""
    checkpoints, problems = manifest.list_checkpoints(directory)
    if not is_live:
        problems |= manifest.without_manifest(directory)
    times = {checkpoint.step: checkpoint.time for checkpoint in checkpoints}
    unevaluated = scores.unevaluated(times) if claim.is_held(directory) else []
    if record.retention:
        reasons = scores.reasons(record.retention, times, unevaluated)
    else:
        reasons = {step: ["until the next launch"] for step in times}
    return [
        {
            "step": step,
            "scores": strict(scores.at(step)),
            "kept_for": reasons.get(step, []),
            "problem": problems.get(step),
        }
        for step in sorted([*times, *problems])
    ]


def _curves(directory: str, record: Journal, scores: Scores) -> dict[str, list[list[float]]]:
    """Returns the finite points of the training loss and of the objective, as [step, value]."""
    rows = curves.read(directory, TRAIN_SPLIT, record, at_most=_CURVE_POINTS)
    by_name = {"loss": {row.step: row.metrics.get("loss", math.nan) for row in rows}}
    if record.objective:
        by_name[record.objective.metric] = dict(scores.history)
    return {
        name: [[step, value] for step, value in curve.items() if math.isfinite(value)]
        for name, curve in by_name.items()
    }


def _test_scores(directory: str, record: Journal, step: int | None) -> dict[str, float | None]:
    """Returns the test scores of the checkpoint at `step`, if it has any."""
    scores: dict[str, float] = {}
    for split in record.test_splits:
        for row in curves.read(directory, split, record):
            if row.step == step and record.still_stands(row.step, row.launch):
                scores |= {f"{split}/{name}": value for name, value in row.metrics.items()}
    return strict(scores)


def _time_spent(launches: Sequence[LaunchRecord]) -> dict[str, Json]:
    """Adds up the launches' time by activity, and sets apart the steps that a restart redid."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for launch in launches:
        for activity, secs in launch.seconds.items():
            seconds[activity] += secs
    seconds["steps redone"] = 0.0
    steps_redone = 0
    resumed_from = math.inf  # The lowest step that any later launch went back to.
    for later, launch in itertools.pairwise(reversed(launches)):
        resumed_from = min(resumed_from, later.first_step)
        taken = launch.last_step - launch.first_step
        lost = int(min(taken, launch.last_step - resumed_from))
        if lost > 0:
            wasted = launch.seconds["training"] * lost / taken
            seconds["training"] -= wasted
            seconds["steps redone"] += wasted
            steps_redone += lost
    return {"seconds": dict(seconds), "steps_redone": steps_redone}


def _input_wait_share(launches: Sequence[LaunchRecord]) -> float | None:
    """Returns the share of the training time that was a wait for batches.

    It is that of the last launch that trained, whose pipeline is the one to judge.
    """
    for launch in reversed(launches):
        if launch.input_wait_secs is not None and launch.last_step > launch.first_step:
            return min(launch.input_wait_secs / (launch.seconds["training"] or math.inf), 1.0)
    return None
