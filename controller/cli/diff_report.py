"""Renders the report of `--mode=diff` as text."""

import itertools
from collections.abc import Mapping, Sequence

from controller.types import Json


def render(report: Mapping[str, Json]) -> str:
    """Says where and why the weights part, and then what the runs' records show to differ."""
    lines = [""]
    for side, heading in (("this", "This run: "), ("other", "The other:")):
        lines.append(
            f"{heading} {report[side]['model_dir']}, to step {report[side]['last_step']:,}"
        )
    lines.append("")
    if report["not_replayable"]:
        lines += _without_replay(report)
    elif report["cause"]:
        lines += _parting(report)
    else:
        lines += _no_parting(report)
    return "\n".join([*lines, "", *_differences(report["differences"])])


def _parting(report: Mapping[str, Json]) -> list[str]:
    step = report["first_step"]
    cause = report["cause"]
    lines = [
        f"The weights part at step {step:,}." if step else "The weights differ from the start."
    ]
    lines.append(cause["message"])
    if cause["is_rounding"]:
        lines.append("That is as small as rounding, and nothing else in the step differs by more.")
    else:
        lines.append("That is a real difference, and no rounding.")
    if not report["is_proven"]:
        lines.append("A run has no digest from there on, so its replay is not proven exact.")
    return lines


def _no_parting(report: Mapping[str, Json]) -> list[str]:
    step = report["same_through"]
    if not step:
        return ["The runs have not both taken a step yet."]
    lines = [f"The weights are the same, bit for bit, up to step {step:,}."]
    if differ_at := report["digests"]["differ_at"]:
        lines.append(
            f"The digests differ at step {differ_at:,} only because they cover other variables, "
            "such as a moving average."
        )
    return lines


def _without_replay(report: Mapping[str, Json]) -> list[str]:
    lines = []
    for directory, reason in report["not_replayable"].items():
        lines.append(f"{directory} cannot be replayed today, so this is what the records show.")
        lines += [f"  {line}" for line in reason.splitlines()]
    same_at = report["same_through"]
    differ_at = report["digests"]["differ_at"]
    if same_at and differ_at and same_at < differ_at:
        lines.append(f"The weights part after step {same_at:,}, and by step {differ_at:,}.")
    elif same_at:
        lines.append(
            f"The weights are the same at step {same_at:,}. Later ones cannot be compared."
        )
    elif differ_at:
        lines.append(f"The weights differ by step {differ_at:,}, the first with a digest in both.")
    else:
        lines.append("The runs have no step at which both recorded a digest.")
    return lines


def _differences(differences: Sequence[Mapping[str, Json]]) -> list[str]:
    if not differences:
        return ["The records show the same settings, code, data, libraries and devices."]
    lines = ["What differs on record (this run | the other):"]
    for topic, of_topic in itertools.groupby(differences, key=lambda each: each["topic"]):
        lines.append(f"  {topic.capitalize()}")
        for each in of_topic:
            line = f"    {each['subject']}"
            if each["this"] is not None:
                line += f": {each['this']} | {each['other']}"
            if each["after_step"]:
                line += f", after step {each['after_step']:,}"
            lines.append(line)
    return lines
