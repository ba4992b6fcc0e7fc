"""A drop-in for `orbit.Controller`. It is the only user of that class's private methods."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orbit

from controller.cluster.workers import Workers
from controller.errors import ConfigError
from controller.hooks.base import Hook, State
from controller.hooks.dispatch import Hooks, end_all, overrides
from controller.hooks.hook_set import BUILT_IN
from controller.policy.cadence import Cadence
from controller.policy.durations import StepConverter, unknown_epoch
from controller.policy.schedule import Schedule
from controller.records import journal
from controller.runners.base import flatten_metrics
from controller.support.stopping import STOP_SIGNALS, StopToken
from controller.types import Logs

_STOCK_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


class OrbitController(orbit.Controller):
    """Orbit's controller with hooks, whose intervals fall on their exact multiples.

    It takes Orbit's arguments, and `hooks`. A stop signal takes effect between loops: it saves,
    then raises `SystemExit(128 + n)`.

    Attributes:
      stop_reason: Set once a hook asks to stop. From then on, `train` returns at once.
    """

    def __init__(
        self, *, hooks: Iterable[Hook] = (), summary_interval: int | None = None, **arguments: Any
    ) -> None:
        # Orbit insists on a multiple of steps_per_loop, since it cannot cut a loop. So it is only
        # shown an interval that is invalid anyway, for it to refuse.
        is_valid = summary_interval is not None and summary_interval > 0
        super().__init__(summary_interval=None if is_valid else summary_interval, **arguments)
        self.summary_interval = summary_interval
        self.train_actions: tuple[Callable[[Logs], object], ...] = (
            *self.train_actions,
            self._note_training_output,
        )
        self._hooks = Hooks(hooks)
        if any(isinstance(hook, BUILT_IN) for hook in self._hooks):
            raise ConfigError(
                "OrbitController saves, summarises and evaluates by Orbit's own arguments, so it "
                "takes none of the built-in hooks."
            )
        self._hooks.count_steps(
            StepConverter(None, unknown_epoch("OrbitController does not see the data"))
        )
        self._workers = Workers.of(self.strategy)
        self._directory = getattr(
            self.checkpoint_manager, "directory", arguments.get("summary_dir")
        )
        self._metrics: dict[str, float] = {}
        self._schedule = Schedule(self._hooks.cadences, time.monotonic)
        self._stop_token: StopToken | None = None  # There is one during a `_session`.
        self.stop_reason: str | None = None
        self._train_steps = 0
        self._has_started = False

    def train(self, steps: int, checkpoint_at_completion: bool = True) -> None:
        self._require("trainer", for_method="train")
        saves = Cadence(getattr(self.checkpoint_manager, "checkpoint_interval", None))
        with self._session(steps):
            while self._step < steps and not self._is_stopping():
                self._inner_loop(steps, saves)
                self._call_due_hooks()
                if saves.includes(self._step):
                    self._maybe_save_checkpoint()
            if checkpoint_at_completion:
                self._maybe_save_checkpoint()
            self._sync_on_async_checkpointing()

    def evaluate(self, steps: int = -1) -> Logs | None:
        with self._session(None):
            output = super().evaluate(steps)
            self._metrics |= flatten_metrics(output, "validation/")
            for hook in self._hooks:
                hook.on_evaluation(self._state())
        return output

    def train_and_evaluate(
        self, train_steps: int, eval_steps: int = -1, eval_interval: int | None = None
    ) -> Logs | None:
        self._require("trainer", for_method="train_and_evaluate")
        self._require("evaluator", for_method="train_and_evaluate")
        evaluations = Cadence(eval_interval, at_steps=(train_steps,))
        output = None
        with self._session(train_steps):
            while self._step < train_steps and not self._is_stopping():
                self.train(evaluations.next_after(self._step) or 0, checkpoint_at_completion=False)
                if not (self._stop_token and self._stop_token.is_requested()):
                    output = self.evaluate(eval_steps)
            self._maybe_save_checkpoint()
            self._sync_on_async_checkpointing()
        return output

    def save_checkpoint(self) -> None:
        """Saves a checkpoint. Unlike Orbit's method, it does so also without an interval."""
        self._require("checkpoint_manager", for_method="save_checkpoint")
        self._save()

    @property
    def _step(self) -> int:
        return int(self.global_step.numpy())

    @contextlib.contextmanager
    def _session(self, train_steps: int | None) -> Iterator[None]:
        """Surrounds each public method, which may call the others.

        Only the outermost session acts. It starts the hooks and watches for signals. If it trains,
        or does not complete, it also ends the hooks.

        Args:
          train_steps: The step to train to, or None for an evaluation.
        """
        if self._stop_token is not None:
            yield
            return
        unhandled = [
            number for number in STOP_SIGNALS if signal.getsignal(number) in _STOCK_HANDLERS
        ]
        stop_token = StopToken(unhandled)
        self._stop_token = stop_token
        self._train_steps = train_steps or self._train_steps
        status = journal.FAILED
        try:
            with stop_token.watching():
                self._start_hooks()
                yield
                if self._is_stopping() and self.trainer and self.checkpoint_manager:
                    self._save()
                    self._sync_on_async_checkpointing()
                status = journal.STOPPED_EARLY if self.stop_reason else journal.COMPLETE
                if stop_token.is_requested():
                    status = journal.INTERRUPTED
                    raise SystemExit(stop_token.exit_code)
        finally:
            self._stop_token = None
            ending = self._hooks if train_steps or status != journal.COMPLETE else ()
            last_state = dataclasses.replace(self._state(), status=status)
            if failure := end_all(ending, last_state):
                raise failure

    def _start_hooks(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        for hook in self._hooks:
            hook.on_start(self._state())
        self._schedule.restart()
        if self._step == 0:
            self._call_due_hooks()

    def _call_due_hooks(self) -> None:
        # Each worker has its own clock, so the first one decides what is due.
        due = self._workers.exchange(sorted(self._schedule.due(self._step)))[0]
        self._hooks.call(due, self._schedule, self._state)

    def _is_stopping(self) -> bool:
        """Returns whether any worker is to stop. One that stopped alone would block the others."""
        assert self._stop_token is not None
        requests = self._workers.exchange([self._stop_token.exit_code, self.stop_reason])
        for exit_code, reason in requests:
            self.stop_reason = self.stop_reason or reason
            if exit_code:
                self._stop_token.stop_on(exit_code - 128)
        return any(exit_code or reason for exit_code, reason in requests)

    def _inner_loop(self, last_step: int, saves: Cadence) -> None:
        """Trains up to the next step at which anything is due."""
        step = self._step
        summaries = Cadence(self.summary_interval)
        ends = [
            last_step,
            step + self.steps_per_loop,
            saves.next_after(step),
            summaries.next_after(step),
        ]
        at_most = min(filter(None, ends)) - step
        length = self._workers.exchange(self._schedule.loop_length(step, int(at_most)))[0]
        began = time.monotonic()
        self._train_n_steps(length)
        self._schedule.rate.measure(length, time.monotonic() - began)
        if summaries.includes(self._step) or not self.summary_interval:
            for hook in self._hooks:
                hook.on_summary(self._state())

    def _maybe_save_checkpoint(self, check_interval: bool = True) -> bool:
        """Saves, unless the manager has no interval. As in Orbit, that one only restores."""
        if not getattr(self.checkpoint_manager, "checkpoint_interval", None):
            return False
        return self._save()

    def _save(self) -> bool:
        """Saves this step and tells the hooks. Returns whether a checkpoint was written."""
        path = self.checkpoint_manager.save(
            self._step, check_interval=False, options=self._checkpoint_options
        )
        if path is None:  # It has that step already.
            return False
        for hook in self._hooks:
            if overrides(hook, "on_checkpoint"):
                self._sync_on_async_checkpointing()
                hook.on_checkpoint(dataclasses.replace(self._state(), checkpoint=path))
        return True

    def _note_training_output(self, output: Logs) -> None:
        self._metrics |= flatten_metrics(output)

    def _request_stop(self, reason: str) -> None:
        self.stop_reason = str(reason) or "a hook asked"

    def _state(self) -> State:
        return State(
            step=self._step,
            train_steps=self._train_steps,
            model=getattr(self.trainer or self.evaluator, "model", None),
            metrics=dict(self._metrics),
            model_dir=str(self._directory or ""),
            status=journal.RUNNING,
            optimizer=getattr(self.trainer, "optimizer", None),
            request_stop=self._request_stop,
        )
