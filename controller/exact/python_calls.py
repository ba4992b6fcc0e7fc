"""Seeds each call of the Python code in a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import tf_private
from controller.exact import python_draws
from controller.exact.identities import DrawNumbers
from controller.exact.stateless import Draw
from controller.exact.streams import Streams
from controller.support import generators

OPS = frozenset({"PyFunc", "EagerPyFunc"})

_CALLS_WATCHED = 256
_MAX_WAIT_SECS = 120.0  # A callback has the generators for as long as it runs.


class _SeededFunction:
    """Calls a function with the generators seeded, for as long as it may draw from them.

    The generators are global, so seeded calls take turns. A function that only loads files should
    not have to. So one whose first calls draw nothing is taken never to draw.
    """

    def __init__(self, function: Callable[..., Any], code: python_draws.Code) -> None:
        self._function = function
        self._code = code
        self._draws = False
        self._calls = 0

    def __call__(self, seeds: Any, *arguments: Any) -> Any:
        key, seed = np.asarray(seeds).tolist()
        if not self._draws and self._calls >= _CALLS_WATCHED:
            with self._streams_for(key, arguments).answering():
                return self._function(*arguments)
        high, low = divmod(seed % 2**64, 2**32)
        with (
            generators.seeded(low, high, 0, max_wait_secs=_MAX_WAIT_SECS),
            self._code.drawing_by(key, self._streams_for(key, arguments)),
        ):
            result = self._call_in_turn(*arguments)
            has_made_generators = self._code.note_call()
        # Only now can those be seeded, so the first call is made again.
        return self(seeds, *arguments) if has_made_generators else result

    def _streams_for(self, key: int, arguments: Sequence[Any]) -> Streams:
        return self._code.streams(key)

    def _call_in_turn(self, *arguments: Any) -> Any:
        """Calls the function, and notes whether it draws from a generator that threads share."""
        if self._draws:
            return self._function(*arguments)
        before = self._code.outline()
        try:
            return self._function(*arguments)
        finally:
            self._calls += 1
            self._draws = self._code.outline() != before


class _SeededGenerator(_SeededFunction):
    """Gives a generator's next item. Its argument is the id of a pass over the generator.

    Only a pass's first item is seeded. The others go on from there, so that a seed which the user's
    code sets holds for the whole pass.
    """

    def __init__(self, function: Callable[..., Any], code: python_draws.Code) -> None:
        super().__init__(function, code)
        self._state_by_pass: dict[int, python_draws.State] = {}
        self._streams_by_pass: dict[int, Streams] = {}

    def __call__(self, seeds: Any, *arguments: Any) -> Any:
        try:
            return super().__call__(seeds, *arguments)
        except StopIteration:
            del self._streams_by_pass[int(arguments[0])]
            raise

    def _streams_for(self, key: int, arguments: Sequence[Any]) -> Streams:
        return self._streams_by_pass.setdefault(int(arguments[0]), self._code.streams(key))

    def _call_in_turn(self, *arguments: Any) -> Any:
        pass_id = int(arguments[0])
        with self._code.kept_seeds_restored():  # Each pass then begins with them.
            if pass_id in self._state_by_pass:
                self._code.set_state(self._state_by_pass.pop(pass_id))
            item = super()._call_in_turn(*arguments)  # It raises at the end of the pass.
            self._code.note_call()  # This pass goes on from any generator that it has made.
            self._state_by_pass[pass_id] = self._code.get_state()
        return item


def seeded_call(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    key: tf.Tensor,
    numbers: DrawNumbers,
    *,
    is_a_generator: bool,
    is_read_once: bool,
) -> list[tf.Tensor]:
    """Traces a call of the function behind a `py_function` or `numpy_function` op.

    Args:
      is_a_generator: Whether the function gives the next item of `from_generator`.
      is_read_once: Whether each launch makes one pass over such a generator. Its own seeds then
        hold, since they may cut the splits.
    """
    original = tf_private.python_function_of(op)
    code = python_draws.Code(original, numbers, keeps_seeds=is_a_generator and is_read_once)
    function = (_SeededGenerator if is_a_generator else _SeededFunction)(original, code)
    call = tf.py_function if op.type == "EagerPyFunc" else tf.numpy_function
    own_seed = Draw(key, numbers.independent()).integers(1)
    seeds = tf.concat([tf.cast(key, tf.int64), own_seed], axis=0)
    results = call(function.__call__, [seeds, *inputs], op.get_attr("Tout"))
    return list(results) if op.outputs else []  # With no outputs, it returns only the op.
