"""Carries out one call of `controller.fit`: it trains as planned, or loads a finished call."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

from controller.checkpoints import manifest, positions, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.cluster.replicas import Replicas
from controller.config import origins
from controller.engine import checksums
from controller.engine.kernels.choice import Kernels
from controller.engine.model import adaptation, outlying
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.parts import ModelParts
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError, Diverged
from controller.experiment import WORKER_TIMEOUT_SECS
from controller.hooks import dispatch, steering
from controller.hooks.keras_callbacks import callback_states
from controller.jobs import provenance, train
from controller.keras_fit import call_records, inputs, script_calls
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.attempts import Attempt
from controller.keras_fit.call_records import CallRecord, SavedCall
from controller.keras_fit.callbacks import history
from controller.keras_fit.callbacks.backups import Backups
from controller.keras_fit.callbacks.callback_files import CallbackFiles
from controller.keras_fit.experiment import FitExperiment, require_known
from controller.keras_fit.matching import Action, Match, Matcher
from controller.keras_fit.planning import Plan, Planner
from controller.keras_fit.readers import generators
from controller.keras_fit.replaying import beginnings
from controller.keras_fit.replicated import follower, session
from controller.keras_fit.script_calls import GivenObjects
from controller.loop.edits import Edits
from controller.records import directory as run_directory
from controller.records import journal, timeline
from controller.records.acceptance import Acceptance
from controller.records.checkpoint_state import CheckpointState
from controller.records.provenance import MODEL, Changes, Provenance
from controller.support import files, locks
from controller.types import Callback

_log = logging.getLogger("epicycle")

_CALLBACKS_HOOK = "FitCallbacks"  # A checkpoint keeps that hook's state under this name.
_SEED_HINT = "If the script draws or splits its data at random, set a seed before it does. "


class FitCall:
    """Matches a call against the run's records, and then loads its result or trains for it.

    Args:
      is_fork: Whether it was given `fork_from`, and so can only be the directory's first call.

    Attributes:
      experiment: The call's Experiment, once `run` has returned. A call with no epochs has none.
      ending: The checkpoint of the weights that the call returns, once `run` has returned. A call
        that ended on a NaN has none.
    """

    _replicas: Replicas  # `run` starts them.

    def __init__(
        self,
        given: FitArguments,
        directory: str,
        attempt: Attempt,
        *,
        accept_changes: bool,
        is_fork: bool,
    ) -> None:
        require_known(given.settings)
        self.experiment: FitExperiment | None = None
        self.ending: Checkpoint | None = None
        self._given = given
        self._directory = directory
        self._began = time.monotonic()
        self._attempt = attempt
        self._acceptance = Acceptance(accept_changes)
        self._description = given.describe()
        self._endings = call_records.store_of_endings(directory)
        self._callback_files = CallbackFiles(directory, given.callbacks)
        self._backups = Backups(given.callbacks, directory)
        self._newest = CheckpointStore(directory).newest_intact()
        self._calls = call_records.read_calls(self._endings, self._newest)
        self._script = script_calls.by_directory[directory]
        self._script.keep_only(self._calls)
        self._is_fork = is_fork
        if is_fork:
            self._script.forget_other_models(given.model)
        # The call as it was handed in, if it had to be traced before it could be matched.
        self._inspected: FitExperiment | None = None
        self._provenance: Provenance | None = None

    def run(self) -> int:
        """Makes the call, and returns an exit code, which is 0 unless the run was interrupted."""
        timeout_secs = self._given.settings.get("worker_timeout_secs", WORKER_TIMEOUT_SECS)
        with contextlib.ExitStack() as cleanup:
            with _quiet(self._given.verbose == 0):
                replicas = session.replicas_of(self._given.model, timeout_secs)
                self._replicas = cleanup.enter_context(replicas)
            workers = self._replicas.workers
            if not workers.is_chief:
                self._follow()
                return 0
            exit_code = self._lead()
            if heartbeat := self._replicas.heartbeat:
                if exit_code:
                    heartbeat.end(exit_code)
                follower.end_call(workers, self.experiment, self.ending)
        return exit_code

    def _follow(self) -> None:
        """Takes part in the call on a worker other than the chief."""
        following = follower.Follower(
            self._replicas.workers, self._directory, self._make_experiment
        )
        following.follow()
        self.experiment = following.experiment
        self.ending = following.ending
        if self.experiment and self.ending:
            if not self.experiment.trainer.has_trained:
                self._pass_over_data(self.experiment, self.ending)
            self._note_return(self.ending, self.experiment.call_record)

    def _lead(self) -> int:
        """Decides what the call is to do, and does it. It returns the exit code."""
        given = self._given
        self._endings.warn_of_damage()
        if given.epochs == 0 or given.epochs < given.initial_epoch:
            return self._train_nothing()
        match = self._match()
        if match.call and match.action in (Action.PASS_THROUGH, Action.REFUSE):
            self._pass_through(match.call, match.changes)
            return 0
        has_no_epochs = given.epochs == given.initial_epoch
        if has_no_epochs and match.action is not Action.RESUME:
            return self._train_nothing()
        planner = Planner(
            given=given,
            description=self._description,
            directory=self._directory,
            newest=self._newest,
            calls=self._calls,
            script=self._script,
            backups=self._backups,
        )
        plan = planner.plan(match)
        if self._is_fork and not (plan.resumes or plan.weights_of):
            raise ConfigError(
                f"{self._directory} holds this fork already, and the call cannot go on from it. To "
                "fork again, use a new model_dir. To train on the model as it is, leave out "
                "fork_from and checkpoint."
            )
        if self._backups.is_loaded and plan.record.epochs.first >= given.epochs:
            return self._train_nothing()
        if match.action is Action.RESUME:
            self._callback_files.restore_displaced()
        elif match.call and match.action is Action.EXTEND:
            self._callback_files.put_back(match.call.checkpoint.step, has_unfinished_call=False)
        elif self._script.returned:
            self._callback_files.keep_series_of(self._script.returned[-1].call.checkpoint.step)
        self.experiment = self._prepare(plan)
        if match.call and match.action is Action.EXTEND:
            rows = _callbacks_state_in(match.call.checkpoint)["rows"]
            self.experiment.callbacks.finished_rows = dict(rows)
        self._attempt.rewind_shuffles()  # Counting the batches has moved them on.
        return self._train(self.experiment)

    def _train_nothing(self) -> int:
        """Makes a call that has no epochs, and returns its exit code."""
        given = self._given
        history.begin_and_end(given.callbacks, given.model, given.params())
        return 0

    # Looking at the call as it is handed in.

    def _match(self) -> Match:
        """Returns which recorded call this is. It may turn out to be no further try of the last."""
        script = self._script
        given_up = script.given_up
        left = self._attempt.weights_when_left
        if script.cut_short and left is not None and left != self._checksum_of_weights():
            script.give_up()  # The user has since given the model other weights to go on from.
        matcher = Matcher(
            given=self._given,
            calls=self._calls,
            script=script,
            describe=self._inspect,
            has_ended_on_nan=self._has_ended_on_nan(),
        )
        match = matcher.match()
        if script.given_up > given_up and self._attempt.steps_taken:
            self._forget_tries()
        return match

    def _has_ended_on_nan(self) -> bool:
        """Returns whether a TerminateOnNaN ended the call that saved the newest checkpoint."""
        catchers = self._nan_catchers()
        if not catchers or any(getattr(each, "raise_error", False) for each in catchers):
            return False
        if self._newest is None:
            return False
        return journal.Journal.read(self._directory).has_diverged_from(self._newest.step)

    def _nan_catchers(self) -> list[Callback]:
        callbacks = self._given.callbacks
        return [each for each in callbacks if callback_states.is_a(each, "TerminateOnNaN")]

    def _forget_tries(self) -> None:
        """Has the call record the weights that it really begins with, and not a first try's."""
        self._attempt.forget_tries()
        self._provenance = None
        self._inspected = None

    def _checksum_of_weights(self) -> str:
        weights = self._model_parts().model_weights().values()
        return checksums.Checksum(weights)()

    def _inspect(self, like: SavedCall) -> Provenance:
        """Returns the provenance of the call as it is handed in. It traces the model only once."""
        if self._provenance is not None:
            return self._provenance
        parts = self._model_parts()
        if parts.adaptable:
            adaptation.take_if_only_rounded(parts, like.verified_reader())
        seed = self._given.settings.get("seed", like.record.seed)
        experiment = self._make_experiment(dataclasses.replace(like.record, seed=seed))
        # Fused ops give other digests, so it is traced with the kernels that the record was.
        experiment.first_kernels = Kernels(TrainerRecord.of(like.checkpoint).kernels)
        hooks = steering.describe(experiment.hooks)
        trainer = experiment.build_trainer(self._directory, self._acceptance)
        with contextlib.closing(trainer.reader):
            evaluators = experiment.build_evaluators(trainer)
            config = origins.of(experiment).config()
            self._provenance = provenance.describe(experiment, trainer, evaluators, hooks, config)
        self._inspected = experiment
        return self._provenance

    def _is_adapted_otherwise(self, call: SavedCall) -> bool:
        """Returns whether a layer's vocabulary or statistics differ from those on record."""
        parts = self._model_parts()
        if not parts.adaptable:
            return False
        saved = call.verified_reader()
        return bool(adaptation.differing_states(parts, saved, parts.adaptable))

    def _model_parts(self) -> ModelParts:
        return ModelParts(self._given.model, self._given.task)

    # Training.

    def _prepare(self, plan: Plan) -> FitExperiment:
        """Readies the model as the plan says, and returns the Experiment that trains it."""
        if call := plan.resumes:
            if self._given.verbose == 0:
                _log.info("Resuming from %s.", call.checkpoint.prefix)
            if self._is_adapted_otherwise(call):
                # The script's next launch must find what it hands in on record.
                self._inspect(call)
            return self._make_experiment(plan.record, call.checkpoint)
        self._attempt.epoch_calls.count = 0  # It goes through no earlier try's epochs.
        if call := plan.weights_of:
            self._take_weights(call, keeps_optimizers=plan.keeps_optimizers)
        if self._attempt.steps_taken and not self._script.given_up:
            _log.warning(
                "The model has had %d steps that no checkpoint holds, and goes on from them. For "
                "the weights of an unbroken run, make it again.",
                self._attempt.steps_taken,
            )
            self._forget_tries()
        experiment = self._make_experiment(plan.record)
        if call and call.record.began_at == plan.record.began_at:  # It extends that call.
            experiment.callbacks.rows = _callbacks_state_in(call.checkpoint)["rows"]
        return experiment

    def _make_experiment(
        self, record: CallRecord, checkpoint: Checkpoint | None = None
    ) -> FitExperiment:
        return FitExperiment(
            given=self._given,
            call_record=record,
            checkpoint=checkpoint,
            description=self._description,
            attempt=self._attempt,
            backups=self._backups,
            replicas=self._replicas,
        )

    def _train(self, experiment: FitExperiment) -> int:
        """Trains, saves the call's ending if it gets that far, and returns the exit code."""
        self._script.cut_short = GivenObjects.of(self._given)  # It stays so unless the call ends.
        self._script.has_diverged = False
        exit_code = None
        try:
            with _quiet(self._given.verbose == 0):
                exit_code = train.run_launch(
                    experiment,
                    self._directory,
                    evaluate=True,
                    is_default_dir=False,
                    began=self._began,
                    accept_changes=self._acceptance.is_given,
                    compare=self._compare,
                )
        except Diverged as error:
            self._script.has_diverged = True
            self._end_diverged(experiment, error)
            return 0
        finally:
            self._attempt.steps_taken += experiment.count_steps_taken()
            if exit_code != 0:
                self._attempt.weights_when_left = self._checksum_of_weights()
        if not exit_code:
            self._note_return(self._save_ending(experiment), experiment.call_record)
        return exit_code

    def _compare(
        self, now: Provenance, checkpoint: Checkpoint | None, trainer: TaskTrainer
    ) -> Edits:
        """Compares the call, as it was handed in, with the checkpoint that it resumes from."""
        if (
            self._provenance
            and self._inspected
            and self._inspected.trainer.kernels is trainer.kernels
        ):
            now = dataclasses.replace(self._provenance, train_steps=now.train_steps)
        self._provenance = now
        if checkpoint is None or trainer.begins_anew:
            return self._edits(now, earlier=now, changes={})
        earlier = call_records.provenance_of(checkpoint)
        changes = provenance.with_change_of_model(now.changes_from(earlier), trainer)
        if MODEL in changes:
            assert self.experiment
            self.experiment.callbacks.forget_scores(up_to=checkpoint.step)
        edits = self._edits(now, earlier, changes)
        if changes and self._given.verbose == 0:  # The loop's own message is then held back.
            lines = "\n  ".join(edits.describe())
            _log.warning("The call has changed since its checkpoint:\n  %s", lines)
        return edits

    def _edits(self, now: Provenance, earlier: Provenance, changes: Changes) -> Edits:
        """Returns the changes with the advice that suits a caller of `fit`."""
        advice = ""
        if self._script.returned:
            advice += f"This is the script's call number {len(self._script.returned) + 1}. "
        splits = now.data.keys() & earlier.data.keys()
        is_same = all(now.data[split].has_same_examples(earlier.data[split]) for split in splits)
        if not is_same or now.is_reordered_since(earlier):
            advice += _SEED_HINT
        return Edits(
            provenance=now,
            earlier=earlier,
            changes=changes,
            acceptance=self._acceptance,
            ways_on=f"{advice}Use another model_dir",
            length_setting="epochs, if the weights have the same shapes,",
        )

    def _save_ending(self, experiment: FitExperiment) -> Checkpoint:
        """Saves the model as the call returns it, and returns that checkpoint."""
        trainer = experiment.trainer
        assert self._provenance
        with locks.for_trainer(self._directory, evaluates=False):
            status = journal.Journal.read(self._directory).status
            trainer.call_record = dataclasses.replace(
                trainer.call_record, has_stopped_early=status == journal.STOPPED_EARLY
            )
            step = int(trainer.step)
            if step in self._endings.checkpoints:  # A callback stopped it before its first step.
                return self._endings.checkpoints[step]
            files.make_directory(self._endings.directory)
            self._endings.recover()
            self._callback_files.keep(step, experiment.callbacks.saved_files)
            hook_states, hook_tensors = experiment.hooks.save_states()
            snapshot = trainer.snapshot(hook_tensors)
            state = CheckpointState(
                trainer=snapshot.state, hooks=hook_states, provenance=self._provenance.as_json()
            )
            of_the_run, _ = manifest.list_checkpoints(self._directory)
            elsewhere = [*beginnings.listed(self._directory), *of_the_run]
            return self._endings.save(step, snapshot.write, state.as_json(), elsewhere=elsewhere)

    def _note_return(self, ending: Checkpoint, record: CallRecord) -> None:
        """Remembers, for the later calls of this process, that the call has returned."""
        outlying.note_end_of_call()
        call = SavedCall.of(ending)
        if call.record.began_at != record.began_at:  # It took no step, so that ending is another's.
            self._script.give_up()
            return
        self.ending = ending
        self._script.note_return(call, self._given)
        data = self._given.data["train"]
        if inputs.is_generator(data):
            batches = ending.step - record.epochs.first_step
            generators.count_as_used(data, call=ending.prefix, batches=batches)

    def _end_diverged(self, experiment: FitExperiment, error: Diverged) -> None:
        """Leaves it to a TerminateOnNaN to end the call, or raises if there is none."""
        if not self._nan_catchers():
            raise error
        _log.warning("%s", error.message)
        experiment.callbacks.end_diverged(experiment.trainer, experiment.validate)
        positions.remove_all(self._directory)  # The call has ended, and they hold examples.
        self._script.give_up()

    # Loading a finished call.

    def _pass_through(self, call: SavedCall, changes: Changes) -> None:
        """Leaves all as the finished call left it. Raises if there are unaccepted `changes`."""
        now = self._inspect(call)
        lacking = self._unwritten_files(call) | self._unvalidated_epochs(call)
        edits = self._edits(now, call.provenance(), lacking | changes)
        edits.refuse_as_finished(self._directory)
        ending = call.checkpoint
        experiment = self._load(call, restores_optimizers=True)
        self.experiment = experiment
        self._acceptance.record(self._directory, "fit")
        if call == self._calls[-1]:
            assert self._inspected
            config = origins.of(experiment).config()
            run_directory.change_objective(self._directory, self._inspected.objective, config)
        has_unfinished_call = not self._calls[-1].is_finished
        self._callback_files.put_back(ending.step, has_unfinished_call=has_unfinished_call)

        hook_states = dict(CheckpointState.of(ending).hooks)
        hook_states.pop(_CALLBACKS_HOOK, None)
        experiment.hooks.load_states(hook_states, ending)
        experiment.callbacks.load_finished(_callbacks_state_in(ending), experiment.trainer)
        self._announce_finished(call)
        self._pass_over_data(experiment, ending)
        self._note_return(ending, call.record)

    def _pass_over_data(self, experiment: FitExperiment, ending: Checkpoint) -> None:
        """Leaves a PyDataset as a finished call's `on_epoch_end` did, for a later call to take."""
        if inputs.is_py_dataset(self._given.data["train"]):
            reader = experiment.trainer.reader
            reader.restore_position(tensors.TensorReader.of(ending), ending.step, reader.batch_size)

    def _unwritten_files(self, call: SavedCall) -> Changes:
        """Returns a change for each file that a callback would write, and that the run lacks."""
        if not call.record.turn.is_known:  # Format 2 kept no files.
            return {}
        assert self._inspected
        outdated = self._inspected.callbacks.with_outdated_files(
            _callbacks_state_in(call.checkpoint)
        )
        paths = self._callback_files.unwritten(call.checkpoint.step)
        paths += [f"the files of {type(callback).__name__}" for callback in outdated]
        return {path: f"The call never wrote {path}, as a callback now would." for path in paths}

    def _unvalidated_epochs(self, call: SavedCall) -> Changes:
        """Returns a change if `validation_freq` asks for scores that the call never took."""
        assert self._inspected
        saved = _callbacks_state_in(call.checkpoint)
        epochs = self._inspected.callbacks.unvalidated_epochs(saved)
        if not (epochs and self._inspected.eval_splits):
            return {}
        text = (
            f"validation_freq now asks for epoch {epochs[0] + 1}, which the call did not validate."
        )
        return {"validation_freq": text}

    def _announce_finished(self, call: SavedCall) -> None:
        if call.record.has_stopped_early:
            advice = "It stopped early, as it would with more epochs."
        else:
            advice = "Raise epochs to go on, or change model_dir to start again."
        _log.info(
            "This fit has already finished, after %d epochs in %s, so nothing was trained. The "
            "model has its weights. %s",
            call.epochs_begun,
            self._directory,
            advice,
        )
        for start in timeline.starts_with_changes(self._directory):
            if call.record.began_at < start.step < call.checkpoint.step:
                changes = " ".join(start.changes)
                _log.info("It went on under a change at step %s. %s", f"{start.step:,}", changes)

    def _take_weights(self, call: SavedCall, *, keeps_optimizers: bool) -> None:
        """Loads a finished call's weights, for a call that begins with them."""
        self._load(call, restores_optimizers=keeps_optimizers)
        message = "The model has the weights that the run ended with."
        if not keeps_optimizers:
            message += " Its optimizer is not that of the run, and starts afresh."
        _log.info("%s", message)

    def _load(self, call: SavedCall, *, restores_optimizers: bool) -> FitExperiment:
        """Loads a call's ending into the script's model, and returns the Experiment that did."""
        ending = call.checkpoint
        call.verify()
        experiment = self._inspected
        if experiment and self._has_valid_traces(experiment, call):
            experiment.trainer.take_weights(ending)
        else:
            experiment = self._make_experiment(call.record, ending)
            experiment.build_trainer(self._directory, self._acceptance)
        with contextlib.closing(experiment.trainer.reader):
            if restores_optimizers:
                experiment.trainer.restore_variables(ending)
        ending.verified.clear()
        return experiment

    def _has_valid_traces(self, experiment: FitExperiment, call: SavedCall) -> bool:
        """Returns whether what `experiment` has traced is still right with the call's weights."""
        is_same_call = experiment.call_record == call.record
        return is_same_call and not self._is_adapted_otherwise(call)


def _callbacks_state_in(ending: Checkpoint) -> dict[str, Any]:
    return dispatch.decoded(CheckpointState.of(ending).hooks[_CALLBACKS_HOOK], ending)


@contextlib.contextmanager
def _quiet(is_quiet: bool) -> Iterator[None]:
    """Holds back Epicycle's messages below a warning, if `is_quiet`."""
    level = _log.level
    _log.setLevel(max(level, logging.WARNING) if is_quiet else level)
    try:
        yield
    finally:
        _log.setLevel(level)
