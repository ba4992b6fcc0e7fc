"""Renders the report of `--mode=inspect`: as text, and with plots for a notebook."""

import collections
import html
import math
import statistics
import textwrap
from collections.abc import Mapping, Sequence

from controller.errors import printable
from controller.types import Json

_LINE_WIDTH = 100
# The heading of each figure, and whether it is a share.
_COLUMNS = {
    "weight_norm": ("weights", False),
    "gradient_norm": ("gradient", False),
    "update_norm": ("update", False),
    "update_ratio": ("ratio", False),
    "output_rms": ("outputs", False),
    "zero_share": ("zero", True),
    "saturated_share": ("saturated", True),
    "non_finite_share": ("not finite", True),
}
_PLOTTED = ("gradient_norm", "update_ratio", "output_rms")
# The size of a plot, in pixels.
_WIDTH = 320
_HEIGHT = 170
_MARGIN = 20

_Rows = Sequence[Mapping[str, Json]]


def render(report: Mapping[str, Json]) -> str:
    """Returns the findings, and then a table with a line for each layer."""
    lines = ["", render_findings(report), "", *_table(report), ""]
    lines.append(f"For curves and histograms: tensorboard --logdir {report['tensorboard']}")
    return "\n".join(lines)


def render_findings(report: Mapping[str, Json]) -> str:
    """Returns the findings in plain words, and whether the replay is proven."""
    first, last, count = report["first"], report["last"], report["steps_measured"]
    steps = f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
    if count <= last - first:
        steps += f", of which {count:,} were measured"
    findings = report["findings"]
    if findings:
        lines = [f"{steps}: {len(findings)} finding{'s' * (len(findings) > 1)}."]
    else:
        lines = [f"{steps}: training looks healthy."]
    for finding in findings:
        lines += textwrap.wrap(
            _one_line(finding["message"]),
            _LINE_WIDTH,
            initial_indent="- ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    if report["is_proven"]:
        lines.append(f"The replay is proven exact by the digest of step {report['proof_step']:,}.")
    else:
        lines.append("The run has no digest from there on, so the replay is not proven exact.")
    return "\n".join(lines)


def render_html(report: Mapping[str, Json]) -> str:
    """Returns the findings as HTML, with plots in which each layer has a line."""
    layers = _by_layer(report["figures"])
    colours = {
        label: f"hsl({240 - 240 * index // max(len(layers) - 1, 1)},70%,45%)"
        for index, label in enumerate(layers)
    }
    plots = "".join(_plot(figure, layers, colours) for figure in _PLOTTED)
    legend = " ".join(
        f'<span style="color:{colour};white-space:nowrap">&#9632; {html.escape(label)}</span>'
        for label, colour in colours.items()
    )
    return f"<pre>{html.escape(render_findings(report))}</pre>{plots}<div>{legend}</div>"


def _by_layer(rows: _Rows) -> dict[str, _Rows]:
    by_layer = collections.defaultdict(list)
    for row in rows:
        by_layer[_one_line(f"{row['layer']} ({row['name']})")].append(row)
    return dict(by_layer)


def _one_line(text: str) -> str:
    """Escapes what a layer's name could do to a terminal or to the layout."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _table(report: Mapping[str, Json]) -> list[str]:
    lines = []
    if report["steps_measured"] > 1:
        lines.append("Each figure is the median over the steps, but 'not finite' is the largest.")
    lines.append(" ".join(f"{heading:>9}" for heading, _ in _COLUMNS.values()) + "  layer")
    for label, rows in _by_layer(report["figures"]).items():
        cells = [
            f"{_cell(figure, rows):>{max(len(heading), 9)}}"
            for figure, (heading, _) in _COLUMNS.items()
        ]
        lines.append(f"{' '.join(cells)}  {label}")
    return lines


def _cell(figure: str, rows: _Rows) -> str:
    values = [row[figure] for row in rows if not math.isnan(row[figure])]
    if not values:
        return "-"
    value = max(values) if figure == "non_finite_share" else statistics.median(values)
    _, is_share = _COLUMNS[figure]
    if not is_share:
        return f"{value:.3g}"
    return "<1%" if 0 < value < 0.01 else f"{value:.0%}"


def _plot(figure: str, layers: Mapping[str, _Rows], colours: Mapping[str, str]) -> str:
    """Returns an SVG plot of one figure against the step, on a logarithmic scale."""
    curves = {
        label: [(row["step"], row[figure]) for row in rows if 0 < row[figure] < math.inf]
        for label, rows in layers.items()
    }
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return ""
    steps, values = zip(*points, strict=True)
    first, last = min(steps), max(steps)
    low, high = min(values), max(values)

    def place(step: int, value: float) -> str:
        across = (step - first) / (last - first or 1)
        down = math.log(high / value) / (math.log(high / low) or 1)
        x = _MARGIN + across * (_WIDTH - 2 * _MARGIN)
        y = _MARGIN + down * (_HEIGHT - 2 * _MARGIN)
        return f"{x:.1f},{y:.1f}"

    # The first point comes twice, so that a lone point is drawn as a dot.
    lines = "".join(
        f'<polyline points="{" ".join(place(*point) for point in [curve[0], *curve])}" fill="none" '
        f'stroke="{colours[label]}" stroke-width="2" stroke-linecap="round">'
        f"<title>{html.escape(label)}</title></polyline>"
        for label, curve in curves.items()
        if curve
    )
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor">'
        f'<text x="{_MARGIN}" y="12">{figure}: {low:.3g} to {high:.3g}, log scale</text>{lines}'
        f'<text x="{_MARGIN}" y="{_HEIGHT - 4}">steps {first:,} to {last:,}</text></svg>'
    )
