"""Runs a traced function for its results alone."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from controller.compat import tf_private
from controller.types import ConcreteFunction


class Rollback:
    """Undoes what a function writes, as when a sampling layer advances its seed.

    Args:
      spared: Variables to leave as the function leaves them, as `handles_of` gives them.
      zeroed: Variables that it should find at zero, such as a stateful RNN's.
      reset: Further variables to put back, which the caller resets beside the function.
    """

    def __init__(
        self,
        function: ConcreteFunction,
        *,
        spared: Collection[int] = (),
        zeroed: Sequence[tf.Variable] = (),
        reset: Sequence[tf.Variable] = (),
    ) -> None:
        written = tf_private.variables_used_by(function, written=True)
        self._reset = _by_handle(_copies_of_all(reset))
        changed = _by_handle(written) | self._reset
        undone = {handle: changed[handle] for handle in changed if handle not in spared}
        self._undone = list(undone.values())
        self._zeroed = [copy for copy in _copies_of_all(zeroed) if id(copy.handle) in undone]

    @property
    def advances_seeds(self) -> bool:
        """Whether it undoes a write to an integer variable, which is taken for a seed."""
        return any(variable.dtype.is_integer for variable in self._undone)

    def mark(self) -> Callable[[], None]:
        """Returns a function that gives the variables back the values that they have now."""
        before = [variable.read_value() for variable in self._undone]

        def go_back() -> None:
            for variable, value in zip(self._undone, before, strict=True):
                variable.assign(value)

        return go_back

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undoes what the function writes within the block. It works while tracing too."""
        go_back = self.mark()
        for variable in self._zeroed:
            variable.assign(tf.zeros_like(variable))
        try:
            yield
        finally:
            go_back()

    @contextlib.contextmanager
    def undoing_resets(self) -> Iterator[contextlib.ExitStack]:
        """Undoes the block's writes as `undoing` does, but zeroes nothing and lets them be kept.

        Once `pop_all` is called on what it yields, it puts back only the `reset` variables.
        """
        with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_kept:
            for variable in self._undone:
                stack = always if id(variable.handle) in self._reset else unless_kept
                stack.callback(variable.assign, variable.read_value())
            yield unless_kept


def _copies_of_all(variables: Iterable[tf.Variable]) -> list[tf.Variable]:
    return [copy for variable in variables for copy in tf_private.copies_of(variable)]


def _by_handle(variables: Iterable[tf.Variable]) -> dict[int, tf.Variable]:
    return {id(variable.handle): variable for variable in variables}
