"""What this process knows of its earlier calls of `controller.fit`, as in a notebook."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, keras_private
from controller.compat.variables import OPTIMIZERS, tf_variable
from controller.data.pipelines import Shuffles
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.fits import Call, Turn
from controller.records.provenance import InitialWeights


@dataclasses.dataclass(frozen=True)
class Objects:
    """Weak references to the model and the optimizers that a call was given."""

    model: weakref.ref[Any]
    optimizers: tuple[weakref.ref[Any], ...]

    @classmethod
    def of(cls, given: FitArguments) -> "Objects":
        return cls(weakref.ref(given.model), tuple(map(weakref.ref, given.optimizers().values())))


@dataclasses.dataclass(frozen=True)
class Returned:
    """A call that has returned in this process."""

    call: Call
    objects: Objects
    position: int


@dataclasses.dataclass
class ScriptCalls:
    """The calls that this process has made on one run directory.

    Attributes:
      given_up: How many calls since the last that returned have no ending, as after a NaN.
      cut_short: What the last call was given, if it raised.
      has_diverged: Whether that is why it raised.
    """

    returned: list[Returned] = dataclasses.field(default_factory=list)
    given_up: int = 0
    cut_short: Objects | None = None
    has_diverged: bool = False

    def keep_only(self, calls: Collection[Call]) -> None:
        """Forgets those that are no longer on record, as when the directory was deleted."""
        self.returned = [each for each in self.returned if each.call in calls]
        if not calls:
            self.cut_short = None

    def turn_of(self, model: Any) -> Turn:
        if not self.returned:
            return Turn(self.given_up)
        last = self.returned[-1]
        position = last.position + 1 + self.given_up
        return Turn(position, last.call.checkpoint.step, last.objects.model() is model)

    def note_return(self, call: Call, given: FitArguments) -> None:
        position = call.fit.turn.position
        if position is None:
            position = len(self.returned)
        self.returned.append(Returned(call, Objects.of(given), position))
        self.given_up, self.cut_short = 0, None

    def give_up(self) -> None:
        """Makes the next call one of its own, and no further try of the last."""
        self.given_up += 1
        self.cut_short = None

    def go_back_to(self, returned: Returned) -> None:
        """For a notebook's cell of several calls, which is run again from its top."""
        del self.returned[self.returned.index(returned) :]
        self.given_up = 0


scripts: dict[str, ScriptCalls] = collections.defaultdict(ScriptCalls)  # By directory.


@dataclasses.dataclass
class Attempt:
    """A call that may be cut short, and then tried again with the same objects.

    Attributes:
      steps_taken: By earlier tries.
      has_loaded: Whether a checkpoint has been loaded into the model.
      initial_weights: What the model had before either.
    """

    shuffles: dict[Any, Shuffles] = dataclasses.field(default_factory=dict)
    rates: list[tuple[tf.Variable, Any, Any]] = dataclasses.field(default_factory=list)
    steps_taken: int = 0
    has_loaded: bool = False
    initial_weights: InitialWeights | None = None

    def rewind_shuffles(self) -> None:
        for each in self.shuffles.values():
            each.rewind()


_cut_short: weakref.WeakKeyDictionary[Any, Attempt] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def attempting(given: FitArguments) -> Iterator[Attempt]:
    """Another try finds the rates and the shuffles as the first did, like a new process."""
    attempt = _cut_short.pop(given.model, None) or Attempt()
    for variable, at_first, when_left in attempt.rates:
        if variable.numpy() == when_left:  # Or the user has set another.
            variable.assign(at_first)
    for data in given.data.values():
        if isinstance(data, tf.data.Dataset) and data not in attempt.shuffles:
            attempt.shuffles[data] = Shuffles(data)
    parts = (part for each in given.optimizers().values() for part in _parts_of(each))
    rates = (tf_variable(keras_private.configured_learning_rate(part)) for part in parts)
    before = [(rate, rate.numpy()) for rate in rates if isinstance(rate, tf.Variable)]
    try:
        yield attempt
    except BaseException:
        attempt.rates = [(rate, value, rate.numpy()) for rate, value in before]
        _cut_short[given.model] = attempt
        raise
    finally:
        attempt.rewind_shuffles()  # So a later call has the same orders if this one only loads.


def _parts_of(optimizer: Any) -> list[Any]:
    return keras_compat.parts_of(optimizer) if isinstance(optimizer, OPTIMIZERS) else []
