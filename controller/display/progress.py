"""Shows progress: a bar on a terminal or in a notebook, and a few plain lines a minute in a log."""

import collections
import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from controller.display import notebook
from controller.loop.progress import Progress
from controller.runners.base import Trainer
from controller.support.messages import describe_metrics, describe_secs
from controller.support.threads import Ticker

_log = logging.getLogger("epicycle")

_BAR_SECS, _LINE_SECS = 0.25, 15.0
_RATE_SECS, _STILL_SECS = 30.0, 10.0

Draw = Callable[[int, int, str, str], None]  # The step, the last step, a headline and the metrics.


@contextlib.contextmanager
def showing_training(
    trainer: Trainer, directory: str, per_epoch: float, progress: Progress
) -> Iterator[None]:
    if not progress.is_ending:
        _log.info("Training to step %s in %s.", f"{progress.train_steps:,}", directory)
    with showing(trainer, per_epoch, progress):
        yield


@contextlib.contextmanager
def showing(trainer: Trainer, per_epoch: float, progress: Progress) -> Iterator[None]:
    """Works from a thread, so that it moves during a long inner loop and never cuts one.

    `per_epoch` is the steps in an epoch, or 0 if that is not known.
    """
    bar = notebook.bar if notebook.is_running() else _terminal_bar if sys.stdout.isatty() else None
    bar = bar if _log.isEnabledFor(logging.INFO) else None
    period = _BAR_SECS if bar else _LINE_SECS
    samples = collections.deque([(time.monotonic(), progress.step)], int(_RATE_SECS / period) + 1)
    moved_at = time.monotonic()

    def show() -> None:
        nonlocal moved_at
        now, step, last = time.monotonic(), int(trainer.step), progress.train_steps
        moved_at = moved_at if step == samples[-1][1] else now
        samples.append((now, step))
        rate = (step - samples[0][1]) / (now - samples[0][0])
        eta = describe_secs(max(last - step, 0) / rate) if rate else "unknown"
        training = list((trainer.peek()[0] or progress.averages).items())[:4]
        metrics = describe_metrics({**dict(training), **progress.scores})
        pace = f"{rate:,.1f} steps/s  ETA {eta}"
        if now - moved_at >= _STILL_SECS:
            pace = f"no step for {describe_secs(now - moved_at)}"
        epoch = f"epoch {step / per_epoch:,.1f}/{last / per_epoch:,.1f}  " if per_epoch else ""
        draw(step, last, f"step {step:,}/{last:,}  {epoch}{pace}", metrics)

    drawing = bar() if bar else contextlib.nullcontext(_log_line)
    with drawing as draw, Ticker("progress", period, show):
        yield


def _log_line(step: int, last: int, headline: str, metrics: str) -> None:
    _log.info("%s  %s", headline, metrics)


@contextlib.contextmanager
def _terminal_bar() -> Iterator[Draw]:
    def draw(step: int, last: int, headline: str, metrics: str) -> None:
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(total=last, completed=step, width=24), Text(headline))
        live.update(Group(row, Text(metrics, style="dim")), refresh=True)

    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        yield draw
