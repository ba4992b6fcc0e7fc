"""Seeds `random` and `np.random` for each call of the Python code in a pipeline."""

import collections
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

    Args:
      is_a_generator: Whether it gives a generator's next item. Then every call of one pass has the
        same seed and the same argument, which is the id of that pass.
    """

    def __init__(self, function: Callable[..., Any], *, is_a_generator: bool) -> None:
        self._function = function
        self._is_a_generator = is_a_generator
        self._items_by_pass: collections.Counter[int] = collections.Counter()
        self._draws = False
        self._calls = 0

    def __call__(self, seed: Any, *arguments: Any) -> Any:
        if not self._draws and self._calls >= _CALLS_WATCHED:
            return self._function(*arguments)
        index = 0
        if self._is_a_generator:
            index = self._items_by_pass[int(arguments[0])]
            self._items_by_pass[int(arguments[0])] += 1
        high, low = divmod(int(seed) % 2**64, 2**32)
        with generators.seeded(low, high, index, max_wait_secs=_MAX_WAIT_SECS):
            if self._draws:
                return self._function(*arguments)
            before = generators.outline()
            try:
                return self._function(*arguments)
            finally:
                self._calls += 1
                self._draws = generators.outline() != before


def seeded_call(
    op: tf.Operation, inputs: Sequence[tf.Tensor], draw: Draw, *, is_a_generator: bool
) -> list[tf.Tensor]:
    """Traces a call of the function behind a `py_function` or `numpy_function` op."""
    function = _SeededFunction(tf_private.python_function_of(op), is_a_generator=is_a_generator)
    call = tf.py_function if op.type == "EagerPyFunc" else tf.numpy_function
    seed = tf.reshape(draw.integers(1), [])
    return list(call(function.__call__, [seed, *inputs], op.get_attr("Tout")) or ())
