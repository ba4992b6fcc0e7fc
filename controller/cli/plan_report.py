"""Renders the report of `--mode=plan` as text."""

from collections.abc import Mapping, Sequence

from controller.types import Json

_AT_EACH_END = 4


def render(plan: Mapping[str, Json]) -> str:
    lines = _overview_lines(plan)
    lines += ["", "What fires when", *_event_lines(plan["events"])]
    lines += ["", *_checkpoint_lines(plan["remaining"])]
    if plan["notes"]:
        lines += ["", "What a plan cannot know"]
        lines += [f"  {note}" for note in plan["notes"]]
    lines += ["", "Settings that differ from the defaults"]
    lines += [f"  {name} = {value}" for name, value in plan["settings"].items()]
    return "\n".join(lines)


def _overview_lines(plan: Mapping[str, Json]) -> list[str]:
    lines = [f"From step {plan['start_step']:,} to {plan['train_steps']:,} in {plan['model_dir']}"]
    if per_epoch := plan["steps_per_epoch"]:
        epochs = plan["train_steps"] / per_epoch
        lines.append(f"  That is {epochs:,.4g} epochs of {per_epoch:,.6g} steps.")
    milestones = sorted(plan["milestones"].items(), key=lambda item: item[1])
    lines += [f"  After step {step:,}: {name}." for name, step in milestones]
    lines += [f"  {line}" for line in plan["training"]]
    return lines


def _event_lines(events: Mapping[str, Json]) -> list[str]:
    lines = []
    for name, firing in events.items():
        steps = _abridged([f"{step:,}" for step in firing["steps"]], firing["count"])
        lines.append(f"  {name}, {firing['cadence']}")
        times = "once" if firing["count"] == 1 else f"{firing['count']:,} times"
        lines.append(f"    {times}: {', '.join(steps) or 'never by step'}")
    return lines


def _checkpoint_lines(remaining: Mapping[str, Json]) -> list[str]:
    count = remaining["count"]
    kept = []
    for checkpoint in remaining["checkpoints"]:
        name = f"ckpt-{checkpoint['step']}"
        kept.append(f"{name:<18} {', '.join(checkpoint['kept_for'])}")
    shown = _abridged(kept, count, each_end=2 * _AT_EACH_END)
    return [f"Checkpoints that remain: {count:,}", *(f"  {line}" for line in shown)]


def _abridged(items: Sequence[str], count: int, each_end: int = _AT_EACH_END) -> list[str]:
    """Leaves out the middle of a long list. `items` may be only the two ends of all `count`."""
    if count <= 2 * each_end + 1:
        return list(items)
    return [*items[:each_end], "...", *items[-each_end:]]
