"""Finds which of a run's recorded calls, if any, a call of `controller.fit` is.

A script that is run again makes its calls again in order. Each is recognised by all that decides
its result, so no call is handed the result of another.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence

import numpy as np

from controller.engine.parts import ModelParts
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.call_records import PlaceInScript, SavedCall
from controller.keras_fit.callbacks import callback_files
from controller.keras_fit.script_calls import GivenObjects, ReturnedCall, ScriptCalls
from controller.records.provenance import HOOKS, INITIAL_WEIGHTS, Changes, Provenance

_PATIENCE = "EarlyStopping.patience"


class Action(enum.Enum):
    """What a call does, given the calls on record."""

    BEGIN = enum.auto()  # Train from the model as it is handed in.
    TAKE_OVER = enum.auto()  # Train on from the weights of a call that another script made.
    PASS_THROUGH = enum.auto()  # Load a finished call.
    RESUME = enum.auto()  # Go on with an unfinished call.
    EXTEND = enum.auto()  # Train the run's last call for more epochs.
    REFUSE = enum.auto()  # The call is a finished one, with changes.


@dataclasses.dataclass(frozen=True)
class Match:
    """An action, the recorded call that it concerns, and the changes behind a refusal."""

    action: Action
    call: SavedCall | None = None
    changes: Changes = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Matcher:
    """Matches one call against those on record.

    Attributes:
      calls: The calls on record, in order.
      script: The calls that this process has made. Matching may give up or forget some of them.
      describe: Returns the call's provenance, given the record that it most likely is. That traces
        the model, so it is called only if there is a choice to make.
      has_ended_on_nan: Whether a TerminateOnNaN ended the unfinished call on record.
    """

    given: FitArguments
    calls: Sequence[SavedCall]
    script: ScriptCalls
    describe: Callable[[SavedCall], Provenance]
    has_ended_on_nan: bool = False

    def match(self) -> Match:
        """Returns what the call is to do."""
        self._recognise_loaded_weights()
        self._settle_last_try()
        if repeated := self._find_repeated_call():
            self.script.go_back_to(repeated)
            return Match(Action.PASS_THROUGH, repeated.call)
        place = self.script.next_place(self.given.model)
        ahead = [call for call in self.calls if self._is_ahead(call, place)]
        if ahead:
            return self._match_among(ahead, place)
        return self._match_new_call(place)

    def _match_among(self, ahead: Sequence[SavedCall], place: PlaceInScript) -> Match:
        """Matches the call against the records that the script has yet to pass."""
        # A call that was trained anew takes the place of the one before it.
        made_here = [call for call in ahead if call.record.turn == place]
        expected = self._latest_record_of(made_here[-1] if made_here else ahead[0])
        comes_later = expected.record.turn.is_later_than(place)
        is_unfinished_here = not expected.is_finished and not comes_later
        is_diverged_here = is_unfinished_here and self.has_ended_on_nan
        if is_diverged_here and self._changes(self.describe(expected), expected, place):
            # Its checkpoints lead up to the NaN, which the edit is meant to avoid.
            return Match(Action.BEGIN, expected)
        if len(ahead) == 1 and is_unfinished_here:
            return Match(Action.RESUME, expected)

        now = self.describe(expected)
        alike = [call for call in ahead if not self._changes(now, call, place)]
        for call in alike:
            if self._has_same_length(call):
                return Match(Action.PASS_THROUGH if call.is_finished else Action.RESUME, call)
        if alike:
            expected = self._latest_record_of(alike[0])
        elif comes_later:  # This call diverged last time, and left no ending.
            return Match(Action.BEGIN)
        changes = self._changes(now, expected, place)
        if self._has_only_more_patience(expected, now, changes):
            return Match(Action.EXTEND, expected)
        match = self._match_with_changes(expected, changes)
        is_another_call = match.action is Action.REFUSE or (changes and expected.is_finished)
        if is_another_call and self.script.is_cell_run_again():
            return Match(Action.BEGIN)  # The record is of another try, before the kernel's restart.
        if match.action is Action.REFUSE and self._was_made_later(now, ahead, place, changes):
            return Match(Action.BEGIN, expected)
        return match

    def _was_made_later(
        self, now: Provenance, ahead: Sequence[SavedCall], place: PlaceInScript, changes: Changes
    ) -> bool:
        """Returns whether this call is on record after calls that the script now leaves out.

        So it is when a notebook's cell was tuned and run again, and the kernel was then restarted.
        That record began from other weights, so its result is not this call's.

        Args:
          changes: How the call differs from the record that was expected in its place.
        """
        if changes.keys() == {INITIAL_WEIGHTS} and any(call.record.turn == place for call in ahead):
            return False  # The script has only been given other weights to begin with.
        return any(
            call.record.turn.is_later_than(place)
            and self._has_same_length(call)
            and self._changes(now, call, place).keys() <= {INITIAL_WEIGHTS}
            for call in ahead
        )

    def _match_with_changes(self, call: SavedCall, changes: Changes) -> Match:
        """Matches a call that differs from its record, if only in its length."""
        epochs = self.given.epochs
        if not call.is_finished:
            return Match(Action.RESUME, call)
        if epochs > call.record.last_epoch and self._has_same_first_epoch(call):
            # A call that cannot be extended is trained anew, which gives what Keras would.
            return Match(Action.EXTEND if self._can_be_extended(call) else Action.BEGIN, call)
        if not self._has_same_length(call):
            changes["epochs"] = f"epochs was {call.record.last_epoch}, and is {epochs}."
        return Match(Action.REFUSE, call, changes)

    def _match_new_call(self, place: PlaceInScript) -> Match:
        """Matches a call that is not on record.

        A script that only goes on from `initial_epoch` may leave the weights to the run.
        """
        follows_another = place.after is not None
        if follows_another or not self.calls:
            return Match(Action.BEGIN)
        last = self.calls[-1]
        if not (last.is_finished and self.given.initial_epoch):
            return Match(Action.BEGIN)
        ours = self.describe(last).initial_weights
        model_began_at = last.record.model_began_at
        first_calls = (call for call in self.calls if call.record.began_at == model_began_at)
        theirs = next(first_calls, last).provenance().initial_weights
        has_own_weights = ours and theirs and not ours.has_same_fixed_part(theirs)
        return Match(Action.BEGIN) if has_own_weights else Match(Action.TAKE_OVER, last)

    def _can_be_extended(self, call: SavedCall) -> bool:
        if call != self.calls[-1]:  # A run's steps only go forward.
            return False
        if self.given.initial_epoch != call.record.initial_epoch:  # It asks only for the rest.
            return True
        if self.given.layout.ends_by_num_epochs(call.record.epochs):  # Its last epoch would grow.
            return False
        return not (call.record.has_stopped_early or self._has_other_slots(call))

    def _has_other_slots(self, call: SavedCall) -> bool:
        return bool(self.given.settings_with_other_slots(call.record.settings))

    def _has_only_more_patience(self, call: SavedCall, now: Provenance, changes: Changes) -> bool:
        """Returns whether the last call stopped early, and would now have gone on from there."""
        has_epochs_left = call.record.has_stopped_early and self.given.epochs > call.epochs_begun
        if not has_epochs_left or call != self.calls[-1]:
            return False
        return changes.keys() == {HOOKS} and _is_more_patient(now, call.provenance(), changes)

    def _recognise_loaded_weights(self) -> None:
        """Lets a script that loads what it saved last time go on from that call, as in Keras."""
        finished = [call for call in self.calls if call.is_finished]
        if self.script.returned or not finished:
            return
        parts = ModelParts(self.given.model, self.given.task)
        weights = parts.model_weights()
        saved = finished[-1].verified_reader()
        has_saved_weights = all(
            key in saved.shapes and np.array_equal(saved.read(key), variable)
            for key, variable in weights.items()
        )
        # A model that is not built yet may hold only a frozen base, which no training changes.
        if has_saved_weights and _has_trainable_weights(parts):
            self.script.note_return(finished[-1], self.given)

    def _settle_last_try(self) -> None:
        """Gives up the call that raised, unless this one could be another try of it."""
        given = self.given
        tried = self.script.cut_short
        if tried is None:
            return
        if tried.model() is not given.model:
            if self.script.has_diverged or not self._is_another_try():
                self.script.give_up()
            return
        last = self.calls[-1]
        if last.is_finished or self._find_repeated_call():
            return
        # The script may have gone on to its next phase, after a first that was ended by hand.
        can_resume = given.initial_epoch <= last.epochs_done and last.epochs_begun <= given.epochs
        if self._has_other_slots(last) or not can_resume:
            self.script.give_up()

    def _is_another_try(self) -> bool:
        """Returns whether a call with a new model is one that this process has made before.

        So it is when a notebook's cell is run again, and not when a loop goes on to its next trial.
        """
        last = self.calls[-1]
        if not last.is_finished and not self.describe(last).changes_from(last.provenance()):
            return True
        return self._find_repeated_call() is not None

    def _find_repeated_call(self) -> ReturnedCall | None:
        """Returns the earlier call of this process that this one repeats, if any.

        When a notebook's cell is run again after a call in it raised, it first repeats the calls
        that had returned.
        """
        tried = self.script.cut_short
        objects = GivenObjects.of(self.given)
        candidates = [
            returned for returned in self.script.returned if self._has_same_length(returned.call)
        ]
        if tried is None or not candidates:
            return None
        last = self.calls[-1]
        if last.is_finished and tried == objects:
            return None
        now = self.describe(candidates[0].call)

        def is_same(call: SavedCall, objects_then: GivenObjects) -> bool:
            changes = now.changes_from(call.provenance())
            if objects_then.model == objects.model:
                changes.pop(INITIAL_WEIGHTS, None)
            subjects = list(changes)
            if objects_then.optimizers == objects.optimizers:  # Training has moved their rates.
                subjects = [name for name in subjects if not name.startswith("optimizer/")]
            return not subjects and self._has_same_first_epoch(call) and self._has_same_length(call)

        if not last.is_finished and is_same(last, tried):
            return None
        for returned in candidates:
            if is_same(returned.call, returned.objects):
                return returned
        return None

    def _is_ahead(self, call: SavedCall, place: PlaceInScript) -> bool:
        """Returns whether the script has yet to pass this record."""
        given = self.given
        record = call.record
        if record.began_at < (place.after or 0):
            return False
        if not call.is_finished:
            return not (record.turn.is_known and place.is_later_than(record.turn))
        goes_on_from_it = (
            record.initial_epoch < call.epochs_begun <= given.initial_epoch < given.epochs
        )
        return not goes_on_from_it

    def _latest_record_of(self, call: SavedCall) -> SavedCall:
        """Returns the longest that a call has been, since one that was extended has several."""
        began_at = call.record.began_at
        return [other for other in self.calls if other.record.began_at == began_at][-1]

    def _changes(self, now: Provenance, call: SavedCall, place: PlaceInScript) -> Changes:
        """Returns how this call differs from one on record, other than in its length."""
        given = self.given
        changes = now.changes_from(call.provenance())
        has_never_fired = call.is_finished and not call.record.has_stopped_early
        if has_never_fired and _is_more_patient(now, call.provenance(), changes):
            del changes[HOOKS]
        place_then = call.record.turn
        if place_then.is_known:
            follows_same_call = place.after is not None and place.after == place_then.after
            if follows_same_call and INITIAL_WEIGHTS in changes and self._may_load_its_own_file():
                changes.pop(INITIAL_WEIGHTS, None)
            continues_another_call = place.has_same_model and not follows_same_call
            if place.has_same_model != place_then.has_same_model or continues_another_call:
                changes[INITIAL_WEIGHTS] = "The model begins with other weights."
        if not self._has_same_first_epoch(call):
            changes["initial_epoch"] = (
                f"The call on record began at epoch {call.record.initial_epoch}, and this one has "
                f"initial_epoch={given.initial_epoch}."
            )
        return changes

    def _may_load_its_own_file(self) -> bool:
        """Returns whether the call may begin with weights that it has itself since rewritten."""
        weights = ModelParts(self.given.model, self.given.task).model_weights().values()
        floats = [weight for weight in weights if weight.dtype.is_floating]
        return callback_files.may_have_been_loaded(self.given.callbacks, floats)

    def _has_same_first_epoch(self, call: SavedCall) -> bool:
        given = self.given
        # Format 2 recorded where an extended call went on, and not where it began.
        may_be_extended = not call.record.turn.is_known and not self.script.returned
        return may_be_extended or given.initial_epoch in (call.record.initial_epoch, given.epochs)

    def _has_same_length(self, call: SavedCall) -> bool:
        stops_alike = call.record.has_stopped_early and self.given.epochs >= call.epochs_begun
        return stops_alike or self.given.epochs == call.record.last_epoch


def _has_trainable_weights(parts: ModelParts) -> bool:
    """Returns whether any layer that has been built has a weight that training would change."""
    built = (layer for layer in parts.layers.values() if layer.built)
    return any(layer.trainable_weights for layer in built)


def _is_more_patient(now: Provenance, then: Provenance, changes: Changes) -> bool:
    """Returns whether the only change of a callback is a higher patience of EarlyStopping."""
    if changes.get(HOOKS) != "EarlyStopping has changed.":
        return False
    differing = {key for key, text in now.arguments.items() if then.arguments.get(key) != text}
    if differing != {_PATIENCE}:
        return False
    return float(now.arguments[_PATIENCE]) > float(then.arguments[_PATIENCE])
