"""The Controller: run an inner loop up to the next step at which anything is due, and do that.

`Controller.run` resumes and opens the run directory. `_Loop` then trains, and its `_boundary` is
all that happens between two inner loops, in order.
"""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import gin
import orbit
import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import ConfigError, EpicycleError, RunError
from controller.hooks import dispatch
from controller.hooks.base import Hook, State
from controller.hooks.lineup import Lineup
from controller.policy import durations
from controller.policy.cadence import Clock, Throttle
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.policy.schedule import Schedule
from controller.records import directory, journal, stop, stored_config
from controller.records.config import Config
from controller.records.metrics import TRAIN_SPLIT
from controller.runners import chronicler, plain, testing, watchdog
from controller.runners.base import Evaluator, Tester, Trainer
from controller.runners.progress import Progress
from controller.runners.rate import Rate
from controller.runners.saver import Saver
from controller.runners.scoring import Evaluations
from controller.runners.summariser import Summariser
from controller.runners.watchdog import Place
from controller.support import checks, files, locks
from controller.support.interruption import Interruption

_log = logging.getLogger("epicycle")

Display = Callable[[Progress], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass(frozen=True)
class Result:
    """How a launch ended. A failure raises instead."""

    status: str  # "complete", "stopped early" or "interrupted"
    reason: str | None
    step: int
    metrics: Mapping[str, float]
    exit_code: int


@gin.configurable(allowlist=["steps_per_loop"])
class Controller:
    """Runs an Orbit trainer in inner loops that end exactly where a hook is due.

    Args:
      trainer: Its `train(n)` takes n steps, adds n to `global_step`, and returns their averages.
      model_dir: The run directory. A run that is there already is resumed.
      global_step: The trainer's count of steps.
      checkpoint: Everything the trainer needs in order to resume.
      evaluators: By split. None stands for a split that another process scores.
      hooks: Added to the built-in hooks. A built-in hook listed here replaces the default one.
      steps_per_loop: The most steps in one inner loop.
      best_metric: "<split>/<name>" of the metric that picks the best checkpoint, or None.
      best_mode: "min" or "max". Optional for a name that ends in "loss".
      max_run_secs: Save and stop once `run` has taken this long.
      clock: Returns the time in seconds.
      stall_secs: Save what is whole, and fail, after this long without progress.
      steps_per_epoch: For durations such as '2 epochs', with a trainer of your own.
      tester: An Experiment gives this, for its Task's test splits.
    """

    def __init__(
        self,
        *,
        trainer: orbit.AbstractTrainer,
        model_dir: str | os.PathLike[str],
        global_step: tf.Variable | None = None,
        checkpoint: tf.train.Checkpoint | None = None,
        evaluators: Mapping[str, orbit.AbstractEvaluator | None] | None = None,
        hooks: Iterable[Hook] = (),
        steps_per_loop: int | str = 1000,
        best_metric: str | None = DEFAULT_BEST_METRIC,
        best_mode: str | None = None,
        max_run_secs: float | None = None,
        clock: Clock = time.monotonic,
        stall_secs: float | None = None,
        steps_per_epoch: float | None = None,
        tester: Tester | None = None,
    ) -> None:
        self._directory = files.checkpoint_directory(model_dir)
        self._trainer = plain.managed_trainer(trainer, global_step, checkpoint)
        self._splits = list(evaluators or {})
        self._evaluators = plain.managed_evaluators(evaluators or {})
        self._steps_per_loop = durations.checked("Controller.steps_per_loop", steps_per_loop)
        self._epoch = durations.checked_epoch("steps_per_epoch", steps_per_epoch)
        self._tester = tester
        self._objective = Objective.checked(best_metric, best_mode, self._splits)
        self._hooks = Lineup(hooks, self._objective)
        if self._hooks.callbacks and self._trainer.model is None:
            raise ConfigError("Keras callbacks need a Task, or controller.fit.")
        self._max_run_secs = checks.optional_positive("max_run_secs", max_run_secs) or math.inf
        self._clock, self._stall_secs = clock, checks.optional_positive("stall_secs", stall_secs)
        self._interruption = Interruption(self._trainer.halt)

    def run(
        self,
        train_steps: int | str,
        *,
        startup_secs: float = 0.0,
        config: Config | None = None,
        display: Display = contextlib.nullcontext,
    ) -> Result:
        """Trains up to step `train_steps`. `startup_secs` already spent count as run time."""
        length = durations.checked_length("train_steps", train_steps)
        scale = durations.Scale(length, lambda: self._epoch or self._trainer.steps_per_epoch())
        train_steps, steps_per_loop = scale.steps(length), scale.steps(self._steps_per_loop)
        self._hooks.count_steps(scale)
        self._check_plateau()
        began, deadline = time.monotonic(), self._clock() + self._max_run_secs - startup_secs
        trainer, path = self._trainer, self._directory
        limits = watchdog.Limits(lambda: self._clock() >= deadline, self._stall_secs)
        self._hooks.check_states()
        self._interruption = Interruption(trainer.halt)
        with self._interruption.watching(), locks.for_trainer(path, bool(self._evaluators)):
            record, store = journal.Journal.read(path), CheckpointStore(path)
            checkpoint = store.newest_whole(
                had_checkpoints=record.has_committed, verified=trainer.built_from
            )
            reread = trainer.count_batches_reread
            with watchdog.watching(limits, self._interruption, lambda: Place(batches=reread())):
                progress, saved = self._resume(checkpoint, train_steps)
            settings = self._stop_settings(train_steps, config)
            if record.stop and record.stop.step == progress.step:
                holds = record.stop.holds(settings, stored_config.read(path) if config else None)
                progress.stop_reason = record.stop.reason if holds else None
            record.stop = settings.stop(progress.step, progress.stop_reason)
            self._add_launch(record, store, progress, startup_secs + time.monotonic() - began)
            runners: dict[str, Any] = {TRAIN_SPLIT: trainer, **self._evaluators}
            writers = {split: each.summaries.writer for split, each in runners.items()}
            start = chronicler.start_of(trainer, record, progress, config)
            with directory.opened(
                store, record, writers, lambda: int(trainer.step), config, start
            ) as opened:
                parts = trainer, self._evaluators, self._hooks, self._interruption, self._clock
                # Beside a separate evaluator, only that one learns which checkpoint is the best.
                tester = self._tester if self._evaluators or not self._splits else None
                loop = _Loop(*parts, opened, progress, saved, settings, tester)
                with (
                    watchdog.watching(limits, self._interruption, loop.locate, opened),
                    display(progress),
                    trainer.summaries.recording_now(),
                ):
                    return loop.run(steps_per_loop, deadline)

    def interrupt(self, signal_number: int) -> None:
        """From any thread, makes `run` save and return as that signal would."""
        self._interruption.stop_on(signal_number)

    def _check_plateau(self) -> None:
        rules, hooks = self._hooks.evaluation, self._hooks
        if hooks.plateau.patience:
            self._trainer.set_rate_multiplier(hooks.plateau.factor)  # Which a trainer may refuse.
            by_clock = rules.throttle_secs or rules.max_time_share
            if by_clock or hooks.cadences[hooks.evaluation_name].every_secs or not self._evaluators:
                _log.warning(
                    "PlateauHook follows evaluations that depend on the clock or on another "
                    "process, so the weights may differ from run to run."
                )

    def _resume(self, checkpoint: Checkpoint | None, train_steps: int) -> tuple[Progress, Any]:
        """Changes no file, so that a checkpoint which does not fit is left as it was."""
        progress = Progress(int(self._trainer.step), train_steps)
        if saved := checkpoint and checkpoint.read_state():
            assert checkpoint is not None
            self._trainer.restore(checkpoint, saved.get("trainer"))
            self._hooks.load_states(saved["hooks"], checkpoint)
            progress.step = checkpoint.step
            progress.restore(saved)
            _log.info("Resuming from %s.", checkpoint.prefix)
        if not progress.is_ending:
            self._trainer.prepare()
        return progress, saved

    def _stop_settings(self, train_steps: int, config: Config | None) -> stop.Settings:
        hooks = self._hooks
        cadences = {
            name: hooks.cadences[name]
            for name in hooks.other_names
            if hooks.by_name[name]._is_a_setting
        }
        patience = hooks.stopping.patience, hooks.stopping.min_delta
        return stop.Settings(train_steps, *patience, self._objective, cadences, config)

    def _add_launch(
        self, record: journal.Journal, store: CheckpointStore, progress: Progress, secs: float
    ) -> None:
        last = max((each.launch for each in store.checkpoints.values()), default=0)
        record.add_launch(last, progress.step, evaluates=bool(self._evaluators), startup_secs=secs)
        record.has_committed = bool(store.checkpoints)
        record.train_steps, record.eval_splits = progress.train_steps, self._splits
        record.test_splits = list(self._tester.writers) if self._tester else []
        late = record.late_multipliers
        progress.rate_multiplier = late.get(str(progress.step), progress.rate_multiplier)
        record.late_multipliers = {at: x for at, x in late.items() if int(at) <= progress.step}
        record.retention = self._hooks.checkpoint.retention
        record.choose_by(self._objective)


@dataclasses.dataclass
class _Loop:
    """One launch. `_saved` is the state in the checkpoint that it resumed from, if any."""

    _trainer: Trainer
    _evaluators: Mapping[str, Evaluator]
    _hooks: Lineup
    _interruption: Interruption
    _clock: Clock
    _run: directory.RunDirectory
    _progress: Progress
    _saved: Any
    _settings: stop.Settings
    _tester: Tester | None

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
            self._schedule.restart()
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
            chronicler.recording_loop(self._trainer, self._run.timeline, progress),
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
        if self._saved and self._run.scores.missing_splits(progress.step):
            due = {evaluation} if progress.evaluation_due or evaluation in due else set()
        elif self._saved:
            due = set()
            if self._evaluators and not progress.evaluation_reported:
                self._report_evaluation([hook for hook in self._hooks if hook.state_dict()])
        self._boundary(due)
        if self._saved and progress.stop_reason:
            _log.info(
                "This run has already stopped early. To train it further, change train_steps, "
                "or the gin setting behind the reason below and name the run with --model_dir."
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
        # A head that has stopped improving is how a frozen phase is meant to end.
        thawed = (x for at, x in scores.history.items() if at >= (self._trainer.unfreeze_at or 0))
        waited = scores.objective.evaluations_without_gain(thawed, rule.min_delta)
        if waited >= rule.patience:
            self._request_stop(
                f"{scores.objective.metric} has not improved in {waited} evaluations "
                f"(EarlyStoppingHook.patience = {rule.patience})"
            )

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
