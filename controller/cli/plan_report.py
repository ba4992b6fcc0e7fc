"""A plan as text."""

from collections.abc import Mapping, Sequence
from typing import Any

_AT_EACH_END = 4


def render(plan: Mapping[str, Any]) -> str:
    lines = [f"From step {plan['start_step']:,} to {plan['train_steps']:,} in {plan['model_dir']}"]
    if per_epoch := plan["steps_per_epoch"]:
        epochs = plan["train_steps"] / per_epoch
        lines.append(f"  That is {epochs:,.4g} epochs of {per_epoch:,.6g} steps.")
    milestones = sorted(plan["milestones"].items(), key=lambda item: item[1])
    lines += [f"  After step {step:,}: {name}." for name, step in milestones]
    lines += [f"  {line}" for line in plan["training"]]
    lines += ["", "What fires when"]
    for name, firing in plan["events"].items():
        steps = _abridged([f"{step:,}" for step in firing["steps"]], firing["count"])
        lines.append(f"  {name}, {firing['cadence']}")
        times = "once" if firing["count"] == 1 else f"{firing['count']:,} times"
        lines.append(f"    {times}: {', '.join(steps) or 'never by step'}")
    remaining = plan["remaining"]
    lines += ["", f"Checkpoints that remain: {remaining['count']:,}"]
    kept = [
        f"{'ckpt-' + str(each['step']):<18} {', '.join(each['kept_for'])}"
        for each in remaining["checkpoints"]
    ]
    lines += [f"  {line}" for line in _abridged(kept, remaining["count"], 2 * _AT_EACH_END)]
    if plan["notes"]:
        lines += ["", "What a plan cannot know", *(f"  {note}" for note in plan["notes"])]
    lines += ["", "Settings that differ from the defaults"]
    lines += [f"  {name} = {value}" for name, value in plan["settings"].items()]
    return "\n".join(lines)


def _abridged(items: Sequence[str], count: int, each_end: int = _AT_EACH_END) -> list[str]:
    if count <= 2 * each_end + 1:
        return list(items)
    return [*items[:each_end], "...", *items[-each_end:]]
