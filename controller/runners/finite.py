"""Finds NaN and infinity in weights."""

from collections.abc import Iterable, Mapping

import tensorflow as tf

from controller.compat import graphs
from controller.errors import Diverged


class FiniteCheck:
    """Watches the float variables that start out finite: a mask of -inf is meant to be so."""

    def __init__(self, variables: Mapping[str, tf.Variable]) -> None:
        self.watched = {
            name: variable
            for name, variable in variables.items()
            if variable.dtype.is_floating and _is_finite(variable)
        }
        self._all_finite = graphs.traced_when_called(lambda: sums_are_finite(self.watched.values()))

    def require(self, when: str) -> None:
        if not self._all_finite():
            require_finite(self.watched, when)


def require_finite(variables: Mapping[str, tf.Variable], when: str) -> None:
    for name, variable in variables.items():
        if not _is_finite(variable):
            raise diverged(name, when)


def sums_are_finite(values: Iterable[tf.Tensor]) -> tf.Tensor:
    """One pass and no copy. It can raise a false alarm, when finite values overflow their sum."""
    sums = [tf.cast(_total(value), tf.float32) for value in values]
    return tf.math.is_finite(tf.add_n(sums)) if sums else tf.constant(True)


def _total(value: tf.Tensor) -> tf.Tensor:
    if value.shape.rank == 2:  # XLA vectorises a product, and not a sum.
        value = tf.matmul(tf.ones([1, tf.shape(value)[0]], value.dtype), value)
    return tf.reduce_sum(value)


def diverged(what: str, when: str) -> Diverged:
    return Diverged(
        f"Training diverged: {what} became non-finite {when}. That state was not saved. "
        "Check the data, or lower the learning rate, and launch again."
    )


def during(first_step: int, last_step: int) -> str:
    """Says when, for a loop that went from `first_step` to `last_step`."""
    if last_step - first_step <= 1:
        return f"at step {last_step}"
    return f"between steps {first_step + 1} and {last_step}"


def _is_finite(variable: tf.Variable) -> bool:
    return bool(tf.reduce_all(tf.math.is_finite(variable)))
