"""How a run stands, in a few lines."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from controller.checkpoints import manifest
from controller.records import journal
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.support import files
from controller.support.messages import describe_metrics


def headline(report: Mapping[str, Any]) -> str:
    total = ""
    if train_steps := report["train_steps"]:
        total = f"{', past' if report['step'] > train_steps else ' of'} {train_steps:,}"
    reason = f": {why}" if (why := report["reason"] or report["stall"]) else "."
    return f"{report['state'].capitalize()} at step {report['step']:,}{total}{reason}"


def test_lines(report: Mapping[str, Any], width: int = 0) -> list[str]:
    step = report["latest_step"] if report["best_step"] is None else report["best_step"]
    scores = report["test_scores"]
    return [f"{'Test  ':<{width}}{describe_metrics(scores)}  (ckpt-{step})"] if scores else []


def render(report: Mapping[str, Any], metrics: Mapping[str, float]) -> str:
    """Each checkpoint has its own scores below it. The last may have only training's `metrics`."""
    directory = report["model_dir"]
    if files.is_local(directory) and directory.startswith(os.getcwd() + os.sep):
        directory = os.path.relpath(directory)
    scores = {each["step"]: each["scores"] for each in report["checkpoints"]}
    of_training = {f"{TRAIN_SPLIT}/{k}": v for k, v in metrics.items() if "/" not in k}
    lines = [headline(report)]
    for label, step in (("Best", report["best_step"]), ("Last", report["latest_step"])):
        if step is not None:
            lines.append(f"  {label} checkpoint  {manifest.prefix_of(directory, step)}")
            own = scores[step] or (of_training if step == report["step"] else {})
            own = dict(sorted(own.items(), key=lambda item: item[0] != report["best_metric"]))
            lines += [f"{'':19}{describe_metrics(own)}"] * bool(own)
    lines += [f"  {line}" for line in test_lines(report, width=17)]
    lines.append(f"  Curves           tensorboard --logdir {shlex.quote(directory)}")
    if report["state"] == journal.INTERRUPTED:
        lines.append("Run the same command to resume.")
    return "\n".join(lines)
