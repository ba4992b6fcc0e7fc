"""Renders the report of `--mode=compare` as a table of runs."""

from collections.abc import Mapping, Sequence

from controller.support.messages import describe_secs
from controller.types import Json

_MAX_CELL = 32


def render(report: Mapping[str, Json]) -> str:
    runs = report["runs"]
    has_different_data = len({run["data"] for run in runs} - {None}) > 1
    lines = _aligned(_table(runs, shows_data=has_different_data))
    if has_different_data:
        lines.append("The runs were scored on different data, and are ranked only within each.")
    lines += [f"Cannot read {name}: {why}" for name, why in report["unreadable"].items()]
    lines += _weights_lines(report["weights"])
    return "\n".join(lines)


def _table(runs: Sequence[Json], *, shows_data: bool) -> list[list[str]]:
    """Returns a header and a row for each run, with a column for each setting that differs."""
    metrics = {run["best_metric"] for run in runs} - {None}
    settings = list(runs[0]["settings"]) if runs else []
    header = ["run", "state", "step", min(metrics) if len(metrics) == 1 else "best", "at", "time"]
    if shows_data:
        header.append("data")
    table = [header + settings]
    for run in runs:
        row = [run["name"], run["state"], f"{run['step']:,}"]
        row += _best_cells(run, names_metric=len(metrics) > 1)
        row.append(describe_secs(run["seconds"]))
        if shows_data:
            row.append(str(run["data"] or "-"))
        row += [_shortened(run["settings"][name] or "-") for name in settings]
        table.append(row)
    return table


def _best_cells(run: Mapping[str, Json], *, names_metric: bool) -> list[str]:
    """Returns the run's best score, and the step at which it had it."""
    if run["best_step"] is None:
        return ["-", "-"]
    score = f"{run['best_score']:.4g}"
    if names_metric:
        score = f"{run['best_metric']} {score}"
    return [score, f"{run['best_step']:,}"]


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _shortened(text: str) -> str:
    """Cuts the middle out of a long text. Its end stays, since that is where paths differ."""
    half = _MAX_CELL // 2 - 1
    return text if len(text) <= _MAX_CELL else f"{text[:half]}..{text[-half:]}"


def _weights_lines(weights: Mapping[str, int | None] | None) -> list[str]:
    """Says where the weights of two runs first differ."""
    if weights is None:
        return []
    same_at = weights["same_at"]
    differ_at = weights["differ_at"]
    if differ_at is not None:
        before = "" if same_at is None else f" They were the same at step {same_at:,}."
        return ["", f"Their weights first differ at the summary of step {differ_at:,}.{before}"]
    if same_at is None:
        return ["", "They share no summary with a digest, so their weights cannot be compared."]
    return ["", f"Their weights are the same at every summary that both have, up to {same_at:,}."]
