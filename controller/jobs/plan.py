"""Says what a run will do, by putting its steps through the real cadences and retention."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any

import gin

from controller.checkpoints import manifest
from controller.experiment import Experiment
from controller.loop.controller import Controller
from controller.policy import durations
from controller.policy.firings import Firings
from controller.policy.retention import Retention
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores

_log = logging.getLogger("epicycle")
# A longer list gives this many from each end, beside its full count.
_LISTED = 500


def plan(experiment: Experiment, directory: str) -> dict[str, Any]:
    steps_per_loop = gin.get_bindings(Controller).get("steps_per_loop", 1)
    experiment.scale.steps(durations.checked("Controller.steps_per_loop", steps_per_loop))
    experiment.hooks.count_steps(experiment.scale)
    checkpoints, problems = manifest.list_checkpoints(directory)
    for step, problem in (problems | manifest.without_manifest(directory)).items():
        _log.warning("Passing over ckpt-%d: %s.", step, problem)
    existing = {each.step: each.time for each in checkpoints}
    after, last, hooks = max(existing, default=-1), experiment.train_steps, experiment.hooks
    firings = {name: Firings(hooks.cadences[name], after, last) for name in hooks.other_names}
    at_the_end = {hooks.summary_name: max(after, 0), hooks.checkpoint_name: after}
    at_the_end |= {hooks.evaluation_name: after} if experiment.eval_splits else {}
    for name, first in at_the_end.items():
        cadence = hooks.cadences[name]
        with_last = dataclasses.replace(cadence, at_steps=tuple(sorted({*cadence.at_steps, last})))
        firings[name] = Firings(with_last, first, last)
    record = Journal.read(directory)
    scores = Scores(directory, record, experiment.objective)
    saves, retention = firings[hooks.checkpoint_name], hooks.checkpoint.retention
    return {
        "model_dir": directory,
        "start_step": max(after, 0),
        "train_steps": last,
        "milestones": experiment.solver.milestones(),
        "steps_per_epoch": float(experiment.epoch.if_known or 0) or None,
        "training": list(_ways_of_training(experiment)),
        "events": {
            name: {"cadence": str(cadence), "count": len(each), "steps": _ends(each)}
            for name, cadence in hooks.cadences.items()
            if (each := firings.get(name)) is not None
        },
        "remaining": _remaining(saves, retention, existing, scores),
        "notes": list(_notes(experiment, record)),
    }


def _ends(firings: Firings) -> list[int]:
    return sorted({*firings[:_LISTED], *firings[-_LISTED:]})


def _remaining(
    saves: Firings, retention: Retention, existing: dict[int, float], scores: Scores
) -> dict[str, Any]:
    """Runs retention on the two ends of the run, and counts what it would keep between them."""
    steps, period = set(_ends(saves)), retention.keep_every_steps
    num_newest = min(retention.max_to_keep or len(saves), len(saves))
    num_older, count = len(saves) - num_newest, num_newest
    last_older = saves[num_older - 1] if num_older else saves.after
    if period:
        # Each listed step needs the first save of its period beside it, or would pass for that.
        periods = {*(step // period for step in steps), *range(_LISTED)}
        periods |= {*range(saves.last // period - _LISTED, saves.last // period)}
        steps |= set(filter(None, (saves.first_from(math.ceil(n * period)) for n in periods)))
        next_multiple = math.ceil((max(saves.after, 0) // period + 1) * period)
        count += saves.count_periods(period, next_multiple, last_older)
    # Of a sample, only those among the run's true newest are kept for being new.
    limit = sum(step > last_older for step in steps) if num_older else retention.max_to_keep
    on_sample = dataclasses.replace(retention, keep_every_secs=None, max_to_keep=limit)
    reasons = scores.reasons(on_sample, {**existing, **dict.fromkeys(steps, 0.0)})
    kept = {step: why for step, why in reasons.items() if why}
    return {
        "count": count + sum(step in existing for step in kept),
        "checkpoints": [{"step": step, "kept_for": why} for step, why in kept.items()],
    }


def _ways_of_training(experiment: Experiment) -> Iterator[str]:
    solver = experiment.solver
    if solver.freeze:
        until = "throughout" if solver.unfreeze_at is None else "until the unfreeze"
        yield f"Frozen {until}: {', '.join(solver.freeze)}."
    if solver.ema_decay:
        yield f"Scores and exports are of the weights' moving average, of decay {solver.ema_decay}."
    if experiment.test_splits:
        yield f"Scored at the end, on the best checkpoint: {', '.join(experiment.test_splits)}."


def _notes(experiment: Experiment, record: Journal) -> Iterator[str]:
    if record.stop:
        yield f"Scores: none of this happens while its early stop holds: {record.stop.reason}."
    task = experiment.task
    if losses := ", ".join(task.solver.losses.configured_beyond(task.loss_keys or ())):
        verdict = "must" if task.loss_keys is None else "does not, but must,"
        yield f"Losses: to train, {type(task).__name__} {verdict} produce {losses}."
    hooks = experiment.hooks
    for name, cadence in hooks.cadences.items():
        if secs := cadence.every_secs:
            yield f"Clock: {name} also fires every {secs:g} s."
    retention, evaluation = hooks.checkpoint.retention, hooks.evaluation
    if retention.keep_every_secs:
        yield f"Clock: one more checkpoint stays for every {retention.keep_every_secs:g} s."
    if evaluation.throttle_secs or evaluation.max_time_share:
        yield "Clock: throttling may skip any evaluation but the last."
    if experiment.max_run_secs:
        yield f"Clock: each launch saves and stops after {experiment.max_run_secs:g} s."
    if experiment.objective and retention.keep_best:
        yield (
            f"Scores: the best {retention.keep_best} by {experiment.objective.metric} also "
            "remain. A new best is saved on any step, and counts among the newest."
        )
    if patience := hooks.plateau.patience:
        factor = hooks.plateau.factor
        yield f"Scores: {patience} evaluations without a gain multiply the rate by {factor:g}."
    if patience := hooks.stopping.patience:
        yield f"Scores: the run ends after {patience} evaluations without a gain."
