"""The callbacks of one call of `controller.fit`, and its History."""

import contextlib
import functools
import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tf_keras

from controller.checkpoints.manifest import Checkpoint
from controller.compat import keras_compat
from controller.hooks.base import State
from controller.hooks.keras_callbacks import callback_states as states
from controller.hooks.keras_callbacks import missing_results, renames
from controller.hooks.keras_callbacks.adapter import not_restored
from controller.hooks.keras_callbacks.additions import GivenValue
from controller.hooks.keras_callbacks.effects import Effects
from controller.keras_fit.callbacks.backups import Backups
from controller.keras_fit.callbacks.callback_files import CarriedFiles
from controller.keras_fit.callbacks.sequence import CallSequence, Validation
from controller.keras_fit.epochs import CallEpochs
from controller.keras_fit.replaying import beginnings
from controller.keras_fit.trainer import FitTrainer
from controller.runners.base import Trainer
from controller.support import generators
from controller.support.messages import describe_metrics
from controller.types import Callback, Model

_log = logging.getLogger("epicycle")

_Rows = list[tuple[int, dict[str, Any]]]  # The number and the logs of each epoch.

_KEEPERS_OF_A_BEST = ("EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau")
_NEW_OR_EDITED = (
    "The callback is new or has changed since this call of fit was trained. To have it see each "
    "epoch, train in another model_dir."
)
_NOT_IN_A_FINISHED_RUN = (
    "This call of fit was trained in an earlier launch, and a finished run keeps no arrays or text "
    "of a callback's, since they may be examples. Train in another model_dir. To have them kept, "
    "give the callback state_dict(self) and load_state_dict(self, state)."
)


def begin_and_end(callbacks: Sequence[Callback], model: Model, params: Mapping[str, Any]) -> None:
    """Makes the only calls that Keras makes when it has no epoch to train."""
    library = keras if keras_compat.is_keras3(model) else tf_keras
    listed = library.callbacks.CallbackList(list(callbacks), model=model, **params)
    listed.on_train_begin()
    listed.on_train_end()


def empty_history(model: Model) -> Callback:
    """Returns a new History, which is also the model's."""
    library = keras if keras_compat.is_keras3(model) else tf_keras
    history = library.callbacks.History()
    history.set_model(model)
    history.on_train_begin()
    vars(model)["history"] = history
    return history


