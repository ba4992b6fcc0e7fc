"""Lets a call of `controller.fit` that raised be tried again in the same process.

A new process would make its optimizers and datasets afresh. Another try in a notebook has the old
ones, so their learning rates and shuffles are put back to where the first try found them.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from controller.compat import keras_compat, optimizers_private
from controller.compat.variables import OPTIMIZERS, tf_variable
from controller.data.pipelines import Shuffles
from controller.hooks.keras_callbacks.additions import GivenValue
from controller.keras_fit.arguments import FitArguments
from controller.keras_fit.readers.py_datasets import EpochCalls
from controller.records.provenance import InitialWeights
from controller.types import Model


class _MovedRate(NamedTuple):
    """A learning rate, with its values before and after a try that raised."""

    variable: tf.Variable
    at_first: float
    when_left: float


@dataclasses.dataclass
class Attempt:
    """A call that may be cut short, and then tried again with the same objects.

    Attributes:
      steps_taken: How many steps earlier tries have taken.
      has_loaded: Whether a checkpoint has been loaded into the model.
      initial_weights: What the model had before any step or checkpoint.
      weights_when_left: A checksum of the weights that the last try left, if it began to train.
      epoch_calls: How far the tries have moved a PyDataset on.
      given_by_script: By callback's name, what the variables that it changes held at first.
    """

    shuffles: dict[tf.data.Dataset, Shuffles] = dataclasses.field(default_factory=dict)
    rates: list[_MovedRate] = dataclasses.field(default_factory=list)
    steps_taken: int = 0
    has_loaded: bool = False
    initial_weights: InitialWeights | None = None
    weights_when_left: str | None = None
    epoch_calls: EpochCalls = dataclasses.field(default_factory=EpochCalls)
    given_by_script: dict[str, dict[str, GivenValue]] = dataclasses.field(default_factory=dict)

    def forget_tries(self) -> None:
        """Makes it a call of its own, which begins with the weights that the model has now."""
        self.steps_taken = 0
        self.has_loaded = False

    def rewind_shuffles(self) -> None:
        for shuffles in self.shuffles.values():
            shuffles.rewind()

    def rewind_rates(self) -> None:
        for rate in self.rates:
            if rate.variable.numpy() == rate.when_left:  # Otherwise the user has set another.
                rate.variable.assign(rate.at_first)


_cut_short: weakref.WeakKeyDictionary[Model, Attempt] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def attempting(given: FitArguments) -> Iterator[Attempt]:
    """Yields the model's attempt, and keeps it for another try if the block raises."""
    attempt = _cut_short.pop(given.model, None) or Attempt()
    attempt.rewind_rates()
    for data in given.data.values():
        if isinstance(data, tf.data.Dataset) and data not in attempt.shuffles:
            attempt.shuffles[data] = Shuffles(data)
    rates_before = [(rate, rate.numpy()) for rate in _rate_variables(given)]
    try:
        yield attempt
    except BaseException:
        attempt.rates = [
            _MovedRate(rate, at_first=value, when_left=rate.numpy()) for rate, value in rates_before
        ]
        _cut_short[given.model] = attempt
        raise
    finally:
        # A later call then gets the same orders whether this one has trained or only loaded.
        attempt.rewind_shuffles()


def _rate_variables(given: FitArguments) -> Iterator[tf.Variable]:
    """Yields the learning rates that are variables, as opposed to schedules."""
    for optimizer in given.optimizers().values():
        if not isinstance(optimizer, OPTIMIZERS):
            continue
        for part in keras_compat.parts_of(optimizer):
            rate = tf_variable(optimizers_private.configured_learning_rate(part))
            if isinstance(rate, tf.Variable):
                yield rate
