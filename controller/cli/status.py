"""How a run stands, read from its directory without TensorFlow."""

import collections
import itertools
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from controller.checkpoints import manifest
from controller.cli.console import describe_secs
from controller.errors import ConfigError
from controller.records import claim, journal
from controller.records.journal import Journal, Launch
from controller.records.metrics import (
    TRAIN_SPLIT,
    describe_metrics,
    metrics_path,
    read_rows,
    strict,
)
from controller.records.scores import Scores
from controller.support import files

_PLOT_WIDTH, _PLOT_HEIGHT = 60, 5
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_MAX_CHECKPOINTS_SHOWN = 20


def gather(directory: str) -> dict[str, Any]:
    is_live = Journal.read(directory).is_live(directory)
    record = Journal.read(directory)  # Read again, in case the trainer has just finished.
    if not record.launches and not manifest.committed_steps(directory):
        raise ConfigError(f"There is no run in {directory}. Check --model_dir.")
    state, reason = record.status or "unknown", record.reason
    if is_live:
        state, reason = journal.RUNNING, None
    elif state == journal.RUNNING:
        state, reason = journal.INTERRUPTED, "the trainer was killed"
    scores = Scores(directory, record, record.objective)
    checkpoints = _checkpoints(directory, record, scores)
    usable = [each["step"] for each in checkpoints if not each["problem"]]
    losses = read_rows(metrics_path(directory, TRAIN_SPLIT), at_most=_PLOT_WIDTH * 4)
    curves = {"loss": {row.step: row.metrics.get("loss", math.nan) for row in losses}}
    if record.objective:
        curves[record.objective.metric] = scores.history
    return {
        "model_dir": directory,
        "state": state,
        "reason": reason,
        "step": record.launches[-1].last_step if record.launches else max(usable, default=0),
        "train_steps": record.train_steps,
        "best_metric": record.objective and record.objective.metric,
        "best_step": next(iter(scores.rank(usable)), None),
        "latest_step": max(usable, default=None),
        "checkpoints": checkpoints,
        "curves": {
            name: [[step, value] for step, value in curve.items() if math.isfinite(value)]
            for name, curve in curves.items()
        },
        "launches": len(record.launches),
        **_time_spent(record.launches),
    }


def _checkpoints(directory: str, record: Journal, scores: Scores) -> list[dict[str, Any]]:
    checkpoints, problems = manifest.list_checkpoints(directory)
    times = {checkpoint.step: checkpoint.time for checkpoint in checkpoints}
    unevaluated = scores.unevaluated(times) if claim.is_held(directory) else []
    reasons = {}
    if record.retention:
        reasons = record.retention.reasons(times, scores.rank(times), unevaluated)
    return [
        {
            "step": step,
            "scores": strict(scores.at(step)),
            "kept_for": reasons.get(step, []),
            "problem": problems.get(step),
        }
        for step in sorted([*times, *problems])
    ]


def _time_spent(launches: Sequence[Launch]) -> dict[str, Any]:
    seconds: dict[str, float] = collections.defaultdict(float)
    for launch in launches:
        for activity, secs in launch.seconds.items():
            seconds[activity] += secs
    seconds["steps redone"], steps_redone = 0.0, 0
    resumed_from = math.inf  # The lowest step that any later launch went back to.
    for later, launch in itertools.pairwise(reversed(launches)):
        resumed_from = min(resumed_from, later.first_step)
        taken = launch.last_step - launch.first_step
        if (lost := int(min(taken, launch.last_step - resumed_from))) > 0:
            wasted = launch.seconds["training"] * lost / taken
            seconds["training"] -= wasted
            seconds["steps redone"] += wasted
            steps_redone += lost
    return {"seconds": dict(seconds), "steps_redone": steps_redone}


