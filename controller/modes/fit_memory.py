"""What this process knows of its earlier calls of `controller.fit`, as in a notebook."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.compat import keras_compat, keras_private
from controller.compat.variables import OPTIMIZERS, tf_variable
from controller.data.pipelines import Shuffles
from controller.interop.fit_arguments import FitArguments


@dataclasses.dataclass(frozen=True)
class Returned:
    """A call that has returned. `given` is equal for a notebook's cell that is run again."""

    ending: Checkpoint
    model: Any  # A weak reference.
    given: tuple[Any, ...]

    @classmethod
    def of(cls, ending: Checkpoint, given: FitArguments) -> "Returned":
        return cls(ending, weakref.ref(given.model), identity(given))


returned: dict[str, list[Returned]] = collections.defaultdict(list)  # By directory, in order.


def identity(given: FitArguments) -> tuple[Any, ...]:
    optimizers = map(weakref.ref, given.optimizers().values())
    return weakref.ref(given.model), given.epochs, given.initial_epoch, *optimizers


@dataclasses.dataclass
class Attempt:
    """A call that may be cut short, and then tried again with the same objects.

    Attributes:
      steps_taken: By earlier tries.
    """

    shuffles: dict[Any, Shuffles] = dataclasses.field(default_factory=dict)
    rates: list[tuple[tf.Variable, Any, Any]] = dataclasses.field(default_factory=list)
    steps_taken: int = 0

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
