"""Finds which of a run's recorded calls, if any, a call of `controller.fit` is.

A script that is run again makes its calls again in order. Each is recognised by all that decides
its result, so no call is handed the result of another.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence

from controller.hooks.keras_callbacks import callback_states
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.fits import Call, Turn
from controller.keras_fit.memory import Objects, ScriptCalls
from controller.records.provenance import HOOKS, INITIAL_WEIGHTS, Changes, Provenance


class Action(enum.Enum):
    BEGIN = enum.auto()  # Train from the model as it is handed in.
    TAKE_OVER = enum.auto()  # Train on from the weights of a call that another script made.
    PASS_THROUGH = enum.auto()  # Load a finished call.
    RESUME = enum.auto()  # Go on with an unfinished call.
    EXTEND = enum.auto()  # Train the run's last call for more epochs.
    REFUSE = enum.auto()  # The call is a finished one, with changes.


@dataclasses.dataclass(frozen=True)
class Match:
    action: Action
    call: Call | None = None
    changes: Changes = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Matcher:
    """Matches one call.

    Attributes:
      describe: Returns the call's provenance, given the record that it most likely is. That traces
        the model, so it is called only if there is a choice to make.
    """

    given: FitArguments
    calls: Sequence[Call]
    script: ScriptCalls
    describe: Callable[[Call], Provenance]

    def match(self) -> Match:
        self._settle_last_try()
        if repeated := self._repeated_from_the_top():
            return Match(Action.PASS_THROUGH, repeated)
        turn = self.script.turn_of(self.given.model)
        ahead = [each for each in self.calls if self._is_ahead(each, turn)]
        if not ahead:
            return self._begin(turn)
        expected = self._latest_record_of(ahead[0])
        if len(ahead) == 1 and not expected.is_finished and not _is_later(expected, turn):
            return Match(Action.RESUME, expected)

        now = self.describe(expected)
        alike = [each for each in ahead if not self._changes(now, each, turn)]
        for call in alike:
            if self._has_same_length(call):
                return Match(Action.PASS_THROUGH if call.is_finished else Action.RESUME, call)
        if alike:
            expected = self._latest_record_of(alike[0])
        elif _is_later(expected, turn):  # This call diverged last time, and left no ending.
            return Match(Action.BEGIN)
        changes = self._changes(now, expected, turn)
        if self._has_only_more_patience(expected, now, changes):
            return Match(Action.EXTEND, expected)
        return self._match_with_changes(expected, changes)

    def _match_with_changes(self, call: Call, changes: Changes) -> Match:
        given = self.given
        if not call.is_finished:
            return Match(Action.RESUME, call)
        if given.epochs > call.fit.last_epoch and self._has_same_first_epoch(call):
            return Match(Action.EXTEND if self._can_be_extended(call) else Action.BEGIN, call)
        if not self._has_same_length(call):
            changes["epochs"] = f"epochs was {call.fit.last_epoch}, and is {given.epochs}."
        return Match(Action.REFUSE, call, changes)

    def _can_be_extended(self, call: Call) -> bool:
        """Otherwise a call with more epochs is trained anew, which gives what Keras would."""
        if call != self.calls[-1]:  # A run's steps only go forward.
            return False
        is_whole_call = self.given.initial_epoch == call.fit.initial_epoch
        return not (is_whole_call and (call.fit.has_stopped_early or self._has_other_kind(call)))

    def _has_other_kind(self, call: Call) -> bool:
        """Returns whether an optimizer is of another class than the call on record had."""
        settings = self.given.describe()
        return any(call.fit.settings.get(key) != settings[key] for key in self.given.optimizers())

    def _has_only_more_patience(self, call: Call, now: Provenance, changes: Changes) -> bool:
        """Returns whether the last call stopped early, and would now have gone on from there."""
        name, then = "EarlyStopping.patience", call.provenance()
        is_cut_short = call.fit.has_stopped_early and self.given.epochs > call.epochs_begun
        differing = {key for key, text in now.arguments.items() if then.arguments.get(key) != text}
        return (
            is_cut_short
            and call == self.calls[-1]
            and changes == {HOOKS: "EarlyStopping has changed."}
            and differing == {name}
            and float(now.arguments[name]) > float(then.arguments[name])
        )

    def _begin(self, turn: Turn) -> Match:
        """A script that only goes on from `initial_epoch` may leave the weights to the run."""
        last = self.calls[-1] if self.calls else None
        if turn.after is not None or not (last and last.is_finished and self.given.initial_epoch):
            return Match(Action.BEGIN)
        ours = self.describe(last).initial_weights
        firsts = (each for each in self.calls if each.fit.began_at == last.fit.model_began_at)
        theirs = next(firsts, last).provenance().initial_weights
        has_own_weights = ours and theirs and not ours.has_same_fixed_part(theirs)
        return Match(Action.BEGIN) if has_own_weights else Match(Action.TAKE_OVER, last)

    def _settle_last_try(self) -> None:
        """Gives up the call that raised, unless this one could be another try of it."""
        tried, given = self.script.cut_short, self.given
        if tried is None:
            return
        if tried.model() is not given.model:
            if self.script.has_diverged or not self._is_another_try():
                self.script.give_up()
        elif not (last := self.calls[-1]).is_finished and not self._repeated_from_the_top(False):
            # As after a first phase that was ended by hand.
            fits = given.initial_epoch <= last.epochs_done and last.epochs_begun <= given.epochs
            if self._has_other_kind(last) or not fits:
                self.script.give_up()

    def _is_another_try(self) -> bool:
        """Returns whether a call with a new model is one that this process has made before.

        So it is when a notebook's cell is run again, and not when a loop goes on to its next trial.
        """
        last = self.calls[-1]
        if not last.is_finished and not self.describe(last).changes_from(last.provenance()):
            return True
        return self._repeated_from_the_top(False) is not None

    def _repeated_from_the_top(self, goes_back: bool = True) -> Call | None:
        """After an interruption, a notebook's cell makes again the calls that had returned."""
        script, objects = self.script, Objects.of(self.given)
        candidates = [each for each in script.returned if self._has_same_length(each.call)]
        if script.cut_short is None or not candidates:
            return None
        last = self.calls[-1]
        if last.is_finished and script.cut_short == objects:
            return None
        now = self.describe(candidates[0].call)

        def is_same(call: Call, given_then: Objects) -> bool:
            changes = now.changes_from(call.provenance())
            if given_then.model == objects.model:
                changes.pop(INITIAL_WEIGHTS, None)
            if given_then.optimizers == objects.optimizers:  # Training has moved their rates.
                changes = {k: v for k, v in changes.items() if not k.startswith("optimizer/")}
            return not changes and self._has_same_first_epoch(call) and self._has_same_length(call)

        if not last.is_finished and is_same(last, script.cut_short):
            return None
        for each in candidates:
            if is_same(each.call, each.objects):
                if goes_back:
                    script.go_back_to(each)
                return each.call
        return None

    def _is_ahead(self, call: Call, turn: Turn) -> bool:
        """Returns whether the script has yet to pass this record."""
        if call.fit.began_at < (turn.after or 0):
            return False
        if not call.is_finished:
            return call.fit.turn.position is None or call.fit.turn.position >= (turn.position or 0)
        first = self.given.initial_epoch
        return not call.fit.initial_epoch < call.epochs_begun <= first < self.given.epochs

    def _latest_record_of(self, call: Call) -> Call:
        return [each for each in self.calls if each.fit.began_at == call.fit.began_at][-1]

    def _changes(self, now: Provenance, call: Call, turn: Turn) -> Changes:
        given = self.given
        changes, then = now.changes_from(call.provenance()), call.fit.turn
        if then.position is not None:
            follows_the_same = turn.after is not None and turn.after == then.after
            # It may load its weights from a file, which it has since rewritten.
            saves = any(callback_states.is_a(each, "ModelCheckpoint") for each in given.callbacks)
            if follows_the_same and saves:
                changes.pop(INITIAL_WEIGHTS, None)
            is_from_another = turn.has_same_model and not follows_the_same
            if turn.has_same_model != then.has_same_model or is_from_another:
                changes[INITIAL_WEIGHTS] = "The model begins with other weights."
        if not self._has_same_first_epoch(call):
            changes["initial_epoch"] = (
                f"The call on record began at epoch {call.fit.initial_epoch}, and this one has "
                f"initial_epoch={given.initial_epoch}."
            )
        return changes

    def _has_same_first_epoch(self, call: Call) -> bool:
        given = self.given
        # Format 2 recorded where an extended call went on, and not where it began.
        may_be_extended = call.fit.turn.position is None and not self.script.returned
        return may_be_extended or given.initial_epoch in (call.fit.initial_epoch, given.epochs)

    def _has_same_length(self, call: Call) -> bool:
        stops_alike = call.fit.has_stopped_early and self.given.epochs >= call.epochs_begun
        return stops_alike or self.given.epochs == call.fit.last_epoch


def _is_later(call: Call, turn: Turn) -> bool:
    return (call.fit.turn.position or 0) > (turn.position or 0)
