"""Finds the step at which a weight became non-finite, so that no step has to look at them all."""

from collections.abc import Callable, Collection, Mapping

import tensorflow as tf

from controller.compat import tf_private

_MAX_BYTES = 32 << 20  # A mark costs a copy of the state.


class Rewinder:
    """Puts the training state back to where it was marked.

    Attributes:
      is_affordable: Whether the state is small enough to be marked before every loop.
    """

    def __init__(self, variables: Collection[tf.Variable]) -> None:
        size = sum(
            (variable.shape.num_elements() or 0) * variable.dtype.size for variable in variables
        )
        self.is_affordable = size <= _MAX_BYTES
        self._variables = variables
        self._read = tf_private.reader_of(variables)
        self._marked: list[tf.Tensor] = []

    def mark(self) -> None:
        """Keeps the variables' current values."""
        self._marked = self._read()

    def rewind(self) -> None:
        """Gives the variables the values that were last marked."""
        for variable, value in zip(self._variables, self._marked, strict=True):
            variable.assign(value)


def replay_to_first_bad_step(
    rewinder: Rewinder, *, good: int, bad: int, train: Callable[[int], bool]
) -> bool:
    """Bisects until it has just taken the first bad step. Returns False if no fault comes again.

    Args:
      good: The step at which the rewinder was marked.
      bad: A step by which the fault had come.
      train: Takes that many steps, and returns whether the loss and the weights stayed finite.
    """
    while True:
        rewinder.rewind()
        if bad - good == 1:
            return not train(1)
        middle = (good + bad) // 2
        if train(middle - good):
            rewinder.mark()
            good = middle
        else:
            bad = middle


def replace_non_finite(weights: Mapping[str, tf.Variable]) -> None:
    """Replaces NaN and infinity with values that keep a layer's outputs moderate.

    Any such values will do, since a broken example is broken under all of them.
    """
    for weight in weights.values():
        value = weight.read_value()
        fan_in = weight.shape[:-1].num_elements() or 1
        weight.assign(tf.where(tf.math.is_finite(value), value, tf.cast(1 / fan_in, weight.dtype)))
