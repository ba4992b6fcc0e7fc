"""One call of `controller.fit`: it begins a run, resumes one, goes on from one, or loads one."""

import contextlib
import dataclasses
import logging
import random
import time
import weakref
from collections.abc import Iterator
from typing import Any

from controller.checkpoints import tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.engine.py_datasets import PY_DATASETS, PyDatasetReader
from controller.errors import ConfigError, DamagedCheckpoint, Diverged, RunError
from controller.hooks import callback_states, dispatch
from controller.interop import keras_batches
from controller.interop.fit_arguments import FitArguments
from controller.modes import train
from controller.modes.fit_experiment import FitExperiment, require_known
from controller.policy.epochs import Epochs
from controller.records import fits, journal
from controller.records.fits import Fit
from controller.support import files, generators, locks

_log = logging.getLogger("epicycle")

_CALLBACKS = "FitCallbacks"


@dataclasses.dataclass(frozen=True)
class _Returned:
    """A call that has returned in this process: where it ended, and what it was given."""

    ending: Checkpoint
    given: tuple[Any, ...]


_last_returned: weakref.WeakKeyDictionary[Any, _Returned] = weakref.WeakKeyDictionary()


class FitCall:
    """`experiment` is there once `run` has returned."""

    def __init__(self, given: FitArguments, directory: str) -> None:
        require_known(given.settings)
        self._given, self._directory, self._began = given, directory, time.monotonic()
        self._store = fits.store_of_endings(directory)
        self._endings = [each for _, each in sorted(self._store.checkpoints.items())]
        self._settings = given.describe()
        returned = _last_returned.get(given.model)
        self._previous = returned if returned and returned.ending in self._endings else None

    def run(self) -> int:
        """Returns the exit code, which is 0 unless the run was interrupted."""
        if ending := self._ending_of_this_call():
            self._load_finished(ending)
            return 0
        self.experiment = self._plan()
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
        if not exit_code:
            self._note_return(self._save_ending())
        return exit_code

    def _ending_of_this_call(self) -> Checkpoint | None:
        previous, epochs = self._previous, self._given.epochs
        later = [each for each in self._endings if not previous or each.step > previous.ending.step]
        if found := next((each for each in later if Fit.of(each).last_epoch == epochs), None):
            return found
        if previous:
            return previous.ending if previous.given == self._identity() else None
        for ending in later[-1:]:  # With fewer epochs it would have stopped just the same.
            fit = Fit.of(ending)
            if (
                fit.has_stopped_early
                and fit.epochs_begun_by(ending.step) <= epochs < fit.last_epoch
            ):
                return ending
        return None

    def _plan(self) -> FitExperiment:
        given = self._given
        self._store.warn_of_damage()
        if (newest := CheckpointStore(self._directory).newest_whole()) is None:
            with generators.preserved():  # So the script's seed decides, if it has set one.
                seed = random.getrandbits(32)
            return FitExperiment(given, self._new_fit(0, given.initial_epoch, seed), None)
        ending = next((each for each in self._endings[-1:] if each.step >= newest.step), None)
        if ending is None:
            return self._resumed(newest)
        earlier = Fit.of(ending)
        done = earlier.epochs_begun_by(ending.step)
        if given.epochs <= (first := given.initial_epoch or done):
            raise self._too_few_epochs(done)
        fit = self._new_fit(newest.step, first, earlier.seed)
        if not (self._previous and self._previous.ending == ending):
            if not (
                self._has_other_optimizers(earlier) or earlier.has_stopped_early or first > done
            ):
                return self._resumed(newest)
            self._load(ending)
        _log.info(
            "Going on from epoch %d of %s, up to epoch %d.", first, self._directory, given.epochs
        )
        experiment = FitExperiment(given, fit, None)
        experiment.callbacks.rows = [
            row for row in self._callbacks_in(ending)["rows"] if row[0] < first
        ]
        return experiment

    def _resumed(self, newest: Checkpoint) -> FitExperiment:
        given, earlier = self._given, Fit.of(newest)
        done = earlier.epochs.after(newest.step)
        if given.epochs < earlier.epochs_begun_by(newest.step):
            raise self._too_few_epochs(earlier.epochs_begun_by(newest.step))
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
        fit, is_repeated = Fit.of(ending), self._previous and self._previous.ending == ending
        self.experiment = self._load(ending)
        saved = self._callbacks_in(ending)
        self.experiment.callbacks.rows = saved["rows"]
        self.experiment.callbacks.load_callbacks(saved["callbacks"])
        changes = {} if is_repeated else fit.changes_to(self._settings)
        _log.log(
            logging.WARNING if changes or is_repeated else logging.INFO,
            "This fit has already finished, after %d epochs in %s, so nothing was trained. The "
            "model has its weights. Raise epochs to go on, or change model_dir to start again.%s",
            *(fit.epochs_begun_by(ending.step), self._directory),
            "".join(f"\n  Changed since, with no effect: {each}" for each in changes.values()),
        )
        if not is_repeated:
            if isinstance(self._given.data["train"], PY_DATASETS):  # A later fit may take it up.
                data = self.experiment.trainer.loader.builder.inputs("train")
                taken = ending.step - fit.epochs.first_step
                next(PyDatasetReader(data, "train", fit.seed).for_ever(max(taken - 1, 0)))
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
            is_repeated = self._previous and self._previous.ending == ending
            if is_repeated or not self._has_other_optimizers(fit):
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
            trainer.has_ended, step = True, int(trainer.step)
            if step in self._store.checkpoints:  # A callback stopped it before its first step.
                return self._store.checkpoints[step]
            files.make_directory(self._store.directory)
            self._store.recover()
            of_hooks, arrays = self.experiment.hooks.save_states()
            snapshot = trainer.snapshot(None, arrays)
            state = {"trainer": snapshot.state, "hooks": of_hooks}
            return self._store.save(step, snapshot.write, state)

    def _note_return(self, ending: Checkpoint) -> None:
        _last_returned[self._given.model] = _Returned(ending, self._identity())
        if isinstance(data := self._given.data["train"], Iterator):
            keras_batches.count_as_used(data, ending.step - self.experiment.fit.epochs.first_step)

    def _identity(self) -> tuple[Any, ...]:
        """The same for a notebook's cell that is run again."""
        given = self._given
        trained = len(given.model.trainable_variables)
        return given.epochs, given.initial_epoch, trained, *given.optimizers().values()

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