class FitCallbacks(CallSequence):
    """Calls the callbacks of one call, and keeps its History over all launches.

    Checkpoints hold this hook's state under the name of its class.

    Args:
      params: What Keras gives each callback under that name.
      is_another_try: Whether this process has already shown the callbacks the epochs so far.
      given_by_script: The first try notes here what the script's variables held, for later tries.

    Attributes:
      rows: The number and the logs of each epoch of the call.
      finished_rows: By epoch, the logs of a finished call that this one extends. Its last epoch is
        ended again, and must keep them.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback],
        *,
        epochs: CallEpochs,
        last_epoch: int,
        validation: Validation,
        params: Mapping[str, int | None],
        backups: Backups,
        is_another_try: bool,
        given_by_script: dict[str, dict[str, GivenValue]],
    ) -> None:
        super().__init__(callbacks, epochs=epochs, last_epoch=last_epoch, validation=validation)
        self.rows: _Rows = []
        self.finished_rows: dict[int, dict[str, Any]] = {}
        self._params_of_call = params
        self._backups = backups
        self._is_another_try = is_another_try
        self._given_by_script = given_by_script
        self._history: Callback = None  # `on_start` makes it, since it needs the model.
        self._carried_files: CarriedFiles | None = None  # `on_start` makes this too.
        self._model_dir = ""
        self._scores_void_up_to = -1

    def history(self, model: Model, first_epoch: int = 0) -> Callback:
        """Returns a History of the epochs from `first_epoch` on, and makes it the model's."""
        history = empty_history(model)
        history.set_params(self._params(self._epochs.start_of(self._last_epoch)))
        for epoch, logs in self.rows:
            if epoch >= first_epoch:
                history.on_epoch_end(epoch, dict(logs))
        return history

    def load_finished(self, saved: dict[str, Any], trainer: Trainer) -> None:
        """Gives the callbacks the state in which a finished call left them."""
        self.rows = self._as_now_validated(saved["rows"])
        self._attach(trainer.model, self._epochs.start_of(self._last_epoch))
        self._watch_attributes()
        by_name = renames.under_present_names(saved["callbacks"], self._by_name())
        for name in self._by_name():
            with trainer.variables_restored(), generators.preserved():
                self._finish_again(name, by_name.get(name, {}))

    def unvalidated_epochs(self, saved: dict[str, Any]) -> list[int]:
        """Returns the epochs that `validation_freq` now asks for, and a finished call left out."""
        if saved.get("validation_freq") == self._validation.frequency:
            return []  # It ended as it is made now, though it may have begun otherwise.
        is_due = self._validation.is_due_in
        return [epoch for epoch, logs in saved["rows"] if is_due(epoch) and not _scores_in(logs)]

    def _as_now_validated(self, rows: _Rows) -> _Rows:
        """Returns the rows, without scores that `validation_freq` no longer asks for."""
        is_due = self._validation.is_due_in
        if not self._validation.frequency or all(is_due(epoch) for epoch, _ in rows):
            return rows
        if any(Effects(callback).changes_logs for callback in self.callbacks):
            return rows  # Such a name may be the callback's, and another frequency was refused.
        return [(epoch, logs if is_due(epoch) else _without_scores(logs)) for epoch, logs in rows]

    def with_outdated_files(self, saved: dict[str, Any]) -> Iterator[Callback]:
        """Yields the new or edited callbacks whose files only training again could write."""
        by_name = renames.under_present_names(saved["callbacks"], self._by_name())
        for name, callback in self._by_name().items():
            effects = Effects(callback)
            is_same = by_name.get(name, {}).get("code") == effects.reading.digest()
            if effects.writes_files and not (is_same or effects.can_write_its_files_anew):
                yield callback

    def _finish_again(self, name: str, saved: Mapping[str, Any]) -> None:
        """Gives a callback its results, or sees to it that nobody takes empty ones for them."""
        callback = self._by_name()[name]
        attributes = self._attributes[name]
        is_new_or_edited = not saved or attributes.was_edited_since(saved)
        if self._should_see_history(name, saved):
            with _silenced():
                callback.on_train_begin({})
                self._show_history(name)
                callback.on_train_end(dict(self.rows[-1][1]) if self.rows else {})
            return
        # Only callbacks with a state of their own begin, since others could empty their files.
        if hasattr(callback, "state_dict") and not states.is_a(callback, "CSVLogger"):
            callback.on_train_begin({})
        if is_new_or_edited:
            missing_results.mark(callback, attributes.results(), why=_NEW_OR_EDITED)
            saved = states.stock_part(saved)
        if saved:
            self._load_callback(name, saved)
            states.put_back_file(callback, saved)
            missing_results.mark(callback, not_restored(saved), why=_NOT_IN_A_FINISHED_RUN)
        elif states.is_a(callback, "TensorBoard"):
            _log.warning("TensorBoard was added after this call was trained, so it writes nothing.")
        self._warn_of_outer_state(name, saved)

    def _should_see_history(self, name: str, saved: Mapping[str, Any]) -> bool:
        """Returns whether a callback lacks results that the History's rows would give it."""
        callback = self._by_name()[name]
        if states.is_a(callback, "CSVLogger"):
            return not saved and keras_compat.is_stock(callback) and not callback.append
        attributes = self._attributes[name]
        effects = attributes.effects
        if effects.can_write_its_files_anew:
            return True
        if not self._can_catch_up(callback):
            return False
        is_out_of_date = not saved or attributes.was_edited_since(saved) or not_restored(saved)
        has_attributes = bool(effects.changed_attributes)
        return effects.fills_the_scripts_variables or bool(is_out_of_date and has_attributes)

    def _writes_files_anew(self, name: str) -> bool:
        return self._attributes[name].effects.can_write_its_files_anew and not self._is_another_try

    def _can_catch_up(self, callback: Callback) -> bool:
        effects = Effects(callback)
        if not effects.needs_only_the_history:
            return False
        # A variable that is restored for another callback has this one's items in it already.
        sharers = filter(effects.shares_a_variable_with, map(Effects, self.callbacks))
        return all(each.needs_only_the_history or each.can_write_its_files_anew for each in sharers)

    def _watch_attributes(self) -> None:
        super()._watch_attributes()
        for name, attributes in self._attributes.items():
            if self._is_another_try:  # The variables now hold what the earlier tries have added.
                attributes.given_by_script |= self._given_by_script.get(name, {})
            self._given_by_script[name] = attributes.given_by_script

    def _warn_of_outer_state(self, name: str, saved: Mapping[str, Any]) -> None:
        if not self._is_another_try:
            super()._warn_of_outer_state(name, saved)

    def _catch_up(self, name: str, saved: Mapping[str, Any]) -> bool:
        if not self._should_see_history(name, saved):
            return False
        effects = self._attributes[name].effects
        if self._is_another_try and (effects.writes_files or not effects.has_filled_nothing):
            return False
        with _silenced():
            self._show_history(name)
        return True

    def _show_history(self, name: str) -> None:
        callback = self._by_name()[name]
        for epoch, logs in self.rows:
            callback.on_epoch_begin(epoch, {})
            callback.on_epoch_end(epoch, dict(logs))
            self._attributes[name].note_call(logs)

    def on_start(self, state: State) -> None:
        self._history = self.history(state.model)
        self._carried_files = CarriedFiles(state.model_dir, self.callbacks, self._epochs.first_step)
        if self._saved:
            self._carried_files.put_back()
        self._model_dir = state.model_dir
        super().on_start(state)

    def forget_scores(self, up_to: int) -> None:
        """Has the stock callbacks drop their best score and weights, which are another model's.

        Call it between `load_state_dict` and `begin_training`, with the checkpoint's step.
        """
        self._scores_void_up_to = up_to
        saved = self._saved["callbacks"]
        for name, callback in self._by_name().items():
            if name in saved and _keeps_a_best(callback):
                saved[name]["attributes"] = {}

    def begin_training(self, trainer: Trainer) -> None:
        with self._backups.beginning(self._model):
            super().begin_training(trainer)

    def own_checkpoint(self, trainer: Trainer) -> Callable[[], Checkpoint] | None:
        """Returns what saves a new call's beginning, with any weights from `on_train_begin`."""
        assert isinstance(trainer, FitTrainer)
        snapshot = trainer.snapshot_of_beginning()
        if snapshot is None:
            return None
        return functools.partial(beginnings.save, self._model_dir, self._step, snapshot)

    def end_epoch(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        # An epoch that ends at the checkpoint still has the scores of the model before its edit.
        is_void = self._step <= self._scores_void_up_to
        unaffected = filter(_keeps_a_best, self.callbacks) if is_void else ()
        before = [(callback, dict(vars(callback))) for callback in unaffected]
        has_ended_before = self._open_epoch in self.finished_rows
        super().end_epoch(trainer, scores)
        if has_ended_before:  # A log that could not be cut back had this epoch already.
            self._put_back_log_files()
        for callback, attributes in before:
            vars(callback).update(attributes)

    def end_training(self, trainer: Trainer) -> None:
        optimizer = self._model.optimizer
        if any(getattr(part, "use_ema", False) for part in keras_compat.parts_of(optimizer)):
            optimizer.finalize_variable_values(self._model.trainable_variables)
        trainer.become_as_scored()
        self._backups.release()
        super().end_training(trainer)

    def state_dict(self) -> dict[str, Any]:
        if self._carried_files:
            self._carried_files.update(self.saved_files)
        frequency = self._validation.frequency
        return {**super().state_dict(), "rows": self.rows, "validation_freq": frequency}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rows = state["rows"]

    def _params(self, train_steps: int) -> dict[str, Any]:
        return dict(self._params_of_call)

    def _note_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        logs = self.finished_rows.get(epoch, logs)
        self.rows.append((epoch, dict(logs)))
        self._history.on_epoch_end(epoch, logs)
        numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
        _log.info("Epoch %d/%d  %s", epoch + 1, self._last_epoch, describe_metrics(numbers))


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drops what a callback prints or logs about epochs that it has seen before."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _scores_in(logs: Mapping[str, Any]) -> list[str]:
    return [name for name in logs if name.startswith("val_")]


def _without_scores(logs: Mapping[str, Any]) -> dict[str, Any]:
    scores = _scores_in(logs)
    return {name: value for name, value in logs.items() if name not in scores}


def _keeps_a_best(callback: Callback) -> bool:
    return any(states.is_a(callback, kind) for kind in _KEEPERS_OF_A_BEST)
