"""A run in a Jupyter notebook: its cell, its progress bar, and its summary with curves."""

import contextlib
import dataclasses
import html
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from controller.display import summary
from controller.types import Json

# The size of a curve, in pixels.
_WIDTH = 320
_HEIGHT = 150
_MARGIN = 20


@dataclasses.dataclass(frozen=True)
class CellExecution:
    """One time that a cell is run.

    Attributes:
      cell: The id that the front end gives the cell, or else its code.
      count: The number that the notebook shows beside it.
    """

    cell: str
    count: int


def is_running() -> bool:
    """Returns whether this process is a notebook's kernel."""
    if "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def current_execution() -> CellExecution | None:
    """Returns the cell that is being run, or None outside a notebook."""
    if not is_running():
        return None
    shell = sys.modules["IPython"].get_ipython()
    request = getattr(shell, "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    return CellExecution(cell, shell.execution_count) if cell else None


@contextlib.contextmanager
def bar() -> Iterator[Callable[[int, int, str, str], None]]:
    """Yields a function that draws the progress bar, which is cleared at the end."""
    from IPython import display

    def draw(step: int, last: int, headline: str, metrics: str) -> None:
        text = f"<code>{html.escape(headline)}<br>{html.escape(metrics)}</code>"
        handle.update(display.HTML(f'<progress value="{step}" max="{last}"></progress> {text}'))

    handle = display.display(display.HTML("<progress></progress>"), display_id=True)
    try:
        yield draw
    finally:
        handle.update(display.HTML(""))


def render(report: Mapping[str, Json]) -> str:
    """Returns a status report as HTML: its summary, and a plot of each curve."""
    curves = (_curve(name, points) for name, points in report["curves"].items() if points)
    return f"<pre>{html.escape(summary.render(report, {}))}</pre>{''.join(curves)}"


def _curve(name: str, points: Sequence[Sequence[float]]) -> str:
    """Returns an SVG plot of `points`, which are pairs of a step and a value."""
    first, last = points[0][0], points[-1][0]
    values = [value for _, value in points]
    low, high = min(values), max(values)

    def place(step: float, value: float) -> str:
        x = _MARGIN + (step - first) / (last - first or 1) * (_WIDTH - 2 * _MARGIN)
        y = _MARGIN + (high - value) / (high - low or 1) * (_HEIGHT - 2 * _MARGIN)
        return f"{x:.1f},{y:.1f}"

    # The first point comes twice, so that a lone point is drawn as a dot.
    line = " ".join(place(step, value) for step, value in [points[0], *points])
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor">'
        f'<text x="{_MARGIN}" y="12">{html.escape(name)}: {low:.4g} to {high:.4g}</text>'
        f'<polyline points="{line}" fill="none" stroke="steelblue" stroke-width="2" '
        'stroke-linecap="round"/>'
        f'<text x="{_MARGIN}" y="{_HEIGHT - 4}">steps {first:,} to {last:,}</text></svg>'
    )
