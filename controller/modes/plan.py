"""Says what a run will do, by putting its steps through the real cadences and retention."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import gin

from controller.checkpoints import manifest
from controller.experiment import Experiment
from controller.hooks.base import BuiltinHook
from controller.hooks.checkpoint import CheckpointHook
from controller.hooks.dispatch import cadence_of
from controller.hooks.early_stopping import EarlyStoppingHook
from controller.hooks.evaluation import EvalHook
from controller.hooks.summary import SummaryHook
from controller.policy.cadence import Cadence
from controller.policy.retention import Retention
from controller.records.journal import Journal
from controller.records.scores import Scores
from controller.support import checks

# A longer list gives this many from each end, beside its full count.
_LISTED = 500


@dataclasses.dataclass(frozen=True)
class _Firings:
    """The steps of a cadence in (after, last], never enumerated in full."""

    cadence: Cadence
    after: int
    last: int

    def walk(self, after: int) -> Iterator[int]:
        step = self.cadence.next_after(max(after, self.after))
        while step is not None and step <= self.last:
            yield step
            step = self.cadence.next_after(step)

    def count(self, after: int, up_to: int) -> int:
        after, every = max(after, self.after), self.cadence.every_steps
        named = [step for step in self.cadence.at_steps if after < step <= up_to]
        if not every or up_to <= after:
            return len(named)
        periodic = up_to // every - max(after, 0) // every
        return periodic + sum(step == 0 or step % every != 0 for step in named)

    def before_the_last(self, count: int) -> int:
        """The highest step that has at least `count` firings after it, by bisection."""
        low, high = self.after, self.last
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high) if self.count(middle, self.last) >= count else (low, middle - 1)
            )
        return low

    def ends(self) -> list[int]:
        head = [step for step, _ in zip(self.walk(self.after), range(_LISTED), strict=False)]
        return sorted({*head, *self.walk(self.before_the_last(_LISTED))})


def plan(experiment: Experiment, directory: str) -> dict[str, Any]:
    checks.integer(
        "Controller.steps_per_loop", gin.get_bindings("Controller").get("steps_per_loop", 1)
    )
    existing = {each.step: each.time for each in manifest.list_checkpoints(directory)[0]}
    after, last = max(existing, default=-1), experiment.train_steps
    firings = {}
    for name, hook in experiment.hooks.by_name.items():
        cadence = cadence_of(hook)
        if isinstance(hook, EvalHook) and not experiment.eval_splits:
            continue
        if isinstance(hook, SummaryHook | CheckpointHook | EvalHook):
            first = max(after, 0) if isinstance(hook, SummaryHook) else after
            with_last = tuple(sorted({*cadence.at_steps, last}))
            firings[name] = _Firings(dataclasses.replace(cadence, at_steps=with_last), first, last)
        elif not isinstance(hook, BuiltinHook):
            firings[name] = _Firings(cadence, after, last)
    record = Journal.read(directory)
    ranked = Scores(directory, record, experiment.objective).rank(existing)
    saves = firings[experiment.hooks.name_of(CheckpointHook)]
    retention = experiment.hooks.only(CheckpointHook).retention
    return {
        "model_dir": directory,
        "start_step": max(after, 0),
        "train_steps": last,
        "events": {
            name: {
                "cadence": str(cadence_of(experiment.hooks.by_name[name])),
                "count": each.count(after, last),
                "steps": each.ends(),
            }
            for name, each in firings.items()
        },
        "remaining": _remaining(saves, retention, existing, ranked),
        "notes": list(_notes(experiment, record)),
    }


def _remaining(
    saves: _Firings, retention: Retention, existing: dict[int, float], ranked: list[int]
) -> dict[str, Any]:
    """Runs retention on the two ends of the run, and counts what it would keep between them."""
    steps, period = set(saves.ends()), retention.keep_every_steps
    newest = saves.before_the_last(retention.max_to_keep) if retention.max_to_keep else saves.after
    if period:
        # Each listed step needs the first save of its period beside it, or would pass for that.
        periods = {step // period for step in steps}
        periods |= {
            *range(1, _LISTED),
            *range(saves.last // period - _LISTED, saves.last // period),
        }
        steps |= {next(saves.walk(each * period - 1), saves.last) for each in periods if each > 0}
        steps = {step for step in steps if step > saves.after}
    # Of a sample, only those among the run's true newest are kept for being new.
    recent = sum(step > newest for step in steps)
    is_sampled = saves.count(newest, saves.last) > recent
    replayed = dataclasses.replace(
        retention,
        keep_every_secs=None,
        max_to_keep=recent if is_sampled and newest > saves.after else retention.max_to_keep,
    )
    reasons = replayed.reasons({**existing, **dict.fromkeys(steps, 0.0)}, ranked)
    kept = {step: why for step, why in reasons.items() if why}
    count = sum(step in existing for step in kept) + saves.count(newest, saves.last)
    if period:
        count += _periods_opened(saves, period, newest)
    return {
        "count": count,
        "checkpoints": [{"step": step, "kept_for": why} for step, why in kept.items()],
    }


def _periods_opened(saves: _Firings, period: int, up_to: int) -> int:
    """How many saves up to `up_to` are the first of their period."""
    floor = (max(saves.after, 0) // period + 1) * period
    named = {step // period for step in saves.cadence.at_steps if floor <= step <= up_to}
    if not (every := saves.cadence.every_steps):
        return len(named)

    def multiples_from(step: int) -> range:
        return range(step + -step % every, up_to + 1, every)

    if not (regular := multiples_from(floor)):
        return len(named)
    opened = min(len(regular), regular[-1] // period - regular[0] // period + 1)
    firsts = {each: multiples_from(each * period)[:1] for each in named}
    return opened + sum(not first or first[0] // period != each for each, first in firsts.items())


def _notes(experiment: Experiment, record: Journal) -> Iterator[str]:
    if record.stop:
        yield f"Scores: none of this happens while its early stop holds: {record.stop.reason}."
    task = experiment.task
    if losses := ", ".join(task.solver.losses.configured_beyond(task.loss_keys or ())):
        verdict = "must" if task.loss_keys is None else "does not, but must,"
        yield f"Losses: to train, {type(task).__name__} {verdict} produce {losses}."
    hooks = experiment.hooks
    for name, hook in hooks.by_name.items():
        if secs := cadence_of(hook).every_secs:
            yield f"Clock: {name} also fires every {secs:g} s."
    retention, evaluation = hooks.only(CheckpointHook).retention, hooks.only(EvalHook)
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
    if patience := hooks.only(EarlyStoppingHook).patience:
        yield f"Scores: the run ends after {patience} evaluations without a gain."
