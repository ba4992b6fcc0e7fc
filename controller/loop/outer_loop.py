"""Runs an inner loop up to the next step at which anything is due, and does that.

`_boundary` is all that happens between two inner loops, in order.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from controller.checkpoints.manifest import Checkpoint
from controller.errors import EpicycleError, RunError
from controller.hooks import dispatch
from controller.hooks.base import Hook, State
from controller.hooks.hook_set import HookSet
from controller.loop import testing, timeline_recorder
from controller.loop.patience import Patience
from controller.loop.progress import Progress
from controller.loop.rate import Rate
from controller.loop.saver import Saver
from controller.loop.scoring import Evaluations
from controller.loop.summariser import Summariser
from controller.loop.watchdog import Place
from controller.policy.cadence import Clock, Throttle
from controller.policy.schedule import Schedule
from controller.records import directory, journal, stop
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance
from controller.runners.base import Evaluator, Tester, Trainer
from controller.support.stopping import StopToken

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Result:
    """How a launch ended. A failure raises instead."""

    status: str  # "complete", "stopped early" or "interrupted"
    reason: str | None
    step: int
    metrics: Mapping[str, float]
    exit_code: int


@dataclasses.dataclass
class OuterLoop:
    """One launch. `_saved` is the state in the checkpoint that it resumed from, if any."""

    _trainer: Trainer
    _evaluators: Mapping[str, Evaluator]
    _hooks: HookSet
    _interruption: StopToken
    _clock: Clock
    _run: directory.RunDirectory
    _progress: Progress
    _saved: Any
    _settings: stop.Settings
    _tester: Tester | None
    _provenance: Provenance | None

    def __post_init__(self) -> None:
        trainer, hooks, clock, run = self._trainer, self._hooks, self._clock, self._run
        progress, saved, settings = self._progress, self._saved, self._settings
        self._first_step = progress.step
        self._test_scores: dict[str, float] = {}
        self._config = settings.config.values() if settings.config else {}
        log, cadence = run.logs[TRAIN_SPLIT], hooks.cadences[hooks.summary_name]
        self._summariser = Summariser(trainer, log, cadence, clock, saved, progress.step)
        saved_step = progress.step if saved else None
        self._saver = Saver(trainer, run, saved_step, hooks.checkpoint.background)
        rules = hooks.evaluation
        throttle = Throttle(rules.throttle_secs, rules.max_time_share, clock())
        self._evaluations = Evaluations(self._evaluators, run, rules.eval_steps, throttle, clock)
        self._patience = Patience(hooks.stopping, trainer, self._evaluators, rules.eval_steps)
        after_plateaus = hooks.plateau.multiplier if hooks.plateau.patience else None
        self._rate = Rate(trainer, run, progress, self._saver, after_plateaus)
        self._schedule = Schedule(hooks.cadences, clock)
        run.timesheet.follow_input_wait(trainer.input_wait_secs)
        self._judged_revision = self._pruned_revision = -1

    def run(self, steps_per_loop: int, deadline: float) -> Result:
        started = []
        try:
            for hook in self._hooks:
                hook.on_start(self._state())
                started.append(hook)
            if self._hooks.callbacks:
                self._hooks.callbacks.begin_training(self._trainer)
            self._hooks.save_states()  # State that cannot be saved should not wait for a save.
            self._schedule.restart((self._saved or {}).get("secs_waited"))
            self._first_boundary()
            while not (self._progress.is_ending or self._interruption):
                if self._inner_loop(steps_per_loop, deadline):
                    self._boundary(self._schedule.due(self._progress.step))
            self._boundary(())  # A stop that came late in the last one still needs its checkpoint.
            result = self._conclude()
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._saver.close()
            failure = dispatch.end_all(started, self._state())
        if failure:
            self._fail(failure)
            raise failure
        return result

    def locate(self) -> Place:
        """From any thread."""
        step, activity = int(self._trainer.step), self._run.timesheet.activity
        is_writing = self._saver.is_writing or activity == "saving"
        tests = self._tester.evaluators if self._tester else {}
        counts = [each.batches_scored for each in {**self._evaluators, **tests}.values()]
        return Place(step, activity, None if None in counts else sum(counts), is_writing)

    def _inner_loop(self, steps_per_loop: int, deadline: float) -> bool:
        """Returns whether it took a step. A stop may come while it waits for its first batch."""
        progress, callbacks = self._progress, self._hooks.callbacks
        step, left = progress.step, progress.train_steps - progress.step
        if callbacks:
            callbacks.before_steps(step)
        if progress.is_ending:
            return False
        # Averages cover the steps since the last summary, or for Keras callbacks the epoch so far.
        keep = callbacks.is_mid_epoch(step) if callbacks else self._summariser.is_pending
        began = self._clock()
        at_most = 1 if self._summariser.is_postponed else min(left, steps_per_loop)
        length = self._schedule.loop_length(step, at_most, deadline - began)
        with (
            self._run.timesheet.charging("training"),
            timeline_recorder.recording_loop(self._trainer, self._run.timeline, progress),
        ):
            averages = self._summariser.train(
                step, length, is_last=length == left, keep_averages=keep
            )
        if (reached := int(self._trainer.step)) == step:
            return False
        progress.advance(reached, averages)
        self._schedule.rate.measure(progress.step - step, self._clock() - began)
        self._run.timesheet.heartbeat.check()
        # The limit applies only from here, so that every launch makes progress.
        self._interruption.run_out_of_time_in(deadline - self._clock())
        if callbacks:
            callbacks.after_steps(reached, self._trainer)
        return True

    def _boundary(self, due: Collection[str]) -> None:
        """Safe to repeat at one step. The trainer has checked that its weights are finite.

        A checkpoint holds its step's hook state, and is safe before evaluation begins.
        """
        progress, hooks, schedule = self._progress, self._hooks, self._schedule
        progress.evaluation_due |= hooks.evaluation_name in due

        if hooks.summary_name in due or progress.is_ending or self._summariser.is_postponed:
            self._summarise()
            schedule.mark_done(hooks.summary_name, due)

        hooks.call(due, schedule, self._state)

        self._saver.poll()
        is_cut_short = self._interruption and progress.step > self._first_step
        if hooks.checkpoint_name in due or progress.is_ending or is_cut_short:
            self._save()
            schedule.mark_done(hooks.checkpoint_name, due)

        if hooks.evaluation_name in due or progress.is_ending:
            self._evaluate()
            schedule.mark_done(hooks.evaluation_name, due)

        if self._run.is_among_the_best(progress.step):
            self._save()
        self._stop_if_out_of_patience()
        self._end_epoch()
        self._rate.follow_scores()
        self._prune()
        progress.scores = self._run.scores.latest()

    def _first_boundary(self) -> None:
        """After a restart, only what the checkpoint came too early for."""
        progress, evaluation = self._progress, self._hooks.evaluation_name
        due = self._schedule.due(progress.step)
        if self._saved:  # The checkpoint was written before these two clocks could start again.
            self._schedule.mark_done(self._hooks.checkpoint_name, due)
            self._schedule.mark_done(evaluation, due if progress.evaluation_due else ())
        if self._saved and self._trainer.begins_anew:  # This step's weights were another's.
            due = set()
        elif self._saved and self._run.scores.missing_splits(progress.step):
            due = {evaluation} if progress.evaluation_due or evaluation in due else set()
        elif self._saved:
            due = set()
            if self._evaluators and not progress.evaluation_reported:
                self._report_evaluation([hook for hook in self._hooks if hook.state_dict()])
        self._boundary(due)
        if self._saved and progress.stop_reason:
            _log.info(
                "This run has already stopped early. To train it further, change train_steps, "
                "or the setting behind the reason below and name the run with --model_dir."
            )
        elif self._saved and progress.is_ending:
            _log.info(
                "This run is already complete. Raise train_steps to train it further, or choose "
                "another --model_dir to start again."
            )

    def _summarise(self) -> None:
        progress = self._progress
        if row := self._summariser.write(
            progress.step, progress.averages, is_last=progress.is_ending
        ):
            state = self._state(row.metrics)
            for hook in self._hooks:
                hook.on_summary(state)

    def _save(self) -> None:
        def report(checkpoint: Checkpoint) -> None:
            for hook in self._hooks:
                hook.on_checkpoint(dataclasses.replace(state, checkpoint=checkpoint.prefix))

        if self._saver.saved_step != self._progress.step:
            self._saver.wait()
            state = self._state()
            of_hooks, tensors = self._hooks.save_states()
            own = {"hooks": of_hooks, **self._progress.save(), **self._summariser.save()}
            own["secs_waited"] = self._schedule.secs_waited()
            if self._provenance:
                own["provenance"] = self._provenance.as_json()
            self._saver.save(state.step, own, tensors, on_commit=report)

    def _evaluate(self) -> None:
        step, is_last = self._progress.step, self._progress.is_ending
        if self._interruption or not self._evaluations.may_run(step, is_last=is_last):
            return
        self._saver.wait()
        if self._evaluations.run(step, self._interruption.__bool__):
            self._report_evaluation(self._hooks)

    def _report_evaluation(self, hooks: Iterable[Hook]) -> None:
        self._progress.evaluation_reported, state = True, self._state()
        if listening := [hook for hook in hooks if dispatch.overrides(hook, "on_evaluation")]:
            with self._trainer.as_scored():
                for hook in listening:
                    hook.on_evaluation(state)

    def _stop_if_out_of_patience(self) -> None:
        rule, scores = self._hooks.stopping, self._run.scores
        if rule.patience is None or scores.objective is None:
            return
        self._run.refresh_scores()
        if scores.revision == self._judged_revision:
            return
        self._judged_revision = scores.revision
        if reason := self._patience.why_stop(scores):
            self._request_stop(reason)

    def _end_epoch(self) -> None:
        callbacks, step = self._hooks.callbacks, self._progress.step
        if not (callbacks and callbacks.is_epoch_over(step, is_ending=self._progress.is_ending)):
            return
        scores = {} if self._run.scores.missing_splits(step) else self._run.scores.at(step)
        if scores and not callbacks.has_seen_evaluation(step) and not self._interruption:
            self._evaluations.repeat(step, self._interruption.__bool__)  # After a restart.
        if not self._interruption:
            callbacks.end_epoch(self._trainer, scores)

    def _prune(self) -> None:
        """When scores have changed. Pruning after a save is part of that save."""
        if self._progress.is_ending or self._interruption:
            self._saver.wait()
        elif self._saver.is_busy or self._run.scores.revision == self._pruned_revision:
            return
        self._run.prune()
        self._pruned_revision = self._run.scores.revision

    def _request_stop(self, reason: str) -> None:
        if not self._progress.is_ending:
            self._progress.stop_reason = str(reason)
            self._run.record_stop(self._settings.stop(self._progress.step, str(reason)))

    def _state(self, averages: Mapping[str, float] | None = None) -> State:
        progress = self._progress
        return State(
            step=progress.step,
            train_steps=progress.train_steps,
            model=self._trainer.model,
            metrics={**(averages or progress.averages), **self._run.scores.latest()}
            | self._test_scores,
            model_dir=self._run.path,
            status=progress.status,
            config=self._config,
            optimizer=self._trainer.optimizer,
            request_stop=self._request_stop,
            set_rate_multiplier=self._rate.set_multiplier,
        )

    def _conclude(self) -> Result:
        progress, interruption = self._progress, self._interruption
        if self._tester and not interruption:
            run = self._run
            with run.timesheet.charging("evaluating"):
                limits = run.path, run.scores.objective, interruption.__bool__
                self._test_scores = testing.score_the_best(self._tester, *limits)
        if interruption.has_failed:
            raise RunError(str(interruption.reason))
        exit_code = interruption.exit_code
        if self._hooks.callbacks and not exit_code:
            self._hooks.callbacks.end_training(self._trainer)
        reason = interruption.reason if exit_code else progress.stop_reason
        progress.status = journal.STOPPED_EARLY if progress.stop_reason else journal.COMPLETE
        if exit_code:
            progress.status = journal.INTERRUPTED
        self._run.record_ending(progress.status, reason)
        return Result(progress.status, reason, progress.step, self._state().metrics, exit_code)

    def _fail(self, error: BaseException) -> None:
        """Saves nothing more. A save already in flight holds good state, and is let finish."""
        self._progress.status = journal.FAILED
        reason = error.message if isinstance(error, EpicycleError) else repr(error)
        try:
            self._saver.wait()
        finally:
            try:
                self._run.record_ending(journal.FAILED, reason)
            except OSError as unwritable:  # A full disk must not hide the first error.
                _log.warning("Could not record the failure in run.json: %s", unwritable)
