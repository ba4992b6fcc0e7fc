"""The outer loop, which runs an inner loop up to the next step at which anything is due.

`OuterLoop._boundary` is all that happens between two inner loops, in order.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint, readable_prefix
from controller.errors import ConfigError, RunError
from controller.hooks import dispatch
from controller.hooks.base import Hook, State
from controller.hooks.hook_set import HookSet
from controller.loop import testing, timeline_recorder
from controller.loop.launch import Launch
from controller.loop.patience import Patience
from controller.loop.progress import Progress
from controller.loop.rate import RateAdjuster
from controller.loop.saver import Saver
from controller.loop.scoring import Evaluations
from controller.loop.summariser import Summariser
from controller.loop.watchdog import Position
from controller.policy.cadence import Throttle
from controller.policy.schedule import Schedule
from controller.records import journal, stop
from controller.records.checkpoint_state import CheckpointState
from controller.records.directory import RunDirectory
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance
from controller.runners.base import Evaluator, Tester, Trainer
from controller.types import MetricValues

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Result:
    """How a launch ended. A failure raises instead.

    Attributes:
      status: "complete", "stopped early" or "interrupted".
    """

    status: str
    reason: str | None
    step: int
    metrics: MetricValues
    exit_code: int


class OuterLoop:
    """Trains for one launch, and saves, summarises and evaluates between the inner loops.

    Args:
      tester: Scores the test splits when the run ends.
      run: The run directory, which is open.
      saved: The state in the checkpoint that the launch resumed from, if it did.
      stop_settings: What an early stop is recorded with, so that changing it lifts the stop.
      provenance: What each checkpoint records of the launch's code, settings and data.
    """

    def __init__(
        self,
        *,
        launch: Launch,
        trainer: Trainer,
        evaluators: Mapping[str, Evaluator],
        tester: Tester | None,
        hooks: HookSet,
        run: RunDirectory,
        progress: Progress,
        saved: CheckpointState | None,
        stop_settings: stop.StopSettings,
        provenance: Provenance | None,
    ) -> None:
        self._launch = launch
        self._stop = launch.stop
        self._trainer = trainer
        self._evaluators = evaluators
        self._tester = tester
        self._hooks = hooks
        self._listener = hooks.listener
        self._run = run
        self._progress = progress
        self._saved = saved
        self._stop_settings = stop_settings
        self._provenance = provenance
        self._config = stop_settings.config.values() if stop_settings.config else {}
        self._first_step = progress.step
        self._test_scores: dict[str, float] = {}
        # The revisions of the scores that early stopping and pruning last acted on.
        self._judged_revision = -1
        self._pruned_revision = -1

        self._schedule = Schedule(hooks.cadences, launch.clock)
        self._summariser = Summariser(
            trainer=trainer,
            log=run.logs[TRAIN_SPLIT],
            cadence=hooks.cadences[hooks.summary_name],
            saved=saved,
            step=progress.step,
        )
        self._saver = Saver(
            trainer=trainer,
            directory=run,
            writer=launch.executor("checkpoint"),
            saved_step=progress.step if saved else None,
            background=hooks.checkpoint.background,
        )
        rules = hooks.evaluation
        throttle = Throttle(rules.throttle_secs, rules.max_time_share, launch.clock())
        self._evaluations = Evaluations(
            evaluators=evaluators,
            run=run,
            eval_steps=rules.eval_steps,
            throttle=throttle,
            clock=launch.clock,
        )
        self._patience = Patience(
            rule=hooks.stopping, trainer=trainer, evaluators=evaluators, eval_steps=rules.eval_steps
        )
        self._rate = RateAdjuster(
            trainer=trainer, run=run, progress=progress, saver=self._saver, plateau=hooks.plateau
        )
        run.timesheet.follow_input_wait(trainer.input_wait_secs)

    def run(self, steps_per_loop: int) -> Result:
        """Trains until the run ends or a stop is requested."""
        started = []
        try:
            for hook in self._hooks:
                hook.on_start(self._state())
                started.append(hook)
            self._listener.begin_training(self._trainer)
            if write := self._listener.own_checkpoint(self._trainer):
                self._saver.save_aside(write)
            self._hooks.save_states()  # State that cannot be saved should fail now, not at a save.
            self._schedule.restart(self._saved.secs_waited if self._saved else None)
            self._update_last_step()
            self._first_boundary()
            while not (self._progress.is_ending or self._stop.is_requested()):
                if self._inner_loop(steps_per_loop):
                    self._boundary(self._schedule.due(self._progress.step))
            self._boundary(())  # A stop that came late in the last one still needs its checkpoint.
            result = self._conclude()
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            failure = dispatch.end_all(started, self._state())
        if failure:
            self._fail(failure)
            raise failure
        return result

    def locate(self) -> Position:
        """Returns where the launch is. The watchdog calls it from its own thread."""
        activity = self._run.timesheet.activity
        tests = self._tester.evaluators if self._tester else {}
        counts = [each.batches_scored for each in {**self._evaluators, **tests}.values()]
        return Position(
            step=int(self._trainer.step),
            activity=activity,
            batches=None if None in counts else sum(counts),
            is_writing=self._saver.is_writing or activity == "saving",
        )

    def _inner_loop(self, steps_per_loop: int) -> bool:
        """Trains up to the next step at which anything is due, and returns whether it took a step.

        It takes none if a stop comes while it waits for its first batch.
        """
        progress = self._progress
        step = progress.step
        self._listener.before_steps(step)
        if progress.is_ending:
            return False
        if why := self._trainer.why_outdated():
            if step > self._first_step:
                self._save()
            raise ConfigError(why)
        steps_left = progress.train_steps - step
        at_most = 1 if self._summariser.is_postponed else min(steps_left, steps_per_loop)
        length = self._schedule.loop_length(step, at_most, self._launch.secs_left())
        keep_averages = self._listener.keeps_averages(
            step, is_summary_pending=self._summariser.is_pending
        )
        self._summariser.before_loop(step + length, is_last=length == steps_left)

        began = self._launch.clock()
        with (
            self._run.timesheet.charging("training"),
            timeline_recorder.recording_loop(self._trainer, self._run.timeline, progress),
        ):
            num_steps = tf.constant(length, tf.int32)
            averages = self._trainer.train(num_steps, keep_averages=keep_averages)
        secs = self._launch.clock() - began

        reached = int(self._trainer.step)
        self._summariser.after_loop(reached, steps=reached - step, secs=secs)
        if reached == step:
            return False
        progress.advance(reached, averages)
        self._schedule.rate.measure(reached - step, secs)
        self._run.timesheet.heartbeat.check()
        # The time limit applies only from here, so that every launch makes progress.
        self._stop.run_out_of_time_in(self._launch.secs_left())
        self._update_last_step()
        self._listener.after_steps(reached, self._trainer)
        return True

    def _update_last_step(self) -> None:
        """Moves the run's end, if reading the data has shown that there is less of it."""
        self._progress.train_steps = self._listener.last_step(self._progress.train_steps)
        self._run.record_train_steps(self._progress.train_steps)

    def _boundary(self, due: Collection[str]) -> None:
        """Does what is `due` between two inner loops. It is safe to repeat at one step.

        The order matters: a checkpoint holds its step's hook state, and is committed before the
        evaluation begins. The trainer has checked already that its weights are finite.
        """
        progress = self._progress
        hooks = self._hooks
        progress.evaluation_due |= hooks.evaluation_name in due

        if hooks.summary_name in due or progress.is_ending or self._summariser.is_postponed:
            self._summarise()
            self._schedule.mark_done(hooks.summary_name, due)

        hooks.call(due, self._schedule, self._state)

        self._saver.poll()
        is_cut_short = self._stop.is_requested() and progress.step > self._first_step
        if hooks.checkpoint_name in due or progress.is_ending or is_cut_short:
            self._save()
            self._schedule.mark_done(hooks.checkpoint_name, due)

        if hooks.evaluation_name in due or progress.is_ending:
            self._evaluate()
            self._schedule.mark_done(hooks.evaluation_name, due)

        if self._run.is_among_the_best(progress.step):
            self._save()
        self._stop_if_out_of_patience()
        self._end_epochs()
        self._rate.follow_scores()
        self._prune()
        progress.scores = self._run.scores.latest()

    def _first_boundary(self) -> None:
        """Does what is due before the first step. After a restart, most of that has been done."""
        progress = self._progress
        due = self._schedule.due(progress.step)
        if not self._saved:
            self._boundary(due)
            return
        self._boundary(self._catch_up(due))
        if progress.stop_reason:
            _log.info(
                "This run has already stopped early. To train it further, change train_steps, "
                "or the setting behind the reason below and name the run with --model_dir."
            )
        elif progress.is_ending:
            _log.info(
                "This run is already complete. Raise train_steps to train it further, or choose "
                "another --model_dir to start again."
            )

    def _catch_up(self, due: Collection[str]) -> set[str]:
        """Returns what is still due at the checkpoint's step, since it came after the save."""
        progress = self._progress
        evaluation = self._hooks.evaluation_name
        # The checkpoint was written before these two clocks could start again.
        self._schedule.mark_done(self._hooks.checkpoint_name, due)
        self._schedule.mark_done(evaluation, due if progress.evaluation_due else ())
        if self._trainer.begins_anew:  # This step's weights were another model's.
            return set()
        if self._run.scores.missing_splits(progress.step):
            return {evaluation} if progress.evaluation_due or evaluation in due else set()
        if self._evaluators and not progress.evaluation_reported:
            self._report_evaluation([hook for hook in self._hooks if hook.state_dict()])
        return set()

    def _summarise(self) -> None:
        progress = self._progress
        row = self._summariser.write(progress.step, progress.averages, is_last=progress.is_ending)
        if row:
            state = self._state(row.metrics)
            for hook in self._hooks:
                hook.on_summary(state)

    def _save(self) -> None:
        """Begins to save this step's checkpoint, unless it has been saved."""
        if self._saver.saved_step == self._progress.step:
            return
        self._saver.wait()
        hook_view = self._state()
        hook_states, hook_tensors = self._hooks.save_states()
        state = dataclasses.replace(
            self._progress.as_state(),
            hooks=hook_states,
            summary_pending=self._summariser.is_pending,
            spike=self._summariser.largest_spike,
            secs_waited=self._schedule.secs_waited(),
            provenance=self._provenance.as_json() if self._provenance else None,
        )

        def report(checkpoint: Checkpoint) -> None:
            prefix = readable_prefix(checkpoint.prefix)
            for hook in self._hooks:
                hook.on_checkpoint(dataclasses.replace(hook_view, checkpoint=prefix))

        self._saver.save(self._progress.step, state, hook_tensors, on_commit=report)

    def _evaluate(self) -> None:
        step = self._progress.step
        if self._stop.is_requested():
            return
        if not self._evaluations.may_run(step, is_last=self._progress.is_ending):
            return
        self._saver.wait()
        if self._evaluations.run(step, self._stop.is_requested):
            self._report_evaluation(self._hooks)

    def _report_evaluation(self, hooks: Iterable[Hook]) -> None:
        """Calls `on_evaluation`, while the model has the weights that were scored."""
        self._progress.evaluation_reported = True
        state = self._state()
        listening = [hook for hook in hooks if dispatch.overrides(hook, "on_evaluation")]
        if listening:
            with self._trainer.as_scored():
                for hook in listening:
                    hook.on_evaluation(state)

    def _stop_if_out_of_patience(self) -> None:
        scores = self._run.scores
        if self._hooks.stopping.patience is None or scores.objective is None:
            return
        self._run.refresh_scores()
        if scores.revision == self._judged_revision:
            return
        self._judged_revision = scores.revision
        if reason := self._patience.why_stop(scores):
            self._stop_early(reason)

    def _end_epochs(self) -> None:
        """Ends an epoch that is over, and any after it that find no data left."""
        step = self._progress.step
        listener = self._listener
        while listener.is_epoch_over(step, is_ending=self._progress.is_ending):
            scores = {} if self._run.scores.missing_splits(step) else self._run.scores.at(step)
            was_scored_before = scores and not listener.has_seen_evaluation(step)
            if was_scored_before and not self._stop.is_requested():
                self._evaluations.repeat(step, self._stop.is_requested)
            if self._stop.is_requested():
                return
            listener.end_epoch(self._trainer, scores)

    def _prune(self) -> None:
        """Deletes the checkpoints that new scores make surplus. A save does its own pruning."""
        if self._progress.is_ending or self._stop.is_requested():
            self._saver.wait()
        elif self._saver.is_busy or self._run.scores.revision == self._pruned_revision:
            return
        self._run.prune()
        self._pruned_revision = self._run.scores.revision

    def _stop_early(self, reason: str) -> None:
        """Ends the run at this boundary. Unlike an interruption, this holds for later launches."""
        if not self._progress.is_ending:
            self._progress.stop_reason = str(reason)
            self._run.record_stop(self._stop_settings.stop(self._progress.step, str(reason)))

    def _state(self, averages: MetricValues | None = None) -> State:
        """Returns the run as hooks see it."""
        progress = self._progress
        averages = averages or progress.averages
        return State(
            step=progress.step,
            train_steps=progress.train_steps,
            model=self._trainer.model,
            metrics={**averages, **self._run.scores.latest(), **self._test_scores},
            model_dir=self._run.path,
            status=progress.status,
            config=self._config,
            optimizer=self._trainer.optimizer,
            request_stop=self._stop_early,
            set_rate_multiplier=self._rate.set_multiplier,
        )

    def _conclude(self) -> Result:
        """Scores the test splits of a run that has ended, and records how the launch ended."""
        progress = self._progress
        if self._tester and not self._stop.is_requested():
            with self._run.timesheet.charging("evaluating"):
                self._test_scores = testing.score_the_best(
                    self._tester,
                    self._run.path,
                    self._run.scores.objective,
                    self._stop.is_requested,
                )
        if self._stop.has_failed:
            raise RunError(str(self._stop.reason))
        exit_code = self._stop.exit_code
        if exit_code:
            progress.status = journal.INTERRUPTED
            reason = self._stop.reason
        else:
            self._listener.end_training(self._trainer)
            progress.status = journal.STOPPED_EARLY if progress.stop_reason else journal.COMPLETE
            reason = progress.stop_reason
        self._run.record_ending(progress.status, reason)
        return Result(progress.status, reason, progress.step, self._state().metrics, exit_code)

    def _fail(self, error: BaseException) -> None:
        """Records a failure, and saves nothing more. A save in flight is good, and may finish."""
        self._progress.status = journal.FAILED
        try:
            self._saver.wait()
        finally:
            try:
                self._run.record_failure(error)
            except OSError as unwritable:  # A full disk must not hide the first error.
                _log.warning("Could not record the failure in run.json: %s", unwritable)
