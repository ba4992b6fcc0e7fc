"""Decides what a call of `controller.fit` trains, once `matching` has found which call it is.

It writes no file, and leaves the model as it is.
"""

import dataclasses
import logging
import random
from collections.abc import Sequence

from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.call_records import CallRecord, SavedCall
from controller.keras_fit.callbacks.backups import Backups
from controller.keras_fit.epochs import CallEpochs
from controller.keras_fit.matching import Action, Match
from controller.keras_fit.script_calls import ScriptCalls
from controller.support import generators

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to train, and from where. By default that is the model as it is handed in.

    Attributes:
      record: What the call's checkpoints will record of it.
      resumes: The call that it goes on with, at the run's newest checkpoint.
      weights_of: A finished call whose weights it begins with.
      keeps_optimizers: Whether it takes the state of that call's optimizers too.
    """

    record: CallRecord
    resumes: SavedCall | None = None
    weights_of: SavedCall | None = None
    keeps_optimizers: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Planner:
    """Makes the Plan of one call.

    Attributes:
      description: What the call was given, as text.
      newest: The run's newest checkpoint.
      calls: The calls on record, in order.
      script: The calls that this process has made.
    """

    given: FitArguments
    description: dict[str, str]
    directory: str
    newest: Checkpoint | None
    calls: Sequence[SavedCall]
    script: ScriptCalls
    backups: Backups

    def plan(self, match: Match) -> Plan:
        """Returns the plan for a match whose action trains."""
        call = match.call
        if call is None:
            return Plan(self._new_record())
        if match.action is Action.BEGIN:
            _log.info("This call cannot go on from the one on record, so it is trained anew.")
            return Plan(self._new_record())
        if match.action is Action.TAKE_OVER:
            return self._plan_from_weights(call, self._new_record())
        if match.action is Action.RESUME:
            return self._plan_resumption(call.record)
        return self._plan_extension(call)

    def _plan_from_weights(self, call: SavedCall, record: CallRecord) -> Plan:
        return Plan(record, weights_of=call, keeps_optimizers=not self._has_other_optimizers(call))

    def _plan_extension(self, call: SavedCall) -> Plan:
        """Plans to train a finished call for more epochs.

        Where it can, it resumes the run as if that had been the plan all along. Otherwise it begins
        from the weights that the call returned.
        """
        assert self.newest
        given = self.given
        is_as_planned = given.initial_epoch == call.record.initial_epoch or not (
            call.record.has_stopped_early or self._has_other_optimizers(call)
        )
        if is_as_planned and self.newest.step == call.checkpoint.step:
            return self._plan_resumption(call.record)
        epochs = given.layout.epochs(first_step=self.newest.step, first=call.epochs_begun)
        record = dataclasses.replace(self._updated(call.record), epochs=epochs)
        return self._plan_from_weights(call, record)

    def _plan_resumption(self, record: CallRecord) -> Plan:
        """Plans to go on with a call from the run's newest checkpoint."""
        assert self.newest
        call = SavedCall(record, self.newest)
        self._require_resumable(call)
        record = self._updated(record)
        epochs = self.given.layout.epochs(first_step=call.checkpoint.step, first=call.epochs_done)
        if epochs.is_like(record.epochs):
            size = epochs.steps_per_execution
            epochs = dataclasses.replace(record.epochs, steps_per_execution=size)
        elif self._only_runs_out_elsewhere(call, epochs):
            epochs = dataclasses.replace(record.epochs, batches=epochs.batches)
        elif epochs.steps == record.epochs.steps:
            _log.info("The data has another length. Epoch %d begins here.", call.epochs_done + 1)
        else:
            _log.warning(
                "An epoch had %s steps, and now has %s. Epoch %d begins here.",
                f"{record.epochs.steps:,}",
                f"{epochs.steps:,}",
                call.epochs_done + 1,
            )
        record = dataclasses.replace(record, epochs=epochs)
        return Plan(record, resumes=call)

    def _only_runs_out_elsewhere(self, call: SavedCall, epochs: CallEpochs) -> bool:
        """Returns whether another number of epochs has moved the end of the data, and no more."""
        earlier = call.record.epochs
        if epochs.steps != earlier.steps or not self.given.layout.ends_by_num_epochs(epochs):
            return False
        return (epochs.batches or 0) > call.checkpoint.step - earlier.first_step

    def _require_resumable(self, call: SavedCall) -> None:
        """Refuses an argument or an optimizer that contradicts what the call has done so far."""
        given = self.given
        if given.epochs < call.epochs_begun:
            raise ConfigError(
                f"The unfinished call in {self.directory} has begun {call.epochs_begun} epochs, "
                f"and this one has epochs={given.epochs}. Raise that, or use another model_dir."
            )
        if other := given.settings_with_other_slots(call.record.settings):
            raise ConfigError(
                f"The unfinished call in {self.directory} had another {other[0]}, so its "
                "optimizer's state does not fit. Undo that change, or use another model_dir."
            )
        first = call.record.initial_epoch
        done = call.epochs_done
        is_first_known = call.record.turn.is_known or bool(self.script.returned)
        if given.initial_epoch > done or (is_first_known and given.initial_epoch < first):
            raise ConfigError(
                f"The unfinished call in {self.directory} began at epoch {first} and has finished "
                f"{done}, but this one has initial_epoch={given.initial_epoch}. To resume it, pass "
                f"initial_epoch={first}. Or use another model_dir."
            )

    def _new_record(self) -> CallRecord:
        """Returns the record of a call that begins at the run's newest step."""
        given = self.given
        place = self.script.next_place(given.model)
        step = self.newest.step if self.newest else 0
        previous = self._previous_record()
        with generators.preserved():  # The script's seed decides, if it has set one.
            seed = previous.seed if previous else random.getrandbits(32)
        # The script has not made the calls in between, so their checkpoints are not its model's.
        skips_calls = any(
            call.is_finished and call.checkpoint.step > (place.after or step) for call in self.calls
        )
        continues_model = (place.has_same_model or given.initial_epoch) and not skips_calls
        epochs = given.layout.epochs(first_step=step, first=given.initial_epoch)
        epochs.first = self.backups.take_up(given.model, epochs.steps) or epochs.first
        return CallRecord(
            epochs=epochs,
            last_epoch=given.epochs,
            seed=given.settings.get("seed", seed),
            settings=self.description,
            initial_epoch=given.initial_epoch,
            began_at=step,
            model_began_at=previous.model_began_at if previous and continues_model else step,
            turn=place,
        )

    def _previous_record(self) -> CallRecord | None:
        """Returns the last call that returned in this process, or else the run's last call."""
        if self.script.returned:
            return self.script.returned[-1].call.record
        return self.calls[-1].record if self.calls else None

    def _updated(self, record: CallRecord) -> CallRecord:
        """Returns a call's record with the arguments that the call has now."""
        return dataclasses.replace(
            record,
            last_epoch=self.given.epochs,
            seed=self.given.settings.get("seed", record.seed),
            settings=self.description,
            has_stopped_early=False,
        )

    def _has_other_optimizers(self, call: SavedCall) -> bool:
        """Returns whether an optimizer's class or settings differ from those on record."""
        paths = self.given.optimizers()
        return any(
            call.record.settings.get(name, text) != text
            for name, text in self.description.items()
            if name.partition(".")[0] in paths
        )
