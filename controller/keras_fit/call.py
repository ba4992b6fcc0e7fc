"""One call of `controller.fit`: it begins a call on a run, resumes or extends one, or loads one."""

import contextlib
import dataclasses
import logging
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from controller.checkpoints import tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.config import origins
from controller.engine.model import adaptation
from controller.engine.parts import ModelParts
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError, DamagedCheckpoint, Diverged, RunError
from controller.hooks import dispatch, steering
from controller.hooks.keras_callbacks import callback_states
from controller.jobs import provenance, train
from controller.keras_fit import fits, keras_batches, keras_data, memory
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.callback_files import CallbackFiles
from controller.keras_fit.experiment import FitExperiment, require_known
from controller.keras_fit.fits import Call, Fit
from controller.keras_fit.matching import Action, Match, Matcher
from controller.loop.edits import Edits
from controller.policy.epochs import Epochs
from controller.records import journal
from controller.records.acceptance import Acceptance
from controller.records.checkpoint_state import CheckpointState
from controller.records.provenance import Changes, Provenance
from controller.support import files, generators, locks

_log = logging.getLogger("epicycle")

_CALLBACKS = "FitCallbacks"
_SEED_HINT = "If the script draws or splits its data at random, set a seed before it does. "


class FitCall:
    """Makes one call.

    Attributes:
      experiment: Once `run` has returned, that of the call. It has none if it had no epochs.
      ending: Likewise, the checkpoint of the weights that it returns. It has none after a NaN.
    """

    def __init__(
        self, given: FitArguments, directory: str, attempt: memory.Attempt, accepts: bool
    ) -> None:
        require_known(given.settings)
        self.experiment: FitExperiment | None = None
        self.ending: Checkpoint | None = None
        self._given, self._directory, self._began = given, directory, time.monotonic()
        self._attempt, self._acceptance = attempt, Acceptance(accepts)
        self._settings = given.describe()
        self._endings = fits.store_of_endings(directory)
        self._files = CallbackFiles(directory, given.callbacks)
        self._newest = CheckpointStore(directory).newest_whole()
        self._calls = fits.read_calls(self._endings, self._newest)
        self._script = memory.scripts[directory]
        self._script.keep_only(self._calls)
        # The call as it was handed in, if it had to be traced before it could be matched.
        self._inspected: FitExperiment | None = None
        self._provenance: Provenance | None = None

    def run(self) -> int:
        """Returns the exit code, which is 0 unless the run was interrupted."""
        self._endings.warn_of_damage()
        self._recognise_loaded_weights()
        match = Matcher(self._given, self._calls, self._script, self._inspect).match()
        if match.call and match.action in (Action.PASS_THROUGH, Action.REFUSE):
            self._pass_through(match.call, match.changes)
            return 0
        if self._given.epochs == self._given.initial_epoch and match.action is not Action.RESUME:
            return 0
        self.experiment = self._plan(match)
        self._attempt.rewind_shuffles()  # Counting the batches has moved them on.
        return self._train(self.experiment)

    def _recognise_loaded_weights(self) -> None:
        """A script that loads what it saved last time goes on from that call, as in Keras."""
        finished = [each for each in self._calls if each.is_finished]
        if self._script.returned or not finished:
            return
        weights = ModelParts(self._given.model, self._given.task).model_weights()
        reader = self._reader_of(finished[-1].checkpoint)
        is_same = (
            key in reader.shapes and np.array_equal(reader.read(key), variable)
            for key, variable in weights.items()
        )
        if weights and all(is_same):
            self._script.note_return(finished[-1], self._given)

    def _inspect(self, like: Call) -> Provenance:
        """Returns the provenance of the call as it is handed in. It traces the model once."""
        if self._provenance is None:
            parts = ModelParts(self._given.model, self._given.task)
            if parts.adaptable:
                adaptation.take_if_only_rounded(parts, self._reader_of(like.checkpoint))
            seed = self._given.settings.get("seed", like.fit.seed)
            experiment = self._experiment(dataclasses.replace(like.fit, seed=seed), None)
            hooks = steering.describe(experiment.hooks)
            trainer = experiment.build_trainer(self._directory, self._acceptance)
            with contextlib.closing(trainer.reader):
                evaluators = experiment.build_evaluators(trainer)
                config = origins.of(experiment).config()
                self._provenance = provenance.describe(
                    experiment, trainer, evaluators, hooks, config
                )
            self._inspected = experiment
        return self._provenance

    def _experiment(self, fit: Fit, checkpoint: Checkpoint | None) -> FitExperiment:
        return FitExperiment(self._given, fit, checkpoint, self._settings, self._attempt)

    def _plan(self, match: Match) -> FitExperiment:
        given, call = self._given, match.call
        if call is None or match.action is Action.BEGIN:
            if call:
                _log.info("This call cannot go on from where it ended, so it is trained anew.")
            return self._begun(self._new_fit())
        if match.action is Action.TAKE_OVER:
            self._take_weights(call)
            return self._begun(self._new_fit())
        if match.action is Action.RESUME:
            self._files.take_up()
        else:
            self._files.put_back(call.checkpoint.step, has_unfinished_call=False)
        is_as_planned = given.initial_epoch == call.fit.initial_epoch or not (
            call.fit.has_stopped_early or self._has_other_optimizers(call)
        )
        if match.action is Action.RESUME or (is_as_planned and self._is_newest(call)):
            assert self._newest
            return self._resumed(Call(call.fit, self._newest))
        self._take_weights(call)
        assert self._newest
        epochs = Epochs(given.count_steps_per_epoch(), self._newest.step, call.epochs_begun)
        experiment = self._begun(dataclasses.replace(self._as_now(call.fit), epochs=epochs))
        experiment.callbacks.rows = _callbacks_in(call.checkpoint)["rows"]
        return experiment

    def _is_newest(self, call: Call) -> bool:
        return self._newest is not None and self._newest.step == call.checkpoint.step

    def _new_fit(self) -> Fit:
        given, turn = self._given, self._script.turn_of(self._given.model)
        step = self._newest.step if self._newest else 0
        earlier = self._script.returned[-1].call if self._script.returned else None
        earlier = earlier or (self._calls[-1] if self._calls else None)
        with generators.preserved():  # So the script's seed decides, if it has set one.
            seed = earlier.fit.seed if earlier else random.getrandbits(32)
        goes_on = turn.has_same_model or given.initial_epoch
        return Fit(
            epochs=Epochs(given.count_steps_per_epoch(), step, given.initial_epoch),
            last_epoch=given.epochs,
            seed=given.settings.get("seed", seed),
            settings=self._settings,
            initial_epoch=given.initial_epoch,
            began_at=step,
            model_began_at=earlier.fit.model_began_at if earlier and goes_on else step,
            turn=turn,
        )

    def _as_now(self, fit: Fit) -> Fit:
        """Returns a recorded call with the arguments that it has now."""
        return dataclasses.replace(
            fit,
            last_epoch=self._given.epochs,
            seed=self._given.settings.get("seed", fit.seed),
            settings=self._settings,
            has_stopped_early=False,
        )

    def _begun(self, fit: Fit) -> FitExperiment:
        if self._attempt.steps_taken and not self._script.given_up:
            _log.warning(
                "The model has had %d steps that no checkpoint holds, and goes on from them. For "
                "the weights of an unbroken run, make it again.",
                self._attempt.steps_taken,
            )
        return self._experiment(fit, None)

    def _resumed(self, call: Call) -> FitExperiment:
        given, done = self._given, call.epochs_done
        if given.epochs < call.epochs_begun:
            raise ConfigError(
                f"The unfinished call in {self._directory} has begun {call.epochs_begun} epochs, "
                f"and this one has epochs={given.epochs}. Raise that, or use another model_dir."
            )
        first = call.fit.initial_epoch
        is_known = call.fit.turn.position is not None or bool(self._script.returned)
        if given.initial_epoch > done or (is_known and given.initial_epoch < first):
            raise ConfigError(
                f"The unfinished call in {self._directory} began at epoch {first} and has finished "
                f"{done}, but this one has initial_epoch={given.initial_epoch}. To resume it, pass "
                f"initial_epoch={first}. Or use another model_dir."
            )
        fit, steps = self._as_now(call.fit), given.count_steps_per_epoch()
        if steps != fit.epochs.steps:
            _log.warning(
                "An epoch had %s steps, and now has %s. Epoch %d begins here.",
                *(f"{fit.epochs.steps:,}", f"{steps:,}", done + 1),
            )
            fit = dataclasses.replace(fit, epochs=Epochs(steps, call.checkpoint.step, done))
        if given.verbose == 0:
            _log.info("Resuming from %s.", call.checkpoint.prefix)
        if self._is_adapted_otherwise(call.checkpoint):
            self._inspect(call)  # The script's next launch must find what it hands in on record.
        return self._experiment(fit, call.checkpoint)

    def _train(self, experiment: FitExperiment) -> int:
        self._script.cut_short = memory.Objects.of(self._given)
        self._script.has_diverged = False
        try:
            with _quiet(self._given.verbose == 0):
                exit_code = train.train(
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
            if trainer := getattr(experiment, "trainer", None):
                taken = int(trainer.step) - trainer.fit.epochs.first_step
                self._attempt.steps_taken += max(taken, 0)
        if not exit_code:
            self._note_return(self._save_ending(experiment), experiment.fit)
        return exit_code

    def _compare(
        self, now: Provenance, checkpoint: Checkpoint | None, trainer: TaskTrainer
    ) -> Edits:
        if self._provenance:
            now = dataclasses.replace(self._provenance, train_steps=now.train_steps)
        self._provenance = now
        if checkpoint is None or trainer.begins_anew:
            return self._edits(now, now, {})
        earlier = fits.provenance_of(checkpoint)
        return self._edits(now, earlier, now.changes_from(earlier))

    def _edits(self, now: Provenance, earlier: Provenance, changes: Changes) -> Edits:
        splits = now.data.keys() & earlier.data.keys()
        has_other_data = not all(now.data[n].has_same_examples(earlier.data[n]) for n in splits)
        number = len(self._script.returned) + 1
        which = f"This is the script's call number {number}. " if number > 1 else ""
        ways_on = which + _SEED_HINT * has_other_data + "Use another model_dir"
        length = "epochs, if the layers are the same,"
        return Edits(now, earlier, changes, self._acceptance, ways_on, length)

    def _pass_through(self, call: Call, changes: Changes) -> None:
        edits = self._edits(self._inspect(call), call.provenance(), changes)
        edits.refuse_as_finished(self._directory)
        ending = call.checkpoint
        self.experiment = experiment = self._load(call, restores_optimizers=True)
        self._acceptance.record(self._directory, "fit")
        self._files.put_back(ending.step, has_unfinished_call=not self._calls[-1].is_finished)
        states = CheckpointState.of(ending).hooks
        experiment.hooks.load_states({k: v for k, v in states.items() if k != _CALLBACKS}, ending)
        experiment.callbacks.load_finished(_callbacks_in(ending), experiment.trainer)
        _log.info(
            "This fit has already finished, after %d epochs in %s, so nothing was trained. The "
            "model has its weights. %s",
            call.epochs_begun,
            self._directory,
            "It stopped early, as it would with more epochs."
            if call.fit.has_stopped_early
            else "Raise epochs to go on, or change model_dir to start again.",
        )
        if keras_data.is_py_dataset(self._given.data["train"]):
            # A later call may take it up, as its on_epoch_end has left it.
            reader = experiment.trainer.reader
            reader.restore_position(tensors.TensorReader.of(ending), ending.step, reader.batch_size)
        self._note_return(ending, call.fit)

    def _take_weights(self, call: Call) -> None:
        """An optimizer that the script has configured anew stays as it is."""
        has_others = self._has_other_optimizers(call)
        self._load(call, restores_optimizers=not has_others)
        _log.info(
            "The model has the weights that the run ended with.%s",
            " Its optimizer is not that of the run, and starts afresh." * has_others,
        )

    def _load(self, call: Call, *, restores_optimizers: bool) -> FitExperiment:
        ending, experiment = call.checkpoint, self._inspected
        with _explaining_damage(ending):
            tensors.verify(ending)
        if experiment and experiment.fit == call.fit and not self._is_adapted_otherwise(ending):
            experiment.trainer.take_weights(ending)  # Its traces are still right.
        else:
            experiment = self._experiment(call.fit, ending)
            experiment.build_trainer(self._directory, self._acceptance)
        with contextlib.closing(experiment.trainer.reader):
            if restores_optimizers:
                experiment.trainer.restore_variables(ending)
        ending.verified.clear()
        return experiment

    def _is_adapted_otherwise(self, checkpoint: Checkpoint) -> bool:
        parts = ModelParts(self._given.model, self._given.task)
        if not parts.adaptable:
            return False
        return bool(
            adaptation.differing_states(parts, self._reader_of(checkpoint), parts.adaptable)
        )

    @staticmethod
    def _reader_of(checkpoint: Checkpoint) -> tensors.TensorReader:
        if not checkpoint.verified:
            with _explaining_damage(checkpoint):
                tensors.verify(checkpoint)
        return tensors.TensorReader.of(checkpoint)

    def _has_other_optimizers(self, call: Call) -> bool:
        return any(
            call.fit.settings.get(name, text) != text
            for name, text in self._settings.items()
            if name.partition(".")[0] in self._given.optimizers()
        )

    def _save_ending(self, experiment: FitExperiment) -> Checkpoint:
        trainer, directory = experiment.trainer, self._directory
        assert self._provenance
        with locks.for_trainer(directory, False):
            has_stopped = journal.Journal.read(directory).status == journal.STOPPED_EARLY
            trainer.fit = dataclasses.replace(trainer.fit, has_stopped_early=has_stopped)
            step = int(trainer.step)
            if step in self._endings.checkpoints:  # A callback stopped it before its first step.
                return self._endings.checkpoints[step]
            files.make_directory(self._endings.directory)
            self._endings.recover()
            self._files.keep(step)
            of_hooks, arrays = experiment.hooks.save_states()
            snapshot = trainer.snapshot(arrays)
            state = CheckpointState(
                trainer=snapshot.state, hooks=of_hooks, provenance=self._provenance.as_json()
            )
            return self._endings.save(step, snapshot.write, state.as_json())

    def _note_return(self, ending: Checkpoint, fit: Fit) -> None:
        call = Call(Fit.of(ending), ending)
        if call.fit.began_at != fit.began_at:  # It took no step, so that ending is another's.
            self._script.give_up()
            return
        self.ending = ending
        self._script.note_return(call, self._given)
        if keras_data.is_generator(data := self._given.data["train"]):
            keras_batches.count_as_used(data, ending.prefix, ending.step - fit.epochs.first_step)

    def _end_diverged(self, experiment: FitExperiment, error: Diverged) -> None:
        catchers = [c for c in self._given.callbacks if callback_states.is_a(c, "TerminateOnNaN")]
        if not catchers or any(getattr(each, "raise_error", False) for each in catchers):
            raise error
        _log.warning("%s", error.message)
        experiment.callbacks.end_diverged()
        self._script.give_up()


def _callbacks_in(ending: Checkpoint) -> dict[str, Any]:
    return dispatch.decoded(CheckpointState.of(ending).hooks[_CALLBACKS], ending)


@contextlib.contextmanager
def _explaining_damage(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint as damage:
        raise RunError(
            f"In {checkpoint.directory}, {damage.message}. Restore it, or remove it."
        ) from damage


@contextlib.contextmanager
def _quiet(is_quiet: bool) -> Iterator[None]:
    level = _log.level
    _log.setLevel(max(level, logging.WARNING) if is_quiet else level)
    try:
        yield
    finally:
        _log.setLevel(level)
