"""Finds the step at which a weight became non-finite, so that no step has to look at them all."""

from collections.abc import Callable, Collection, Mapping

import tensorflow as tf

from controller.compat import tf_private

_MAX_BYTES = 32 << 20  # A mark costs a copy of the state.


class Rewinder:
    """Can put the training state back to where it was marked, if that state is small."""

    def __init__(self, variables: Collection[tf.Variable]) -> None:
        size = sum((each.shape.num_elements() or 0) * each.dtype.size for each in variables)
        self.is_affordable = size <= _MAX_BYTES
        self._variables, self._read = variables, tf_private.reader_of(variables)
        self._marked: list[tf.Tensor] = []

    def mark(self) -> None:
        self._marked = self._read()

    def rewind(self) -> None:
        for variable, value in zip(self._variables, self._marked, strict=True):
            variable.assign(value)


def replay_to_first_bad_step(
    rewinder: Rewinder, good: int, bad: int, train: Callable[[int], bool]
) -> bool:
    """Bisects from the mark, at step `good`. Returns False if the fault does not come again.

    `train(n)` takes n steps, and returns whether the loss and the weights stayed finite.
    """
    while True:
        rewinder.rewind()
        if bad - good == 1:
            return not train(1)
        if train((middle := (good + bad) // 2) - good):
            rewinder.mark()
            good = middle
        else:
            bad = middle


def replace_non_finite(weights: Mapping[str, tf.Variable]) -> None:
    """With values that keep a layer's outputs moderate. A broken example is broken under any."""
    for each in weights.values():
        value, fan_in = each.read_value(), each.shape[:-1].num_elements() or 1
        each.assign(tf.where(tf.math.is_finite(value), value, tf.cast(1 / fan_in, each.dtype)))
