"""What this process remembers of its earlier calls of `controller.fit`, as in a notebook."""

import collections
import dataclasses
import weakref
from collections.abc import Collection

from controller.display import notebook
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.call_records import PlaceInScript, SavedCall
from controller.types import Model, Optimizer


@dataclasses.dataclass(frozen=True)
class GivenObjects:
    """Weak references to the model and the optimizers that a call was given."""

    model: weakref.ref[Model]
    optimizers: tuple[weakref.ref[Optimizer], ...]

    @classmethod
    def of(cls, given: FitArguments) -> "GivenObjects":
        optimizers = tuple(map(weakref.ref, given.optimizers().values()))
        return cls(model=weakref.ref(given.model), optimizers=optimizers)


@dataclasses.dataclass(frozen=True)
class ReturnedCall:
    """A call that has returned in this process, after `position` others."""

    call: SavedCall
    objects: GivenObjects
    position: int
    execution: notebook.CellExecution | None


@dataclasses.dataclass
class ScriptCalls:
    """The calls that this process has made on one run directory.

    Attributes:
      given_up: How many calls since the last that returned have no ending, as after a NaN.
      cut_short: What the last call was given, if it raised.
      has_diverged: Whether divergence is why it raised.
    """

    returned: list[ReturnedCall] = dataclasses.field(default_factory=list)
    given_up: int = 0
    cut_short: GivenObjects | None = None
    has_diverged: bool = False

    def keep_only(self, calls: Collection[SavedCall]) -> None:
        """Forgets the calls that are no longer on record, as when the directory was deleted."""
        self.returned = [returned for returned in self.returned if returned.call in calls]
        if not calls:
            self.cut_short = None

    def forget_other_models(self, model: Model) -> None:
        """Has the next call matched as the script's first, unless the last one was on `model`."""
        last = self.cut_short or (self.returned[-1].objects if self.returned else None)
        if last is None or last.model() is not model:
            self.returned = []
            self.given_up = 0
            self.cut_short = None

    def next_place(self, model: Model) -> PlaceInScript:
        """Returns where a call on `model` comes if it is made now."""
        if not self.returned:
            return PlaceInScript(position=self.given_up)
        last = self.returned[-1]
        return PlaceInScript(
            position=last.position + 1 + self.given_up,
            after=last.call.checkpoint.step,
            has_same_model=last.objects.model() is model,
        )

    def is_cell_run_again(self) -> bool:
        """Returns whether the notebook's present cell made a call when it was run before."""
        now = notebook.current_execution()
        earlier = [returned.execution for returned in self.returned if returned.execution]
        return any(now and then.cell == now.cell and then.count != now.count for then in earlier)

    def note_return(self, call: SavedCall, given: FitArguments) -> None:
        position = call.record.turn.position
        if position is None:
            position = len(self.returned)
        execution = notebook.current_execution()
        self.returned.append(ReturnedCall(call, GivenObjects.of(given), position, execution))
        self.given_up = 0
        self.cut_short = None

    def give_up(self) -> None:
        """Makes the next call one of its own, and no further try of the last."""
        self.given_up += 1
        self.cut_short = None

    def go_back_to(self, returned: ReturnedCall) -> None:
        """Forgets a call and those after it, as when a notebook's cell is run again."""
        del self.returned[self.returned.index(returned) :]
        self.given_up = 0


by_directory: dict[str, ScriptCalls] = collections.defaultdict(ScriptCalls)
