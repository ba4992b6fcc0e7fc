"""The Controller, which takes a launch from its newest checkpoint into the outer loop.

`Controller.run_within` is the whole way: check the settings, take the lock, resume, open the run
directory, and run `OuterLoop`.
"""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping

import gin
import orbit
import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.hooks.base import Hook
from controller.hooks.hook_set import HookSet
from controller.loop import orbit_adapters, timeline_recorder
from controller.loop.edits import PATIENCE_SETTINGS, Edits
from controller.loop.launch import Launch
from controller.loop.outer_loop import OuterLoop, Result
from controller.loop.patience import Patience
from controller.loop.progress import Progress
from controller.loop.watchdog import Position
from controller.policy import durations
from controller.policy.cadence import Clock
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.records import directory, journal, stop, stored_config
from controller.records.checkpoint_state import CheckpointState
from controller.records.config import Config
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import HOOKS
from controller.records.ranking.scores import Scores
from controller.runners.base import Tester
from controller.support import checks, files, locks

_log = logging.getLogger("epicycle")

Display = Callable[[Progress], contextlib.AbstractContextManager[object]]
FindEdits = Callable[[Checkpoint | None], Edits]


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
        self._trainer = orbit_adapters.managed_trainer(trainer, global_step, checkpoint)
        self._splits = list(evaluators or {})
        self._evaluators = orbit_adapters.managed_evaluators(evaluators or {})
        self._steps_per_loop = durations.checked("Controller.steps_per_loop", steps_per_loop)
        self._steps_per_epoch = durations.checked_epoch("steps_per_epoch", steps_per_epoch)
        self._tester = tester
        self._objective = Objective.checked(best_metric, best_mode, self._splits)
        self._hooks = HookSet(hooks, self._objective)
        self._hooks.listener.require_usable(self._trainer.model, workers=1)
        self._max_run_secs = checks.optional_positive("max_run_secs", max_run_secs)
        self._stall_secs = checks.optional_positive("stall_secs", stall_secs)
        self._clock = clock

    def run(self, train_steps: int | str) -> Result:
        """Trains up to step `train_steps`, from the newest checkpoint if there is one."""
        with Launch(
            max_run_secs=self._max_run_secs, stall_secs=self._stall_secs, clock=self._clock
        ) as launch:
            return self.run_within(launch, train_steps)

    def run_within(
        self,
        launch: Launch,
        train_steps: int | str,
        *,
        config: Config | None = None,
        display: Display = contextlib.nullcontext,
        find_edits: FindEdits | None = None,
    ) -> Result:
        """Trains as `run` does, within a launch that began before the trainer was built.

        Args:
          config: The gin config to store in the run.
          display: Returns a context that shows progress.
          find_edits: Compares this launch with the one that saved a checkpoint.
        """
        trainer = self._trainer
        train_steps, steps_per_loop = self._count_steps(train_steps)
        self._check_plateau()
        self._hooks.check_states()
        stop_settings = self._stop_settings(train_steps, config)

        launch.stop.on_request(trainer.halt)
        launch.enter_context(launch.stop.watching())
        launch.enter_context(locks.for_trainer(self._directory, bool(self._evaluators)))
        record = journal.Journal.read(self._directory)
        store = CheckpointStore(self._directory)
        checkpoint = store.newest_intact(
            had_checkpoints=record.has_committed, verified=trainer.built_from
        )
        if checkpoint:
            record.take_stop_from(checkpoint)

        with launch.watchdog(lambda: Position(batches=trainer.count_batches_reread())):
            progress, saved = self._resume(checkpoint, train_steps)
            edits = find_edits(checkpoint) if find_edits else None
            progress.stop_reason = self._standing_stop(record, progress, stop_settings, edits)
            if edits:
                edits = self._review_edits(edits, record, progress)
            if not progress.is_ending:
                trainer.prepare()

        # Nothing has been refused, so from here on the run directory may be changed.
        if edits:
            edits.acceptance.record(self._directory, "train")
        record.stop = stop_settings.stop(progress.step, progress.stop_reason)
        self._add_launch(record, store, progress, startup_secs=launch.elapsed_secs())
        start = timeline_recorder.start_of(trainer, record, progress, config, edits)
        opening = directory.opened(
            store,
            record,
            writers=self._summary_writers(),
            read_step=lambda: int(trainer.step),
            launched_with=config,
            start=start,
            is_unedited=bool(edits and edits.are_ruled_out),
        )
        run = launch.enter_context(opening)

        # Beside a separate evaluator, only that one learns which checkpoint is the best.
        is_scored_elsewhere = self._splits and not self._evaluators
        loop = OuterLoop(
            launch=launch,
            trainer=trainer,
            evaluators=self._evaluators,
            tester=None if is_scored_elsewhere else self._tester,
            hooks=self._hooks,
            run=run,
            progress=progress,
            saved=saved,
            stop_settings=stop_settings,
            provenance=edits.provenance if edits else None,
        )
        launch.enter_context(launch.watchdog(loop.locate, run))
        launch.enter_context(display(progress))
        with trainer.summaries.recording_now():
            return loop.run(steps_per_loop)

    def _count_steps(self, train_steps: int | str) -> tuple[int, int]:
        """Turns durations such as '2 epochs' into steps, those of the hooks too.

        Returns:
          `train_steps` and `steps_per_loop`, in steps.
        """
        length = durations.checked_length("train_steps", train_steps)
        scale = durations.StepConverter(
            length, lambda: self._steps_per_epoch or self._trainer.steps_per_epoch()
        )
        train_steps = scale.steps(length)
        steps_per_loop = scale.steps(self._steps_per_loop)
        self._hooks.count_steps(scale)
        return train_steps, steps_per_loop

    def _check_plateau(self) -> None:
        """Checks that the trainer can obey a PlateauHook, and warns if chance would steer it."""
        hooks = self._hooks
        if not hooks.plateau.patience:
            return
        self._trainer.set_rate_multiplier(hooks.plateau.factor)  # A trainer that cannot, raises.
        depends_on_clock = (
            hooks.evaluation.throttle_secs
            or hooks.evaluation.max_time_share
            or hooks.cadences[hooks.evaluation_name].every_secs
        )
        if depends_on_clock or not self._evaluators:
            _log.warning(
                "PlateauHook follows evaluations that depend on the clock or on another "
                "process, so the weights may differ from run to run."
            )

    def _stop_settings(self, train_steps: int, config: Config | None) -> stop.StopSettings:
        """Returns the settings that an early stop is recorded with. Changing one can lift it."""
        hooks = self._hooks
        cadences = {
            name: hooks.cadences[name]
            for name in hooks.other_names
            if hooks.by_name[name]._is_a_setting
        }
        return stop.StopSettings(
            train_steps=train_steps,
            patience=hooks.stopping.patience,
            min_delta=hooks.stopping.min_delta,
            objective=self._objective,
            cadences=cadences,
            config=config,
        )

    def _resume(
        self, checkpoint: Checkpoint | None, train_steps: int
    ) -> tuple[Progress, CheckpointState | None]:
        """Restores the trainer and the hooks. It changes no file, since a refusal may follow."""
        progress = Progress(int(self._trainer.step), train_steps)
        if checkpoint is None:
            return progress, None
        saved = CheckpointState.of(checkpoint)
        self._trainer.restore(checkpoint)
        progress.step = checkpoint.step
        if not self._trainer.begins_anew:
            self._hooks.load_states(saved.hooks, checkpoint)
            progress.restore(saved)
            _log.info("Resuming from %s.", checkpoint.prefix)
        return progress, saved

    def _standing_stop(
        self,
        record: journal.Journal,
        progress: Progress,
        settings: stop.StopSettings,
        edits: Edits | None,
    ) -> str | None:
        """Returns why the run stopped early at this step, unless the user has lifted that stop."""
        if not record.stop or record.stop.step != progress.step or self._trainer.begins_anew:
            return None
        stored = stored_config.read(self._directory) if settings.config else None
        if edits and edits.changes:
            if HOOKS in edits.changes:
                return None
            # Another loss or seed asks for another run, and not for more of this one.
            settings = dataclasses.replace(settings, config=None)
        return record.stop.reason if record.stop.holds(settings, stored) else None

    def _review_edits(self, edits: Edits, record: journal.Journal, progress: Progress) -> Edits:
        """Announces the edits that the run goes on under, and returns them.

        It refuses edits that no step would follow, since the old result would pass for theirs.
        """
        edits = edits.with_length(record, progress)
        if not edits.changes:
            return edits
        scores = Scores(self._directory, record, self._objective)
        patience = Patience(
            rule=self._hooks.stopping,
            trainer=self._trainer,
            evaluators=self._evaluators,
            eval_steps=self._hooks.evaluation.eval_steps,
        )
        is_out_of_patience = bool(patience.why_stop(scores))
        # The last evaluation may have failed, and the user has mended it.
        is_unscored = not record.has_ended and scores.missing_splits(progress.step)
        is_mended = is_unscored and edits.concern_only_scoring(self._splits)
        # An epoch of more data has more steps, which is not the user's wish to train on.
        length = edits.provenance.length
        is_complete = (
            record.status == journal.COMPLETE and length and length == edits.earlier.length
        )
        has_finished = progress.is_ending or is_out_of_patience or is_complete
        if is_mended or not has_finished:
            edits = edits.going_on()
            edits.announce()
            return edits
        does_patience_matter = record.has_ended and patience.would_have_stopped_sooner(scores)
        if not does_patience_matter:
            edits = edits.without(PATIENCE_SETTINGS)
        edits.refuse_as_finished(self._directory, is_out_of_patience=is_out_of_patience)
        return edits

    def _add_launch(
        self,
        record: journal.Journal,
        store: CheckpointStore,
        progress: Progress,
        startup_secs: float,
    ) -> None:
        """Adds this launch and its settings to the journal, which is written when the run opens."""
        last_launch = max((saved.launch for saved in store.checkpoints.values()), default=0)
        record.add_launch(
            last_launch, progress.step, evaluates=bool(self._evaluators), startup_secs=startup_secs
        )
        record.has_committed = bool(store.checkpoints)
        record.train_steps = progress.train_steps
        record.eval_splits = self._splits
        record.test_splits = list(self._tester.writers) if self._tester else []
        self._restore_late_multiplier(record, progress)
        record.retention = self._hooks.checkpoint.retention
        record.set_objective(self._objective)

    def _restore_late_multiplier(self, record: journal.Journal, progress: Progress) -> None:
        """Takes up a rate multiplier that a hook set after this step's checkpoint was saved.

        Those of later steps are dropped, since those steps will be taken again.
        """
        late = record.late_multipliers
        if not self._trainer.begins_anew:
            progress.rate_multiplier = late.get(str(progress.step), progress.rate_multiplier)
        record.late_multipliers = {
            step: multiplier for step, multiplier in late.items() if int(step) <= progress.step
        }

    def _summary_writers(self) -> dict[str, tf.summary.SummaryWriter]:
        writers = {TRAIN_SPLIT: self._trainer.summaries.writer}
        for split, evaluator in self._evaluators.items():
            writers[split] = evaluator.summaries.writer
        return writers
