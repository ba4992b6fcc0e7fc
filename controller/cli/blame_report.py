"""Renders the report of `--mode=blame` as text."""

from collections.abc import Mapping, Sequence

from controller.types import Json

_MAX_ROWS = 5


def render(report: Mapping[str, Json]) -> str:
    """Lists the step's worst examples. If none stands out, it lists the layers too."""
    examples = report["examples"]
    num_outliers = sum(example["stands_out"] for example in examples)
    lines = ["", f"Step {report['step']:,}, {report['why']}. Its loss was {report['loss']:.4g}."]
    if not report["is_proven"]:
        lines.append("The run has no digest from there on, so the replay is not proven exact.")
    lines += ["", *_example_lines(examples, num_outliers)]
    if not num_outliers:
        lines += ["", *_layer_lines(report["layers"])]
    return "\n".join(lines)


def _example_lines(examples: Sequence[Json], num_outliers: int) -> list[str]:
    in_words = {0: "No example stands", 1: "One example stands"}
    verdict = in_words.get(num_outliers, f"{num_outliers} examples stand")
    lines = [f"{verdict} out among its {len(examples)}.", f"  {'loss':>10} {'gradient':>10}"]
    for example in examples[: max(num_outliers + 1, _MAX_ROWS)]:
        mark = "*" if example["stands_out"] else " "
        sizes = f"{example['loss']:>10.4g} {example['gradient']:>10.4g}"
        lines.append(f"{mark} {sizes}  {example['name']}")
    return lines


def _layer_lines(layers: Sequence[Json]) -> list[str]:
    lines = ["The layers whose updates grew most:", f"  {'update':>10} {'growth':>10}"]
    for layer in layers[:_MAX_ROWS]:
        growth = "" if layer["growth"] is None else f"{layer['growth']:.3g}x"
        lines.append(f"  {layer['update']:>10.4g} {growth:>10}  {layer['name']}")
    return lines
