"""Shows progress: a bar on a terminal, and a few plain lines a minute in a log."""

import collections
import logging
import sys
import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from controller.cli.console import describe_secs
from controller.hooks.base import BuiltinHook, Stage, State
from controller.records.metrics import describe_metrics
from controller.support.ticker import Ticker

_log = logging.getLogger("epicycle")

_BAR_SECS, _LINE_SECS = 0.25, 15.0
_RATE_SECS = 30.0


class ProgressHook(BuiltinHook):
    """Works from a thread, so that it moves during a long inner loop and never cuts one."""

    stage = Stage.SETUP

    def on_start(self, state: State) -> None:
        is_terminal = sys.stdout.isatty()
        period = _BAR_SECS if is_terminal else _LINE_SECS
        self._samples = collections.deque(
            [(time.monotonic(), state.step)], maxlen=int(_RATE_SECS / period) + 1
        )
        self._training: dict[str, float] = {}
        self._live = None
        if not self.run.is_ending:
            _log.info("Training to step %s in %s.", f"{state.train_steps:,}", state.model_dir)
        if is_terminal:
            self._live = Live(console=Console(), auto_refresh=False, transient=True)
            self._live.start()
        self._ticker = Ticker(period, self._show)

    def at_boundary(self, due: bool) -> None:
        self._ticker.check()

    def on_end(self, state: State) -> None:
        try:
            self._ticker.stop()
        finally:
            if self._live:
                self._live.stop()

    def _show(self) -> None:
        run = self.run
        now, step = time.monotonic(), run.trainer.read_step()
        self._samples.append((now, step))
        then, step_then = self._samples[0]
        rate = (step - step_then) / (now - then)
        eta = describe_secs(max(run.train_steps - step, 0) / rate) if rate else "unknown"
        headline = f"step {step:,}/{run.train_steps:,}  {rate:,.1f} steps/s  ETA {eta}"
        self._training = run.trainer.peek_averages() or self._training
        metrics = describe_metrics(
            {**dict(list(self._training.items())[:4]), **run.scores.latest()}
        )
        if self._live is None:
            _log.info("%s  %s", headline, metrics)
            return
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(total=run.train_steps, completed=step, width=24), Text(headline))
        self._live.update(Group(row, Text(metrics, style="dim")), refresh=True)
