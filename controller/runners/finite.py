"""Finds NaN and infinity in weights."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from controller.compat import tf_private
from controller.errors import Diverged

_MAX_ELEMENTS_FOR_NUMPY = 1 << 16  # A larger tensor is summed where it is, with no copy.


class FiniteCheck:
    """Watches the float variables that start out finite: a mask of -inf is meant to be so."""

    def __init__(self, variables: Mapping[str, tf.Variable]) -> None:
        self.watched = {
            name: variable
            for name, variable in variables.items()
            if variable.dtype.is_floating and _is_finite(variable.read_value())
        }
        self._read = tf_private.reader_of(self.watched.values())

    def first_non_finite(self) -> str | None:
        """Returns the name of the first watched variable that is not finite, if any."""
        values = zip(self.watched, self._read(), strict=True)
        return next((name for name, value in values if not _is_finite(value)), None)

    def require(self, when: str) -> None:
        """Raises `Diverged` if a watched variable is not finite."""
        if name := self.first_non_finite():
            raise diverged(name, when)


def diverged(what: str, when: str) -> Diverged:
    """Returns the error that says what became non-finite, and when."""
    return Diverged(
        f"Training diverged: {what} became non-finite {when}. That state was not saved. "
        "Check the data, or lower the learning rate, and launch again."
    )


def during(first_step: int, last_step: int) -> str:
    """Returns the `when` of `diverged`, for a loop that went from one step to the other."""
    if last_step - first_step <= 1:
        return f"at step {last_step}"
    return f"between steps {first_step + 1} and {last_step}"


def _is_finite(value: tf.Tensor) -> bool:
    is_large = value.shape.num_elements() > _MAX_ELEMENTS_FOR_NUMPY
    # Finite values may overflow their sum, so only a finite sum settles it.
    if is_large and np.isfinite(tf.reduce_sum(value).numpy()):
        return True
    return bool(np.isfinite(value.numpy()).all())
