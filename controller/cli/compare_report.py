"""Runs side by side, as text."""

from collections.abc import Mapping
from typing import Any

from controller.support.messages import describe_secs

_MAX_CELL = 32


def render(report: Mapping[str, Any]) -> str:
    runs = report["runs"]
    metrics = {each["best_metric"] for each in runs} - {None}
    names = list(runs[0]["settings"]) if runs else []
    table = [["run", "state", "step", min(metrics) if len(metrics) == 1 else "best", "at", "time"]]
    has_other_data = len({each["data"] for each in runs} - {None}) > 1
    table[0] += ["data"] * has_other_data + names
    for run in runs:
        score, at = "-", "-"
        if run["best_step"] is not None:
            score = f"{run['best_metric']} " * (len(metrics) > 1) + f"{run['best_score']:.4g}"
            at = f"{run['best_step']:,}"
        cells = [run["name"], run["state"], f"{run['step']:,}", score, at]
        settings = (_shortened(run["settings"][name] or "-") for name in names)
        data = [str(run["data"] or "-")] * has_other_data
        table.append([*cells, describe_secs(run["seconds"]), *data, *settings])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if has_other_data:
        lines.append("The runs were scored on different data, and are ranked only within each.")
    lines += [f"Cannot read {name}: {why}" for name, why in report["unreadable"].items()]
    return "\n".join([*lines, *_on_weights(report["weights"])])


def _shortened(text: str) -> str:
    """Its end too, where paths differ."""
    half = _MAX_CELL // 2 - 1
    return text if len(text) <= _MAX_CELL else f"{text[:half]}..{text[-half:]}"


def _on_weights(weights: Mapping[str, int | None] | None) -> list[str]:
    if weights is None:
        return []
    same_at, differ_at = weights["same_at"], weights["differ_at"]
    if differ_at is not None:
        before = "" if same_at is None else f" They were the same at step {same_at:,}."
        return ["", f"Their weights first differ at the summary of step {differ_at:,}.{before}"]
    if same_at is None:
        return ["", "They share no summary with a digest, so their weights cannot be compared."]
    return ["", f"Their weights are the same at every summary that both have, up to {same_at:,}."]
