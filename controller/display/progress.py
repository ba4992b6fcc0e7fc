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
from controller.policy.durations import OPEN_ENDED
from controller.runners.base import Trainer
from controller.support.messages import describe_metrics, describe_secs
from controller.support.threads import Ticker

_log = logging.getLogger("epicycle")

_BAR_SECS = 0.25  # A bar is drawn this often.
_LINE_SECS = 15.0  # Without a bar, a line is logged this often.
_RATE_SECS = 30.0  # The steps per second are an average over this long.
_STILL_SECS = 10.0  # After this long without a step, it says so in place of the pace.
_MAX_TRAINING_METRICS = 4

Draw = Callable[[int, int, str, str], None]  # The step, the last step, a headline and the metrics.


@contextlib.contextmanager
def showing_training(
    trainer: Trainer, directory: str, steps_per_epoch: float, progress: Progress
) -> Iterator[None]:
    """Announces a launch, and then shows its progress as `showing` does."""
    if not progress.is_ending:
        last = progress.train_steps
        goal = "until the data ends" if last >= OPEN_ENDED else f"to step {last:,}"
        _log.info("Training %s in %s.", goal, directory)
    with showing(trainer, steps_per_epoch, progress):
        yield


@contextlib.contextmanager
def showing(trainer: Trainer, steps_per_epoch: float, progress: Progress) -> Iterator[None]:
    """Shows the trainer's progress for as long as the context lasts.

    It works from a thread, so that it moves during a long inner loop and never cuts one short.

    Args:
      steps_per_epoch: 0 if it is not known.
    """
    bar = _choose_bar()
    period_secs = _BAR_SECS if bar else _LINE_SECS
    meter = _ProgressMeter(trainer, steps_per_epoch, progress, period_secs)
    drawing = bar or contextlib.nullcontext(_log_line)
    with drawing as draw, Ticker("progress", period_secs, lambda: meter.show(draw)):
        yield


class _ProgressMeter:
    """Samples the trainer's step every `period_secs`, and puts its progress into words."""

    def __init__(
        self, trainer: Trainer, steps_per_epoch: float, progress: Progress, period_secs: float
    ) -> None:
        self._trainer = trainer
        self._steps_per_epoch = steps_per_epoch
        self._progress = progress
        self._moved_at = time.monotonic()
        # Each sample is a time and the step at that time.
        self._samples = collections.deque(
            [(self._moved_at, progress.step)], maxlen=int(_RATE_SECS / period_secs) + 1
        )

    def show(self, draw: Draw) -> None:
        now = time.monotonic()
        step = int(self._trainer.step)
        _, previous_step = self._samples[-1]
        if step != previous_step:
            self._moved_at = now
        self._samples.append((now, step))

        last = self._progress.train_steps
        if last >= OPEN_ENDED:
            draw(step, last, f"step {step:,}", self._describe_metrics())
            return
        headline = f"step {step:,}/{last:,}  "
        if per_epoch := self._steps_per_epoch:
            headline += f"epoch {step / per_epoch:,.1f}/{last / per_epoch:,.1f}  "
        headline += self._describe_pace(now, step, last)
        draw(step, last, headline, self._describe_metrics())

    def _describe_pace(self, now: float, step: int, last: int) -> str:
        still_secs = now - self._moved_at
        if still_secs >= _STILL_SECS:
            return f"no step for {describe_secs(still_secs)}"
        oldest_time, oldest_step = self._samples[0]
        rate = (step - oldest_step) / (now - oldest_time)
        eta = describe_secs(max(last - step, 0) / rate) if rate else "unknown"
        return f"{rate:,.1f} steps/s  ETA {eta}"

    def _describe_metrics(self) -> str:
        live_averages, _ = self._trainer.peek()
        averages = live_averages or self._progress.averages
        shown = dict(list(averages.items())[:_MAX_TRAINING_METRICS])
        return describe_metrics({**shown, **self._progress.scores})


def _choose_bar() -> contextlib.AbstractContextManager[Draw] | None:
    """Returns the bar that suits where the output goes, or None for a log or a quiet logger."""
    if not _log.isEnabledFor(logging.INFO):
        return None
    if notebook.is_running():
        return notebook.bar()
    return _terminal_bar() if sys.stdout.isatty() else None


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
