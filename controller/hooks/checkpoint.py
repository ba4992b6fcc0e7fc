"""Saves checkpoints."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import gin

from controller.errors import RunError
from controller.hooks.base import BuiltinHook, Stage, State
from controller.policy.retention import Retention
from controller.records import claim
from controller.runners.base import Snapshot
from controller.support import checks


@gin.configurable
class CheckpointHook(BuiltinHook):
    """Saves `ckpt-<step>`. A checkpoint stays while any of the rules below keeps it.

    Args:
      max_to_keep: Keep this many of the newest. None keeps all.
      keep_best: Keep this many of the best by `Experiment.best_metric`.
      keep_every_steps: Keep the first at or after each multiple of this.
      keep_every_secs: Keep one for each stretch of this many seconds.
      keep_unevaluated: Keep up to this many that a continuous evaluator has yet to score.
      background: Go on training while a snapshot is written.
    """

    stage = Stage.CHECKPOINT

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int] | None = None,
        max_to_keep: int | None = 5,
        keep_best: int = 1,
        keep_every_steps: int | None = None,
        keep_every_secs: float | None = None,
        keep_unevaluated: int = 20,
        background: bool = True,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs, at_steps=at_steps)
        self.retention = Retention(
            checks.optional_integer(
                "CheckpointHook.max_to_keep", max_to_keep, hint="To keep all, write None."
            ),
            checks.integer("CheckpointHook.keep_best", keep_best, minimum=0),
            checks.optional_integer("CheckpointHook.keep_every_steps", keep_every_steps),
            checks.optional_positive("CheckpointHook.keep_every_secs", keep_every_secs),
            checks.integer("CheckpointHook.keep_unevaluated", keep_unevaluated, minimum=0),
        )
        self._background = checks.boolean("CheckpointHook.background", background)
        self._in_flight: concurrent.futures.Future[State] | None = None

    @property
    def is_saving(self) -> bool:
        return self._in_flight is not None

    def on_start(self, state: State) -> None:
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self.saved_step = max(self.run.store.checkpoints, default=None)

    def at_boundary(self, due: bool) -> None:
        run = self.run
        if self._in_flight and self._in_flight.done():
            self.wait()
        if due or run.is_ending or (run.interruption and run.step > run.first_step):
            self.save()

    def on_end(self, state: State) -> None:
        self._writer.shutdown()

    def save(self) -> None:
        run = self.run
        if self.saved_step == run.step:
            return
        self.wait()
        with run.timesheet.charging("saving"):
            snapshot = run.trainer.snapshot()
            job = (snapshot, run.checkpoint_state(snapshot), run.state(), self.doomed(run.step))
            self.saved_step = run.step
            self._in_flight = self._writer.submit(self._write, *job)
            self._in_flight.add_done_callback(self._halt_on_failure)
        if not (self._background and snapshot.is_frozen):
            self.wait()

    def wait(self) -> None:
        """Returns once nothing is in flight. Raises what made the write fail."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            with self.run.timesheet.charging("saving"):
                state = in_flight.result()
            for hook in self.run.hooks:
                hook.on_checkpoint(state)

    def doomed(self, new_step: int | None = None) -> list[int]:
        """The checkpoints that no rule keeps, once that of `new_step` is committed."""
        run = self.run
        times = {step: checkpoint.time for step, checkpoint in run.store.checkpoints.items()}
        if new_step is not None:
            times[new_step] = time.time()
        # The claim is read first: an evaluator records its score before it lets go.
        is_claimed = not run.evaluators and claim.is_held(run.directory)
        run.refresh_scores()
        unevaluated = run.scores.unevaluated(times) if is_claimed else []
        reasons = self.retention.reasons(times, run.scores.rank(times), unevaluated)
        return [step for step, why in reasons.items() if not why]

    def _write(self, snapshot: Snapshot, saved: Any, state: State, doomed: list[int]) -> State:
        run = self.run
        try:
            run.sync_logs()  # A restart from this checkpoint will not write these rows again.
            checkpoint = run.store.save(state.step, snapshot.write, saved, run.launch.number)
            run.journal.has_committed, run.journal.format = True, checkpoint.format
            run.store.delete(doomed)
        except OSError as error:
            raise RunError(f"Could not write to {run.directory}: {error}") from error
        return dataclasses.replace(state, checkpoint=checkpoint.prefix)

    def _halt_on_failure(self, write: concurrent.futures.Future[State]) -> None:
        if write.exception():
            self.run.trainer.halt()
