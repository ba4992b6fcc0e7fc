"""Runs a traced function for its results alone."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import tf_private


class Rollback:
    """Undoes what a function writes, as when a sampling layer advances its seed.

    Args:
      function: A concrete function.
      spared: Variables to leave as the function leaves them, as `handles_of` gives them.
      zeroed: Variables that it should find at zero, such as a stateful RNN's.
    """

    def __init__(
        self, function: Any, *, spared: Collection[int] = (), zeroed: Sequence[tf.Variable] = ()
    ) -> None:
        written = tf_private.variables_used_by(function, written=True)
        self._written = [each for each in written if id(each.handle) not in spared]
        handles = {id(each.handle) for each in self._written}
        copies = (copy for each in zeroed for copy in tf_private.copies_of(each))
        self._zeroed = [copy for copy in copies if id(copy.handle) in handles]

    @property
    def advances_seeds(self) -> bool:
        return any(variable.dtype.is_integer for variable in self._written)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Works while tracing too."""
        before = [variable.read_value() for variable in self._written]
        for variable in self._zeroed:
            variable.assign(tf.zeros_like(variable))
        try:
            yield
        finally:
            for variable, value in zip(self._written, before, strict=True):
                variable.assign(value)
