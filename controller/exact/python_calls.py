"""Seeds `random` and `np.random` for each call of the Python code in a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.exact.stateless import Draw
from controller.support import generators

OPS = frozenset({"PyFunc", "EagerPyFunc"})

_CALLS_WATCHED = 256
_MAX_WAIT_SECS = 120.0  # A callback has the generators for as long as it runs.


class _SeededFunction:
    """Calls a function with the generators seeded, for as long as it may draw from them.

    The generators are global, so seeded calls take turns. A function that only loads files should
    not have to. So one whose first calls draw nothing is taken never to draw.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._draws = False
        self._calls = 0

    def __call__(self, seed: Any, *arguments: Any) -> Any:
        if not self._draws and self._calls >= _CALLS_WATCHED:
            return self._function(*arguments)
        high, low = divmod(int(seed) % 2**64, 2**32)
        with generators.seeded(low, high, 0, max_wait_secs=_MAX_WAIT_SECS):
            return self._call_in_turn(*arguments)

    def _call_in_turn(self, *arguments: Any) -> Any:
        """Calls the function, and notes whether it draws."""
        if self._draws:
            return self._function(*arguments)
        before = generators.outline()
        try:
            return self._function(*arguments)
        finally:
            self._calls += 1
            self._draws = generators.outline() != before


class _SeededGenerator(_SeededFunction):
    """Gives a generator's next item. Its argument is the id of a pass over the generator.

    Only a pass's first item is seeded. The others go on from there, so that a seed which the user's
    code sets holds for the whole pass.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._state_by_pass: dict[int, generators.State] = {}

    def _call_in_turn(self, *arguments: Any) -> Any:
        pass_id = int(arguments[0])
        if pass_id in self._state_by_pass:
            generators.set_state(self._state_by_pass.pop(pass_id))
        item = super()._call_in_turn(*arguments)  # It raises at the end of the pass.
        self._state_by_pass[pass_id] = generators.get_state()
        return item


def seeded_call(
    op: tf.Operation, inputs: Sequence[tf.Tensor], draw: Draw, *, is_a_generator: bool
) -> list[tf.Tensor]:
    """Traces a call of the function behind a `py_function` or `numpy_function` op."""
    seeded = _SeededGenerator if is_a_generator else _SeededFunction
    function = seeded(tf_private.python_function_of(op))
    call = tf.py_function if op.type == "EagerPyFunc" else tf.numpy_function
    seed = tf.reshape(draw.integers(1), [])
    results = call(function.__call__, [seed, *inputs], op.get_attr("Tout"))
    return list(results) if op.outputs else []  # With no outputs, it returns only the op.
