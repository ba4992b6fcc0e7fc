"""One launch's hold on a run directory: what the Controller and the built-in hooks share."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from controller.checkpoints import nests
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.hooks.base import BuiltinHook, Hook, State
from controller.hooks.checkpoint import CheckpointHook
from controller.hooks.dispatch import Hooks
from controller.policy.cadence import Clock
from controller.policy.objective import Objective
from controller.records import journal
from controller.records.metrics import TRAIN_SPLIT
from controller.records.scores import Scores
from controller.records.split_log import SplitLog
from controller.records.timesheet import Timesheet
from controller.runners.base import Evaluator, Snapshot, Trainer
from controller.support import locks
from controller.support.interruption import Interruption

_log = logging.getLogger("epicycle")


class Run:
    def __init__(
        self,
        *,
        directory: str,
        trainer: Trainer,
        evaluators: Mapping[str, Evaluator | None],
        hooks: Hooks,
        train_steps: int,
        clock: Clock,
    ) -> None:
        self.directory = directory
        self.trainer = trainer
        self.evaluators = {split: each for split, each in evaluators.items() if each is not None}
        self.hooks = hooks
        self.train_steps = train_steps
        self.clock = clock
        self.interruption = Interruption(trainer.halt)
        self.status = journal.RUNNING
        self.step = self.first_step = 0
        self.stop_reason: str | None = None
        self.training_secs = 0.0
        self.wants_one_step = False
        self.evaluation_due_step: int | None = None
        self.saved_state: dict[str, Any] = {}  # Of the checkpoint that the launch resumed from.
        self._eval_splits = list(evaluators)
        self._metrics_step: int | None = None
        self._reported_step: int | None = None

    @property
    def is_ending(self) -> bool:
        return self.step >= self.train_steps or self.stop_reason is not None

    @contextlib.contextmanager
    def opened(self, objective: Objective | None, startup_secs: float) -> Iterator[None]:
        """Locks the directory and resumes. Changes nothing until the checkpoint has loaded."""
        with contextlib.ExitStack() as cleanup:
            began = time.monotonic()
            cleanup.enter_context(locks.training_lock(self.directory))
            if self.evaluators:
                cleanup.enter_context(locks.evaluation_lock(self.directory))
            self.journal = journal.Journal.read(self.directory)
            self.store = CheckpointStore(self.directory)
            self._resume(
                self.store.newest_whole(
                    had_checkpoints=self.journal.has_committed, verified=self.trainer.built_from
                )
            )
            if self.step < self.train_steps:
                self.trainer.prepare()
            self.store.recover()
            self._open_logs(cleanup)
            self._enter_in_journal(objective, startup_secs + time.monotonic() - began)
            self.scores = Scores(self.directory, self.journal, objective)
            self.timesheet = Timesheet(self.directory, self.journal, self.trainer.read_step)
            cleanup.callback(self.timesheet.heartbeat.stop)
            for hook in self.hooks:
                if isinstance(hook, BuiltinHook):
                    hook.run = self
            self._honour_earlier_stop()
            yield

    def state(self) -> State:
        return State(
            step=self.step,
            train_steps=self.train_steps,
            model=self.trainer.model,
            metrics={**self.training_metrics(), **self.scores.latest()},
            model_dir=self.directory,
            status=self.status,
            request_stop=self.request_stop,
        )

    def training_metrics(self) -> Mapping[str, float]:
        """Read once a step, so that hooks after the summary still see what it wrote."""
        if self._metrics_step != self.step:
            self._metrics_step, self._metrics = self.step, self.trainer.averages()
        return self._metrics

    def request_stop(self, reason: str) -> None:
        if not self.is_ending:
            self.stop_reason = str(reason)
            settings = self.hooks.stop_settings(self.train_steps)
            self.journal.stop = journal.Stop(self.step, self.stop_reason, settings)
            self.timesheet.write()

    def cut_next_loop_short(self) -> None:
        self.wants_one_step = True

    def refresh_scores(self) -> None:
        if not self.evaluators:
            self.scores.refresh()

    def report_evaluation(self, hooks: Iterable[Hook]) -> None:
        self._reported_step = self.step
        state = self.state()
        for hook in hooks:
            hook.on_evaluation(state)

    def checkpoint_state(self, snapshot: Snapshot) -> dict[str, Any]:
        return {
            "trainer": snapshot.state,
            "hooks": self.hooks.save_states(),
            "metrics": nests.encode(self.training_metrics(), "metrics"),
            "evaluation_due": self.evaluation_due_step == self.step,
            "evaluation_reported": self._reported_step == self.step,
        }

    def sync_logs(self) -> None:
        for log in (self.train_log, *self.eval_logs.values()):
            log.sync()

    def close(self, status: str, reason: str | None) -> None:
        self.status, self.journal.status, self.journal.reason = status, status, reason
        self.timesheet.write()

    def _resume(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.saved_state = checkpoint.read_state()
            self.trainer.restore(checkpoint, self.saved_state.get("trainer"))
            self.hooks.load_states(self.saved_state["hooks"])
            self._metrics_step = checkpoint.step
            self._metrics = nests.decode(self.saved_state["metrics"])
            self.journal.has_committed = True
            _log.info("Resuming from %s.", checkpoint.prefix)
        self.step = self.first_step = self.trainer.read_step()

    def _open_logs(self, cleanup: contextlib.ExitStack) -> None:
        last_kept = self.step if self.saved_state else -1
        self.train_log = SplitLog(self.directory, TRAIN_SPLIT, self.trainer.summaries.writer)
        self.train_log.open(lambda row: row.step <= last_kept, events_up_to=last_kept)
        cleanup.callback(self.train_log.close)
        if self.train_log.last_step == self.step:
            self.trainer.reset_averages()  # An early stop summarises after its checkpoint.
        self.eval_logs = {}
        for split, evaluator in self.evaluators.items():
            log = self.eval_logs[split] = SplitLog(
                self.directory, split, evaluator.summaries.writer
            )
            log.open(
                lambda row: (
                    row.step <= last_kept and self.journal.still_stands(row.step, row.launch)
                )
            )
            cleanup.callback(log.close)

    def _enter_in_journal(self, objective: Objective | None, startup_secs: float) -> None:
        numbers = [launch.number for launch in self.journal.launches]
        numbers += [checkpoint.launch for checkpoint in self.store.checkpoints.values()]
        activities = dict.fromkeys(("training", "saving", "evaluating", "other"), 0.0)
        self.launch = journal.Launch(
            number=max(numbers, default=0) + 1,
            evaluates=bool(self.evaluators),
            first_step=self.step,
            last_step=self.step,
            started=time.time() - startup_secs,
            updated=time.time(),
            seconds={"start-up": startup_secs, **activities},
        )
        self.journal.launches.append(self.launch)
        self.journal.status, self.journal.reason = journal.RUNNING, None
        self.journal.train_steps = self.train_steps
        self.journal.eval_splits = self._eval_splits
        self.journal.objective = objective
        self.journal.retention = self.hooks.only(CheckpointHook).retention

    def _honour_earlier_stop(self) -> None:
        stop, settings = self.journal.stop, self.hooks.stop_settings(self.train_steps)
        if stop and stop.step == self.step and stop.settings == settings:
            self.stop_reason = stop.reason
        else:
            self.journal.stop = None
