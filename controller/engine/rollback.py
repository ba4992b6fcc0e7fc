"""Runs a traced function for its results alone."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import tf_private


class Rollback:
    """Undoes what a function writes, as when a sampling layer advances its seed.

    Args:
      function: A concrete function.
      spared: Variables to leave as the function leaves them, as `handles_of` gives them.
      zeroed: Variables that it should find at zero, such as a stateful RNN's.
      reset: Others that are changed beside it.
    """

    def __init__(
        self,
        function: Any,
        *,
        spared: Collection[int] = (),
        zeroed: Sequence[tf.Variable] = (),
        reset: Sequence[tf.Variable] = (),
    ) -> None:
        written = tf_private.variables_used_by(function, written=True)
        self._reset = {
            id(copy.handle): copy for each in reset for copy in tf_private.copies_of(each)
        }
        distinct = {id(each.handle): each for each in written} | self._reset
        self._written = [each for handle, each in distinct.items() if handle not in spared]
        handles = {id(each.handle) for each in self._written}
        copies = (copy for each in zeroed for copy in tf_private.copies_of(each))
        self._zeroed = [copy for copy in copies if id(copy.handle) in handles]

    @property
    def advances_seeds(self) -> bool:
        return any(variable.dtype.is_integer for variable in self._written)

    def mark(self) -> Callable[[], None]:
        """Returns a function that goes back to now."""
        before = [variable.read_value() for variable in self._written]

        def go_back() -> None:
            for variable, value in zip(self._written, before, strict=True):
                variable.assign(value)

        return go_back

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Works while tracing too."""
        go_back = self.mark()
        for variable in self._zeroed:
            variable.assign(tf.zeros_like(variable))
        try:
            yield
        finally:
            go_back()

    @contextlib.contextmanager
    def undoing_resets(self) -> Iterator[contextlib.ExitStack]:
        """Zeroes nothing. Once `pop_all` is called on what it yields, it undoes only `reset`."""
        with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_kept:
            for variable in self._written:
                stack = always if id(variable.handle) in self._reset else unless_kept
                stack.callback(variable.assign, variable.read_value())
            yield unless_kept