def render(report: Mapping[str, Any]) -> str:
    lines = [f"{report['model_dir']}", _headline(report), "", "Checkpoints"]
    checkpoints = report["checkpoints"]
    recent = checkpoints[-_MAX_CHECKPOINTS_SHOWN:]
    shown = [each for each in checkpoints if each in recent or each["step"] == report["best_step"]]
    if len(shown) < len(checkpoints):
        lines.append(f"  {len(checkpoints) - len(shown):,} earlier ones are listed by --json")
    for each in shown:
        why = each["problem"] or ", ".join(each["kept_for"]) or "to be pruned"
        scores = describe_metrics(each["scores"], limit=4)
        lines.append(f"  {'ckpt-' + str(each['step']):<12} {why:<28} {scores}".rstrip())
    if not shown:
        lines.append("  none yet")
    for name, points in report["curves"].items():
        if len(points) > 1:
            lines += ["", name, *_plot(points)]
    total = sum(report["seconds"].values())
    if total:
        launches = f"{report['launches']} launch{'es' * (report['launches'] > 1)}"
        lines += ["", f"Wall time: {describe_secs(total)} in {launches}"]
        for activity, secs in report["seconds"].items():
            steps = f"  ({report['steps_redone']:,} steps)" * (activity == "steps redone")
            lines.append(f"  {activity:<13}{describe_secs(secs):>9} {secs / total:>5.0%}{steps}")
    return "\n".join(lines)


def render_ending(report: Mapping[str, Any], metrics: Mapping[str, float]) -> str:
    """What a trainer prints last."""
    directory = report["model_dir"]
    if files.is_local(directory) and directory.startswith(os.getcwd() + os.sep):
        directory = os.path.relpath(directory)
    scores = {each["step"]: each["scores"] for each in report["checkpoints"]}
    of_training = {f"{TRAIN_SPLIT}/{k}": v for k, v in metrics.items() if "/" not in k}
    result = scores.get(report["step"]) or of_training
    lines = [_headline(report)]
    if result:
        lines.append(f"  Result           {describe_metrics(result)}")
    if (best := report["best_step"]) is not None:
        score = describe_metrics({report["best_metric"]: scores[best][report["best_metric"]]})
        lines.append(f"  Best checkpoint  {manifest.prefix_of(directory, best)}  ({score})")
    if (latest := report["latest_step"]) is not None:
        lines.append(f"  Last checkpoint  {manifest.prefix_of(directory, latest)}")
    lines.append(f"  Curves           tensorboard --logdir {shlex.quote(directory)}")
    if report["state"] == journal.INTERRUPTED:
        lines.append("Run the same command to resume.")
    return "\n".join(lines)


def _headline(report: Mapping[str, Any]) -> str:
    total = ""
    if train_steps := report["train_steps"]:
        total = f"{', past' if report['step'] > train_steps else ' of'} {train_steps:,}"
    reason = f": {report['reason']}" if report["reason"] else "."
    return f"{report['state'].capitalize()} at step {report['step']:,}{total}{reason}"


def _plot(points: Sequence[Sequence[float]]) -> list[str]:
    """A column for each stretch of steps, as high as the first value at or after its start."""
    first, last = points[0][0], points[-1][0]
    starts = (first + (last - first) * column / (_PLOT_WIDTH - 1) for column in range(_PLOT_WIDTH))
    values = [next((v for step, v in points if step >= start), points[-1][1]) for start in starts]
    low, high = min(values), max(values)
    heights = [1 + round((v - low) / (high - low or 1) * (8 * _PLOT_HEIGHT - 1)) for v in values]
    labels = {_PLOT_HEIGHT - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    rows = [
        f"{labels.get(row, ''):>10} "
        + "".join(_EIGHTHS[min(max(h - 8 * row, 0), 8)] for h in heights)
        for row in reversed(range(_PLOT_HEIGHT))
    ]
    axis = f"{'step':>10} {first:<{_PLOT_WIDTH // 2},}{last:>{_PLOT_WIDTH // 2},}"
    return [*map(str.rstrip, rows), axis]
