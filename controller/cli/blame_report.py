"""What blame has found, as text."""

from collections.abc import Mapping
from typing import Any

_MAX_ROWS = 5


def render(report: Mapping[str, Any]) -> str:
    examples, layers = report["examples"], report["layers"]
    count = sum(each["stands_out"] for each in examples)
    lines = ["", f"Step {report['step']:,}, {report['why']}. Its loss was {report['loss']:.4g}."]
    if not report["is_proven"]:
        lines.append("The run has no digest from there on, so the replay is not proven exact.")
    verdict = {0: "No example stands", 1: "One example stands"}.get(
        count, f"{count} examples stand"
    )
    lines += ["", f"{verdict} out among its {len(examples)}.", f"  {'loss':>10} {'gradient':>10}"]
    for each in examples[: max(count + 1, _MAX_ROWS)]:
        mark = "*" if each["stands_out"] else " "
        lines.append(f"{mark} {each['loss']:>10.4g} {each['gradient']:>10.4g}  {each['name']}")
    if not count:
        lines += ["", "The layers whose updates grew most:", f"  {'update':>10} {'growth':>10}"]
        for each in layers[:_MAX_ROWS]:
            growth = "" if each["growth"] is None else f"{each['growth']:.3g}x"
            lines.append(f"  {each['update']:>10.4g} {growth:>10}  {each['name']}")
    return "\n".join(lines)
