"""One call of `controller.fit`: it begins a run, resumes one, goes on from one, or loads one."""

import contextlib
import dataclasses
import logging
import random
import time
from collections.abc import Iterator
from typing import Any

from controller.checkpoints import tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.compat import keras_compat
from controller.engine.parts import ModelParts
from controller.errors import ConfigError, DamagedCheckpoint, Diverged, RunError
from controller.hooks import callback_states, dispatch
from controller.interop import keras_batches, keras_data
from controller.interop.fit_arguments import FitArguments
from controller.modes import fit_memory, train
from controller.modes.fit_experiment import FitExperiment, require_known
from controller.policy.epochs import Epochs
from controller.records import fits, journal
from controller.records.fits import Fit
from controller.support import checks, files, generators, locks

_log = logging.getLogger("epicycle")

_CALLBACKS = "FitCallbacks"


class FitCall:
    """`experiment` is there once `run` has returned."""

    def __init__(self, given: FitArguments, directory: str, attempt: fit_memory.Attempt) -> None:
        require_known(given.settings)
        self._given, self._directory, self._began = given, directory, time.monotonic()
        self._store, self._attempt = fits.store_of_endings(directory), attempt
        self._endings = [each for _, each in sorted(self._store.checkpoints.items())]
        self._settings, identity = given.describe(), fit_memory.identity(given)
        returned = [each for each in fit_memory.returned[directory] if each.ending in self._endings]
        self._returned_endings = [each.ending for each in returned]
        self._last = returned[-1] if returned else None
        self._has_same_model = bool(self._last and self._last.model() is given.model)
        self._repeated = next((each.ending for each in returned if each.given == identity), None)

    def run(self) -> int:
        """Returns the exit code, which is 0 unless the run was interrupted."""
        if ending := self._repeated or self._ending_of_this_call():
            self._load_finished(ending)
            return 0
        self.experiment = self._plan()
        self._attempt.rewind_shuffles()  # Counting the batches has moved them on.
        try:
            with _quiet(self._given.verbose == 0):
                exit_code = train.train(
                    self.experiment,
                    self._directory,
                    evaluate=True,
                    is_default_dir=False,
                    began=self._began,
                )
        except Diverged as error:
            self._end_diverged(error)
            return 0
        finally:
            if trainer := getattr(self.experiment, "trainer", None):
                self._attempt.steps_taken += max(
                    int(trainer.step) - trainer.fit.epochs.first_step, 0
                )
        if not exit_code:
            self._note_return(self._save_ending())
        return exit_code

    def _ending_of_this_call(self) -> Checkpoint | None:
        given = self._given
        after = self._last.ending.step if self._last and self._has_same_model else -1
        later = [each for each in self._endings if each.step > after]
        for ending in later:
            fit = Fit.of(ending)
            done = fit.epochs.begun_by(ending.step)
            if done <= given.initial_epoch < given.epochs:  # This call comes after that one.
                continue
            # With fewer epochs it would have stopped just the same.
            stops_alike = fit.has_stopped_early and ending == later[-1] and after < 0
            if given.epochs == fit.last_epoch or (
                stops_alike and done <= given.epochs < fit.last_epoch
            ):
                return ending
        return None

    def _plan(self) -> FitExperiment:
        given = self._given
        self._store.warn_of_damage()
        if (newest := CheckpointStore(self._directory).newest_whole()) is None:
            with generators.preserved():  # So the script's seed decides, if it has set one.
                seed = random.getrandbits(32)
            checks.integer("epochs", given.epochs, minimum=given.initial_epoch + 1)
            return self._begun(self._new_fit(0, given.initial_epoch, seed))
        ending = next((each for each in self._endings[-1:] if each.step >= newest.step), None)
        if ending is None:
            return self._resumed(newest)
        earlier = Fit.of(ending)
        done = earlier.epochs.begun_by(ending.step)
        if given.epochs <= (first := given.initial_epoch or done):
            raise self._too_few_epochs(done)
        fit = self._new_fit(newest.step, first, earlier.seed)
        follows_it = bool(self._last and self._last.ending == ending)
        if follows_it and not self._has_same_model and given.initial_epoch:
            self._require_alike(ending)  # As after load_model: it has weights of its own.
        elif not (follows_it and self._has_same_model):
            if follows_it:
                _log.warning(
                    "The model takes the weights that the run ended with, in place of its own. To "
                    "go on from its own, pass initial_epoch=%d.",
                    done,
                )
            has_others = self._has_other_optimizers(earlier)
            if not (has_others or earlier.has_stopped_early or first > done):
                return self._resumed(newest)
            self._load(ending)
            _log.info(
                "The model has the weights that the run ended with.%s",
                " Its optimizer is not that of the run, and starts afresh." * has_others,
            )
        _log.info(
            "Going on from epoch %d of %s, for %d more: epochs counts from the run's start.",
            first,
            self._directory,
            given.epochs - first,
        )
        experiment = self._begun(fit)
        experiment.callbacks.rows = [
            row for row in self._callbacks_in(ending)["rows"] if row[0] < first
        ]
        return experiment

    def _begun(self, fit: Fit) -> FitExperiment:
        if self._attempt.steps_taken:
            _log.warning(
                "The model has had %d steps that no checkpoint holds, and goes on from them. For "
                "the weights of an unbroken run, make it again.",
                self._attempt.steps_taken,
            )
        return FitExperiment(self._given, fit, None)

    def _require_alike(self, ending: Checkpoint) -> None:
        weights = ModelParts(self._given.model, self._given.task).variables
        with keras_compat.variables_restored(weights.values()):
            FitExperiment(self._given, Fit.of(ending), ending).load().batches.close()

    def _resumed(self, newest: Checkpoint) -> FitExperiment:
        given, earlier = self._given, Fit.of(newest)
        done = earlier.epochs.after(newest.step)
        if given.epochs < earlier.epochs.begun_by(newest.step):
            raise self._too_few_epochs(earlier.epochs.begun_by(newest.step))
        if given.initial_epoch > done:
            raise ConfigError(
                f"initial_epoch is {given.initial_epoch}, but the run in {self._directory} has "
                f"finished only {done}. Leave it out: the run knows where it is."
            )
        fit = self._new_fit(newest.step, done, earlier.seed)
        if fit.epochs.steps == earlier.epochs.steps:
            fit = dataclasses.replace(fit, epochs=earlier.epochs)
        else:
            _log.warning(
                "An epoch had %s steps, and now has %s. Epoch %d begins here.",
                *(f"{earlier.epochs.steps:,}", f"{fit.epochs.steps:,}", done + 1),
            )
        if given.verbose == 0:
            _log.info("Resuming from %s.", newest.prefix)
        if changes := earlier.changes_to(self._settings):
            _log.info("Since the last launch: %s.", "; ".join(changes.values()))
        return FitExperiment(given, fit, newest)

    def _new_fit(self, step: int, epoch: int, seed: int) -> Fit:
        given = self._given
        epochs = Epochs(given.count_steps_per_epoch(), step, epoch)
        return Fit(epochs, given.epochs, given.settings.get("seed", seed), self._settings)

    def _too_few_epochs(self, done: int) -> ConfigError:
        return ConfigError(
            f"The run in {self._directory} has had {done} epochs, and epochs={self._given.epochs} "
            f"counts from its start. For n more, pass epochs={done} + n. Or use another model_dir."
        )

    def _load_finished(self, ending: Checkpoint) -> None:
        fit, is_repeated = Fit.of(ending), bool(self._repeated)
        self.experiment = self._load(ending)
        self.experiment.callbacks.load_finished(self._callbacks_in(ending), self.experiment.trainer)
        changes = {} if is_repeated else fit.changes_to(self._settings)
        _log.log(
            logging.WARNING if changes or ending in self._returned_endings else logging.INFO,
            "This fit has already finished, after %d epochs in %s, so nothing was trained. The "
            "model has its weights. Raise epochs to go on, or change model_dir to start again.%s",
            *(fit.epochs.begun_by(ending.step), self._directory),
            "".join(f"\n  Changed since, with no effect: {each}" for each in changes.values()),
        )
        if keras_data.is_py_dataset(self._given.data["train"]) and not is_repeated:
            # A later call may take it up, as its on_epoch_end has left it.
            feed = self.experiment.trainer.feed
            feed.restore(tensors.TensorReader.of(ending), ending.step, feed.batch_size)
        self._note_return(ending)

    def _load(self, ending: Checkpoint) -> FitExperiment:
        """Optimizers that the script has configured anew stay as they are."""
        try:
            tensors.verify(ending)
        except DamagedCheckpoint as damage:
            raise RunError(
                f"In {ending.directory}, {damage.message}. Restore it, or remove it."
            ) from damage
        experiment = FitExperiment(self._given, fit := Fit.of(ending), ending)
        trainer = experiment.build_trainer(self._directory)
        with contextlib.closing(trainer.feed):
            if self._repeated or not self._has_other_optimizers(fit):
                trainer.restore_variables(ending, ending.read_state()["trainer"])
        ending.verified.clear()
        return experiment

    def _has_other_optimizers(self, fit: Fit) -> bool:
        changed = fit.changes_to(self._settings)
        return any(name.partition(".")[0] in self._given.optimizers() for name in changed)

    def _callbacks_in(self, ending: Checkpoint) -> dict[str, Any]:
        return dispatch.decoded(ending.read_state()["hooks"][_CALLBACKS], ending)

    def _save_ending(self) -> Checkpoint:
        trainer, directory = self.experiment.trainer, self._directory
        with locks.for_trainer(directory, False):
            has_stopped = journal.Journal.read(directory).status == journal.STOPPED_EARLY
            trainer.fit = dataclasses.replace(trainer.fit, has_stopped_early=has_stopped)
            step = int(trainer.step)
            if step in self._store.checkpoints:  # A callback stopped it before its first step.
                return self._store.checkpoints[step]
            files.make_directory(self._store.directory)
            self._store.recover()
            of_hooks, arrays = self.experiment.hooks.save_states()
            snapshot = trainer.snapshot(None, arrays)
            state = {"trainer": snapshot.state, "hooks": of_hooks}
            return self._store.save(step, snapshot.write, state)

    def _note_return(self, ending: Checkpoint) -> None:
        fit_memory.returned[self._directory].append(fit_memory.Returned.of(ending, self._given))
        if keras_data.is_generator(data := self._given.data["train"]) and not self._repeated:
            keras_batches.count_as_used(data, ending.step - self.experiment.fit.epochs.first_step)

    def _end_diverged(self, error: Diverged) -> None:
        catchers = [c for c in self._given.callbacks if callback_states.is_a(c, "TerminateOnNaN")]
        if not catchers or any(getattr(each, "raise_error", False) for each in catchers):
            raise error
        _log.warning("%s", error.message)
        self.experiment.callbacks.end_diverged()


@contextlib.contextmanager
def _quiet(is_quiet: bool) -> Iterator[None]:
    level = _log.level
    _log.setLevel(max(level, logging.WARNING) if is_quiet else level)
    try:
        yield
    finally:
        _log.setLevel(level)
