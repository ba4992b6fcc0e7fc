"""Says what a run will do, by putting its steps through the real cadences and retention."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from fractions import Fraction

import gin

from controller.checkpoints import manifest
from controller.experiment import Experiment
from controller.loop.controller import Controller
from controller.policy import durations
from controller.policy.firings import Firings
from controller.policy.retention import Retention
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.types import Json

_log = logging.getLogger("epicycle")

# A longer list of steps gives this many from each end, beside its full count.
_LISTED = 500


def plan(experiment: Experiment, directory: str) -> dict[str, Json]:
    """Returns a report of what training in `directory` would do. It writes nothing."""
    # The result is not needed, but a setting that training would refuse is refused here too.
    steps_per_loop = gin.get_bindings(Controller).get("steps_per_loop", 1)
    experiment.scale.steps(durations.checked("Controller.steps_per_loop", steps_per_loop))
    hooks = experiment.hooks
    hooks.count_steps(experiment.scale)

    existing = _existing_checkpoints(directory)
    newest = max(existing, default=-1)
    train_steps = experiment.train_steps
    firings = _firings(experiment, after=newest, last=train_steps)
    record = Journal.read(directory)
    scores = Scores(directory, record, experiment.objective)
    saves = firings[hooks.checkpoint_name]
    return {
        "model_dir": directory,
        "start_step": max(newest, 0),
        "train_steps": train_steps,
        "milestones": experiment.solver.milestones(),
        "steps_per_epoch": float(experiment.epoch.if_known or 0) or None,
        "training": list(_ways_of_training(experiment)),
        "events": {
            name: {
                "cadence": str(cadence),
                "count": len(firings[name]),
                "steps": _ends(firings[name]),
            }
            for name, cadence in hooks.cadences.items()
            if name in firings
        },
        "remaining": _remaining(saves, hooks.checkpoint.retention, existing, scores),
        "notes": list(_notes(experiment, record)),
    }


def _existing_checkpoints(directory: str) -> dict[int, float]:
    """Returns the time at which each usable checkpoint was saved, by step."""
    checkpoints, problems = manifest.list_checkpoints(directory)
    for step, problem in (problems | manifest.without_manifest(directory)).items():
        _log.warning("Passing over ckpt-%d: %s.", step, problem)
    return {checkpoint.step: checkpoint.time for checkpoint in checkpoints}


def _firings(experiment: Experiment, *, after: int, last: int) -> dict[str, Firings]:
    """Returns the steps on which each hook will fire, by its name."""
    hooks = experiment.hooks
    firings = {name: Firings(hooks.cadences[name], after, last) for name in hooks.other_names}

    def with_last_step(name: str, after: int) -> Firings:
        cadence = hooks.cadences[name]
        at_steps = tuple(sorted({*cadence.at_steps, last}))
        return Firings(dataclasses.replace(cadence, at_steps=at_steps), after, last)

    # The built-in hooks also fire at the end. Step 0 has nothing to summarise.
    firings[hooks.summary_name] = with_last_step(hooks.summary_name, max(after, 0))
    firings[hooks.checkpoint_name] = with_last_step(hooks.checkpoint_name, after)
    if experiment.eval_splits:
        firings[hooks.evaluation_name] = with_last_step(hooks.evaluation_name, after)
    return firings


def _ends(firings: Firings) -> list[int]:
    return sorted({*firings[:_LISTED], *firings[-_LISTED:]})


def _remaining(
    saves: Firings, retention: Retention, existing: dict[int, float], scores: Scores
) -> dict[str, Json]:
    """Runs retention on the two ends of the run, and counts what it would keep between them."""
    sample = set(_ends(saves))
    num_newest = min(retention.max_to_keep or len(saves), len(saves))
    num_older = len(saves) - num_newest
    last_older = saves[num_older - 1] if num_older else saves.after
    count = num_newest
    if period := retention.keep_every_steps:
        sample |= _first_saves_of_periods(saves, period, sample)
        next_multiple = math.ceil((max(saves.after, 0) // period + 1) * period)
        count += saves.count_periods(period, next_multiple, last_older)
    # Of a sample, only those among the run's true newest are kept for being new.
    limit = sum(step > last_older for step in sample) if num_older else retention.max_to_keep
    on_sample = dataclasses.replace(retention, keep_every_secs=None, max_to_keep=limit)
    reasons = scores.reasons(on_sample, {**existing, **dict.fromkeys(sample, 0.0)})
    kept = {step: why for step, why in reasons.items() if why}
    return {
        "count": count + sum(step in existing for step in kept),
        "checkpoints": [{"step": step, "kept_for": why} for step, why in kept.items()],
    }


def _first_saves_of_periods(saves: Firings, period: int | Fraction, listed: set[int]) -> set[int]:
    """Returns the first save of the periods at each end of the run, and of each listed step's.

    A listed step needs the first save of its period beside it, or it would pass for that.
    """
    last_period = saves.last // period
    numbers = {step // period for step in listed}
    numbers.update(range(_LISTED))
    numbers.update(range(last_period - _LISTED, last_period))
    firsts = (saves.first_from(math.ceil(number * period)) for number in numbers)
    return {step for step in firsts if step}


def _ways_of_training(experiment: Experiment) -> Iterator[str]:
    """Yields a sentence for each of freezing, the moving average and the test splits."""
    solver = experiment.solver
    if solver.freeze:
        until = "throughout" if solver.unfreeze_at is None else "until the unfreeze"
        yield f"Frozen {until}: {', '.join(solver.freeze)}."
    if solver.ema_decay:
        yield f"Scores and exports are of the weights' moving average, of decay {solver.ema_decay}."
    if experiment.test_splits:
        yield f"Scored at the end, on the best checkpoint: {', '.join(experiment.test_splits)}."


def _notes(experiment: Experiment, record: Journal) -> Iterator[str]:
    """Yields what a plan cannot know, since it depends on scores, losses or the clock."""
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
    retention = hooks.checkpoint.retention
    if retention.keep_every_secs:
        yield f"Clock: one more checkpoint stays for every {retention.keep_every_secs:g} s."
    if hooks.evaluation.throttle_secs or hooks.evaluation.max_time_share:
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
