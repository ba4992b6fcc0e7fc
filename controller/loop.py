"""The Controller: cut the loop, run it, call the hooks that are due."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Collection, Iterable, Mapping

import gin
import orbit
import tensorflow as tf

from controller.errors import EpicycleError
from controller.hooks.base import BuiltinHook, Hook
from controller.hooks.checkpoint import CheckpointHook
from controller.hooks.evaluation import EvalHook
from controller.hooks.lineup import line_up
from controller.policy.cadence import Clock, StepRate
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.records import journal
from controller.run import Run
from controller.runners import plain
from controller.support import checks, files

_log = logging.getLogger("epicycle")

_MAX_LOOP = 2**31 - 1  # Orbit passes a loop's length as an int32.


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
        steps_per_loop: int = 1000,
        best_metric: str | None = DEFAULT_BEST_METRIC,
        best_mode: str | None = None,
        max_run_secs: float | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._directory = files.checkpoint_directory(model_dir)
        self._trainer = plain.managed_trainer(trainer, global_step, checkpoint)
        self._evaluators = plain.managed_evaluators(evaluators or {})
        self._steps_per_loop = checks.integer("Controller.steps_per_loop", steps_per_loop)
        self._objective = Objective.checked(best_metric, best_mode, list(self._evaluators))
        self._hooks = line_up(hooks, self._objective, clock)
        self._max_run_secs = checks.optional_positive("max_run_secs", max_run_secs) or math.inf
        self._clock = clock

    def run(self, train_steps: int, *, startup_secs: float = 0.0) -> Result:
        """Trains up to step `train_steps`. `startup_secs` already spent count as run time."""
        self._deadline = self._clock() + self._max_run_secs - startup_secs
        self._rate = StepRate()
        self._run = run = Run(
            directory=self._directory,
            trainer=self._trainer,
            evaluators=self._evaluators,
            hooks=self._hooks,
            train_steps=checks.integer("train_steps", train_steps),
            clock=self._clock,
        )
        with run.interruption.watching(), run.opened(self._objective, startup_secs):
            started: list[Hook] = []
            try:
                with self._trainer.summaries.recording_now():
                    for hook in self._hooks:
                        hook.on_start(run.state())
                        started.append(hook)
                    self._train()
                    return self._conclude()
            except BaseException as error:
                self._fail(error)
                raise
            finally:
                for hook in started:
                    hook.on_end(run.state())

    def _train(self) -> None:
        run = self._run
        self._hooks.save_states()  # State that cannot be saved should not wait for a checkpoint.
        self._hooks.start_clocks()
        self._pick_up()
        while not run.is_ending and not run.interruption:
            self._inner_loop(self._loop_length())
            self._boundary(self._hooks.due(run.step))
        # A stop that came late in the last boundary still needs its checkpoint.
        self._boundary(())

    def _pick_up(self) -> None:
        """Does what is left of the boundary at which the launch starts."""
        run = self._run
        if not run.saved_state:
            self._boundary(self._hooks.due(run.step))
            return
        if run.scores.missing_splits(run.step):
            owed = run.saved_state["evaluation_due"] or self._evaluation in self._hooks.due(
                run.step
            )
            self._boundary([self._evaluation] if owed else ())
        else:
            if run.evaluators and not run.saved_state["evaluation_reported"]:
                # The checkpoint came first, so it lacks what hooks learnt from this evaluation.
                run.report_evaluation([hook for hook in self._hooks if hook.state_dict()])
            self._boundary(())
        if run.stop_reason:
            _log.info(
                "This run has already stopped early. To train it further, change the setting "
                "behind the reason below, and name the run with --model_dir."
            )
        elif run.is_ending:
            _log.info(
                "This run is already complete. Raise train_steps to train it further, or choose "
                "another --model_dir to start again."
            )

    def _loop_length(self) -> int:
        run = self._run
        if run.wants_one_step:
            run.wants_one_step = False
            return 1
        end = min(run.train_steps, self._hooks.next_step_due(run.step))
        length = int(min(end - run.step, self._steps_per_loop, _MAX_LOOP))
        secs = min(self._hooks.secs_until_due(), self._deadline - self._clock())
        return length if secs == math.inf else min(length, self._rate.steps_in(secs))

    def _inner_loop(self, length: int) -> None:
        run = self._run
        self._hooks.before_loop(run.step + length)
        began = self._clock()
        with run.timesheet.charging("training"):
            taken = self._trainer.advance(length)
        now = self._clock()
        run.step += taken
        run.training_secs += now - began
        self._rate.measure(taken, now - began)
        run.timesheet.heartbeat.check()
        # The limit applies only from here, so that every launch makes progress.
        if now >= self._deadline:
            run.interruption.run_out_of_time()
        elif self._deadline < math.inf:
            run.interruption.set_alarm(self._deadline - now)

    def _boundary(self, due: Collection[str]) -> None:
        run = self._run
        if self._evaluation in due:
            run.evaluation_due_step = run.step
        for hook, is_due in self._hooks.in_turn(due):
            if isinstance(hook, BuiltinHook):
                hook.at_boundary(is_due)
            elif is_due:
                hook(run.state())

    @property
    def _evaluation(self) -> str:
        return self._hooks.name_of(EvalHook)

    def _conclude(self) -> Result:
        run = self._run
        exit_code = 0
        if run.interruption:
            status, reason = journal.INTERRUPTED, run.interruption.reason
            exit_code = run.interruption.exit_code
        elif run.stop_reason:
            status, reason = journal.STOPPED_EARLY, run.stop_reason
        else:
            status, reason = journal.COMPLETE, None
        run.close(status, reason)
        return Result(status, reason, run.step, run.state().metrics, exit_code)

    def _fail(self, error: BaseException) -> None:
        """Saves nothing more. A save already in flight holds good state, and is let finish."""
        reason = error.message if isinstance(error, EpicycleError) else repr(error)
        try:
            self._run.status = journal.FAILED
            self._hooks.only(CheckpointHook).wait()
        finally:
            try:
                self._run.close(journal.FAILED, reason)
            except OSError as unwritable:  # A full disk must not hide the first error.
                _log.warning("Could not record the failure in run.json: %s", unwritable)
