"""A run's status as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from controller.display.summary import headline, test_lines
from controller.support.messages import describe_metrics, describe_secs, some

_PLOT_WIDTH, _PLOT_HEIGHT = 60, 5
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_MAX_CHECKPOINTS_SHOWN = 20


def render(report: Mapping[str, Any]) -> str:
    lines = [f"{report['model_dir']}", headline(report), *test_lines(report)]
    if parent := report["parent"]:
        lines.append(f"Forked from {parent['model_dir']} at step {parent['step']:,}.")
    if bad_steps := [str(each["step"]) for each in report["bad_steps"]]:
        lines.append(f"Taken back: {some(bad_steps, 'bad step')}.")
    lines += ["", "Checkpoints"]
    checkpoints = report["checkpoints"]
    recent = checkpoints[-_MAX_CHECKPOINTS_SHOWN:]
    shown = [each for each in checkpoints if each in recent or each["step"] == report["best_step"]]
    if len(shown) < len(checkpoints):
        lines.append(f"  {len(checkpoints) - len(shown):,} earlier ones are listed by --json")
    for each in shown:
        why = each["problem"] or ", ".join(each["kept_for"]) or "to be pruned"
        scores = describe_metrics(each["scores"], limit=4)
        lines.append(f"  {'ckpt-' + str(each['step']):<12} {why:<28} {scores}".rstrip())
    lines += [f"  {f'ckpt-{step}':<12} replayed" for step in report["replays"]]
    if not (shown or report["replays"]):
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
    if (share := report["input_wait_share"]) is not None:
        lines.append(f"Training spent {share:.0%} of its time waiting for input.")
    return "\n".join(lines)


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
