"""Shows the report of `tune`: as text for a terminal, and as HTML for a notebook."""

import html
import math
import textwrap
from collections.abc import Mapping

from controller.types import Json

_Report = Mapping[str, Json]

# The size of the plot, in characters and in pixels.
_COLUMNS = 64
_ROWS = 10
_WIDTH = 480
_HEIGHT = 200
_MARGIN = 24


class _Plot:
    """Places the range test's curve in a square from 0 to 1, with the rate on a log scale.

    A loss that has blown up is drawn at the top, so that it does not flatten the rest.
    """

    def __init__(self, test: _Report) -> None:
        rates = test["rates"]
        losses = test["smoothed_losses"]
        self._first = math.log10(rates[0])
        self._last = math.log10(rates[-1])
        self.low = min(losses)
        at_first = max(losses[: len(losses) // 4 + 1])
        self.high = min(max(losses), at_first + (at_first - self.low) / 4)
        height = self.high - self.low or 1
        self.points = [
            (self.across(rate), min((loss - self.low) / height, 1))
            for rate, loss in zip(rates, losses, strict=True)
        ]
        powers = range(round(self._first), math.floor(self._last) + 1)
        self.ticks = {f"1e{power}": self.across(10.0**power) for power in powers}

    def across(self, rate: float) -> float:
        return max((math.log10(rate) - self._first) / (self._last - self._first), 0)


def as_text(report: _Report) -> str:
    """Returns the report, with its plot drawn in characters."""
    test = report["learning_rate"]
    parts = [_describe_rate(test)]
    if not test["has_broken_at_once"]:
        parts.append(_plot_as_text(test))
    return "\n\n".join([*parts, _describe_the_rest(report)])


def as_html(report: _Report) -> str:
    """Returns the report, with its plot in SVG."""
    test = report["learning_rate"]
    plot = "" if test["has_broken_at_once"] else _plot_as_svg(test)
    rest = html.escape(_describe_the_rest(report))
    return f"<pre>{html.escape(_describe_rate(test))}</pre>{plot}<pre>{rest}</pre>"


def _describe_rate(test: _Report) -> str:
    if test["has_broken_at_once"]:
        return _wrapped(
            "Learning rate: no suggestion, since training blew up even at the lowest rates. Scale "
            "the inputs and the labels, and check them for NaN."
        )
    if test["suggestion"] is None:
        return _wrapped(
            "Learning rate: no suggestion, since the loss did not clearly fall at any rate. Check "
            "the labels and the loss, or try a larger batch."
        )
    text = (
        f"Learning rate: start with {test['suggestion']:g}. The loss was lowest at "
        f"{test['lowest_loss_at']:.2g}, and a run needs about a tenth of that. "
    )
    if test["smoothed_losses"][-1] == min(test["smoothed_losses"]):
        text += "It was still falling when the test ended, so a higher rate may do better. "
    if test["present"] is None:
        return _wrapped(text + "Your own optimizer or schedule sets the rate, so change it there.")
    return _wrapped(text + f"It is now {test['present']:g}.")


def _describe_the_rest(report: _Report) -> str:
    speeds = ["Steps a second:", *map(_describe_speed, report["speeds"])]
    bindings = ["No setting was changed. To use these, paste them into your gin file:", ""]
    bindings += report["bindings"]
    if any("precision" in binding for binding in report["bindings"]):
        bindings += ["", "Another precision rounds otherwise, so check the scores with it."]
    if not report["bindings"]:
        bindings = ["There is no binding to suggest."]
    return "\n\n".join([_describe_memory(report["memory"]), "\n".join(speeds), "\n".join(bindings)])


def _describe_memory(memory: _Report) -> str:
    taken = f"It takes {memory['peak_gb']:.2f} GB of the {memory['limit_gb']:.3g} GB allowed."
    if memory["too_large"] is None:
        return _wrapped(f"Memory: the whole batch of {memory['batch_size']:,} fits. {taken}")
    return _wrapped(
        f"Memory: a microbatch of {memory['microbatch']:,} fits, and one of "
        f"{memory['too_large']:,} does not. {taken} With {memory['accumulation_steps']:,} "
        f"accumulation steps the batch stays {memory['batch_size']:,}."
    )


def _describe_speed(speed: _Report) -> str:
    way = f"{speed['precision']} {'with' if speed['xla'] else 'without'} XLA"
    pace = speed["steps_per_sec"]
    if pace is None:
        start = f"  {way:<21} {'-':>8}  "
        indent = " " * len(start)
        return textwrap.fill(speed["problem"], 80, initial_indent=start, subsequent_indent=indent)
    figure = f"{pace:,.0f}" if pace >= 100 else f"{pace:.3g}"
    return f"  {way:<21} {figure:>8}{'  as it is now' if speed['is_present'] else ''}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 80)


def _plot_as_text(test: _Report) -> str:
    plot = _Plot(test)

    def column(across: float) -> int:
        return round(across * (_COLUMNS - 1))

    grid = [[" "] * _COLUMNS for _ in range(_ROWS)]
    if test["suggestion"]:
        for row in grid:
            row[column(plot.across(test["suggestion"]))] = ":"
    for place, up in {column(across): up for across, up in plot.points}.items():
        grid[round((1 - up) * (_ROWS - 1))][place] = "*"
    labels = {0: f"{plot.high:.3g}", _ROWS // 2 - 1: "loss", _ROWS - 1: f"{plot.low:.3g}"}
    lines = [f"{labels.get(number, ''):>9} |{''.join(row)}" for number, row in enumerate(grid)]
    axis = ""
    for name, across in plot.ticks.items():
        axis = axis.ljust(column(across)) + name
    lines += [f"{'':>9} +{'-' * _COLUMNS}", f"{'rate':>9} {axis}"]
    return "\n".join(line.rstrip() for line in lines)


def _plot_as_svg(test: _Report) -> str:
    plot = _Plot(test)

    def x(across: float) -> str:
        return f"{_MARGIN + across * (_WIDTH - 2 * _MARGIN):.1f}"

    def y(up: float) -> str:
        return f"{_MARGIN + (1 - up) * (_HEIGHT - 2 * _MARGIN):.1f}"

    line = " ".join(f"{x(across)},{y(up)}" for across, up in plot.points)
    title = f"loss, {plot.low:.3g} to {plot.high:.3g}, against the learning rate"
    shapes = [
        f'<text x="{_MARGIN}" y="12">{title}</text>',
        f'<polyline points="{line}" fill="none" stroke="steelblue" stroke-width="2"/>',
    ]
    for name, across in plot.ticks.items():
        shapes.append(f'<text x="{x(across)}" y="{_HEIGHT - 6}" text-anchor="middle">{name}</text>')
    if test["suggestion"]:
        at = x(plot.across(test["suggestion"]))
        shapes.append(f'<line x1="{at}" x2="{at}" y1="{y(0)}" y2="{y(1)}" stroke="darkorange"/>')
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    return f'<svg {size} font-size="11" fill="currentColor">{"".join(shapes)}</svg>'
