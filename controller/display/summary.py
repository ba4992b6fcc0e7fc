"""Says in a few lines how a run stands, given the report of `records.status`."""

import os
import shlex
from collections.abc import Mapping

from controller.checkpoints import manifest
from controller.policy.durations import OPEN_ENDED
from controller.records import journal
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.support import files
from controller.support.messages import describe_metrics
from controller.types import Json, MetricValues

_LABEL_WIDTH = len("Best checkpoint  ")


def headline(report: Mapping[str, Json]) -> str:
    """Returns a sentence that gives the run's state and step, and the reason for that state."""
    line = f"{report['state'].capitalize()} at step {report['step']:,}"
    train_steps = report["train_steps"]
    if train_steps and train_steps < OPEN_ENDED:
        link = ", past" if report["step"] > train_steps else " of"
        line += f"{link} {train_steps:,}"
    reason = report["reason"] or report["stall"]
    return f"{line}: {reason}" if reason else f"{line}."


def test_lines(report: Mapping[str, Json], width: int = 0) -> list[str]:
    """Returns a line of the test scores, if there are any. Its label is padded to `width`."""
    step = report["latest_step"] if report["best_step"] is None else report["best_step"]
    scores = report["test_scores"]
    return [f"{'Test  ':<{width}}{describe_metrics(scores)}  (ckpt-{step})"] if scores else []


def change_lines(report: Mapping[str, Json]) -> list[str]:
    """Returns lines that say where the run last went on under an edit, if it ever did."""
    if not report["changes"]:
        return []
    last = report["changes"][-1]
    step = last["step"]
    lines = [f"It went on under a change at step {step:,}. {' '.join(last['changes'])}"]
    if report["best_step"] is not None and report["best_step"] <= step:
        lines.append("The best checkpoint is from before that change.")
    return lines


def render(report: Mapping[str, Json], metrics: MetricValues) -> str:
    """Returns the headline, the best and the last checkpoint, and how to see the curves.

    Args:
      metrics: The launch's last metrics, to show for a last checkpoint that has no scores.
    """
    directory = report["model_dir"]
    if files.is_local(directory) and directory.startswith(os.getcwd() + os.sep):
        directory = os.path.relpath(directory)
    lines = [headline(report)]
    for label, step in (("Best", report["best_step"]), ("Last", report["latest_step"])):
        if step is None:
            continue
        lines.append(f"  {label} checkpoint  {manifest.prefix_of(directory, step)}")
        if scores := _scores_to_show(report, step, metrics):
            lines.append(f"  {'':{_LABEL_WIDTH}}{describe_metrics(scores)}")
    lines += [f"  {line}" for line in test_lines(report, width=_LABEL_WIDTH)]
    lines.append(f"  Curves           {_command_for_curves(directory)}")
    lines += change_lines(report)
    if report["state"] == journal.INTERRUPTED:
        lines.append("Run the same command to resume.")
    return "\n".join(lines)


def _scores_to_show(report: Mapping[str, Json], step: int, metrics: MetricValues) -> MetricValues:
    """Returns a checkpoint's scores, with the metric that picks the best one first."""
    by_step = {checkpoint["step"]: checkpoint["scores"] for checkpoint in report["checkpoints"]}
    scores = by_step[step]
    if not scores and step == report["step"]:
        scores = {
            f"{TRAIN_SPLIT}/{name}": value for name, value in metrics.items() if "/" not in name
        }
    return dict(sorted(scores.items(), key=lambda item: item[0] != report["best_metric"]))


def _command_for_curves(directory: str) -> str:
    quoted = shlex.quote(directory)
    if directory.startswith(
        "s3://"
    ):  # TensorBoard's plugin for S3 does not load on this TensorFlow.
        folder = shlex.quote(f"curves/{directory.removeprefix('s3://')}")
        copying = f"aws s3 sync {quoted} {folder} --exclude '*' --include '*tfevents*'"
        return f"{copying} && tensorboard --logdir {folder}"
    return f"tensorboard --logdir {quoted}"
