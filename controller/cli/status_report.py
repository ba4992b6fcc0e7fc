"""Renders the report of `--mode=status` as text."""

from collections.abc import Mapping, Sequence

from controller.display.summary import change_lines, headline, test_lines
from controller.support.messages import describe_metrics, describe_secs, some
from controller.types import Json

_PLOT_WIDTH = 60
_PLOT_HEIGHT = 5
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_MAX_CHECKPOINTS_SHOWN = 20

_Curve = Sequence[Sequence[float]]  # Pairs of a step and a value.


def render(report: Mapping[str, Json]) -> str:
    lines = [f"{report['model_dir']}", headline(report), *test_lines(report)]
    lines += change_lines(report)
    if parent := report["parent"]:
        lines.append(f"Forked from {parent['model_dir']} at step {parent['step']:,}.")
    if bad_steps := [str(bad["step"]) for bad in report["bad_steps"]]:
        lines.append(f"Taken back: {some(bad_steps, 'bad step')}.")
    lines += ["", "Checkpoints", *_checkpoint_lines(report)]
    for name, points in report["curves"].items():
        if len(points) > 1:
            lines += ["", name, *_plot(points)]
    lines += _time_lines(report)
    input_wait_share = report["input_wait_share"]
    if input_wait_share is not None:
        lines.append(f"Training spent {input_wait_share:.0%} of its time waiting for input.")
    return "\n".join(lines)


def _checkpoint_lines(report: Mapping[str, Json]) -> list[str]:
    """Lists the most recent checkpoints, the best one, and those that a replay has rebuilt."""
    checkpoints = report["checkpoints"]
    recent = checkpoints[-_MAX_CHECKPOINTS_SHOWN:]
    shown = [each for each in checkpoints if each in recent or each["step"] == report["best_step"]]
    lines = []
    if len(shown) < len(checkpoints):
        lines.append(f"  {len(checkpoints) - len(shown):,} earlier ones are listed by --json")
    for checkpoint in shown:
        name = f"ckpt-{checkpoint['step']}"
        why = checkpoint["problem"] or ", ".join(checkpoint["kept_for"]) or "to be pruned"
        scores = describe_metrics(checkpoint["scores"], limit=4)
        lines.append(f"  {name:<12} {why:<28} {scores}".rstrip())
    lines += [f"  {f'ckpt-{step}':<12} replayed" for step in report["replays"]]
    return lines or ["  none yet"]


def _time_lines(report: Mapping[str, Json]) -> list[str]:
    """Says how the wall time was shared among the activities."""
    total = sum(report["seconds"].values())
    if not total:
        return []
    launches = "launches" if report["launches"] > 1 else "launch"
    lines = ["", f"Wall time: {describe_secs(total)} in {report['launches']} {launches}"]
    for activity, secs in report["seconds"].items():
        line = f"  {activity:<13}{describe_secs(secs):>9} {secs / total:>5.0%}"
        if activity == "steps redone":
            line += f"  ({report['steps_redone']:,} steps)"
        lines.append(line)
    return lines


def _plot(points: _Curve) -> list[str]:
    """Draws a column for each stretch of steps, as high as the first value from its start on."""
    first, last = points[0][0], points[-1][0]
    starts = (first + (last - first) * column / (_PLOT_WIDTH - 1) for column in range(_PLOT_WIDTH))
    values = [_first_value_from(start, points) for start in starts]
    low, high = min(values), max(values)
    shares = [(value - low) / (high - low or 1) for value in values]
    heights = [1 + round(share * (8 * _PLOT_HEIGHT - 1)) for share in shares]  # In eighths.
    labels = {_PLOT_HEIGHT - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    lines = []
    for row in reversed(range(_PLOT_HEIGHT)):
        bars = "".join(_EIGHTHS[min(max(height - 8 * row, 0), 8)] for height in heights)
        lines.append(f"{labels.get(row, ''):>10} {bars}".rstrip())
    lines.append(f"{'step':>10} {first:<{_PLOT_WIDTH // 2},}{last:>{_PLOT_WIDTH // 2},}")
    return lines


def _first_value_from(start: float, points: _Curve) -> float:
    return next((value for step, value in points if step >= start), points[-1][1])
