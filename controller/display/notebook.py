"""A run in a Jupyter notebook: its progress bar, and its summary with curves."""

import contextlib
import html
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from controller.display import summary

_WIDTH, _HEIGHT, _MARGIN = 320, 150, 20


def is_running() -> bool:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def bar() -> Iterator[Callable[[int, int, str, str], None]]:
    from IPython import display

    def draw(step: int, last: int, headline: str, metrics: str) -> None:
        text = f"<code>{html.escape(headline)}<br>{html.escape(metrics)}</code>"
        handle.update(display.HTML(f'<progress value="{step}" max="{last}"></progress> {text}'))

    handle = display.display(display.HTML("<progress></progress>"), display_id=True)
    try:
        yield draw
    finally:
        handle.update(display.HTML(""))


def render(report: Mapping[str, Any]) -> str:
    curves = (_curve(name, points) for name, points in report["curves"].items() if points)
    return f"<pre>{html.escape(summary.render(report, {}))}</pre>{''.join(curves)}"


def _curve(name: str, points: Sequence[Sequence[float]]) -> str:
    (first, _), (last, _) = points[0], points[-1]
    low, high = min(value for _, value in points), max(value for _, value in points)

    def place(step: float, value: float) -> str:
        x = _MARGIN + (step - first) / (last - first or 1) * (_WIDTH - 2 * _MARGIN)
        y = _MARGIN + (high - value) / (high - low or 1) * (_HEIGHT - 2 * _MARGIN)
        return f"{x:.1f},{y:.1f}"

    line = " ".join(place(*each) for each in [points[0], *points])  # A lone point is a dot.
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor">'
        f'<text x="{_MARGIN}" y="12">{html.escape(name)}: {low:.4g} to {high:.4g}</text>'
        f'<polyline points="{line}" fill="none" stroke="steelblue" stroke-width="2" '
        'stroke-linecap="round"/>'
        f'<text x="{_MARGIN}" y="{_HEIGHT - 4}">steps {first:,} to {last:,}</text></svg>'
    )
