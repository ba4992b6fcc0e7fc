"""Has `tf.random` draw from a generator in a step, so that its state can be saved."""

import contextlib
import weakref
from collections.abc import Callable

import tensorflow as tf

from controller.compat import draws_private
from controller.exact import functions, stateless
from controller.types import ConcreteFunction, Nest


class _Keys:
    """Gives a key to each random op in one replica's trace, or in one eager step."""

    def __init__(self, generator: tf.random.Generator, *, is_eager: bool) -> None:
        self._generator = generator
        self._is_eager = is_eager
        self._of_seeded_ops: dict[tuple[tf.Graph, int, int], tf.Tensor] = {}

    def for_op(self, seed: int, seed2: int) -> stateless.Draw | None:
        """Returns a new draw. Ops with the same seeds draw alike, as for an image and its mask."""
        if not self._is_in_step():
            return None
        if not (seed or seed2):
            return stateless.Draw(self._new())
        identity = (tf.compat.v1.get_default_graph(), seed, seed2)
        if identity not in self._of_seeded_ops:
            self._of_seeded_ops[identity] = self._new()
        return stateless.Draw(self._of_seeded_ops[identity])

    def call_function(
        self,
        call: Callable[..., Nest],
        function: ConcreteFunction,
        tensor_inputs: list[tf.Tensor],
        captured_inputs: list[tf.Tensor],
    ) -> Nest:
        """Calls a function. One of a SavedModel that has random ops gives way to a copy."""
        arguments = [*tensor_inputs, *captured_inputs]
        if draws_private.is_loaded(function) and self._is_in_step():
            if self._is_eager and (keyed := functions.keyed_copy(function)):
                arguments.insert(0, self._new())
                return draws_private.call_in_place_of(function, keyed.function, arguments)
            # A key that came as an argument would look like a fixed seed, which keeps XLA off.
            if copy := functions.copy_that_draws_its_key(function, self._new):
                return draws_private.call_in_place_of(function, copy, arguments)
        return call(function, tensor_inputs, captured_inputs)

    def _is_in_step(self) -> bool:
        """Returns False while a layer makes its weights eagerly in the middle of a trace."""
        return tf.executing_eagerly() == self._is_eager

    def _new(self) -> tf.Tensor:
        return self._generator.uniform_full_int([1], tf.uint64)


def drawing_from(
    generator: tf.random.Generator, *, is_eager: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Makes the random ops that this thread traces in the block draw from `generator`.

    One that was made in a strategy's scope gives each replica other draws.

    Args:
      is_eager: Whether the ops are run eagerly. Each takes the key that it would in a trace.
    """
    keys = _Keys(generator, is_eager=is_eager)
    handlers = stateless.handlers(keys.for_op) | {"call_function": keys.call_function}
    if not is_eager:
        # Otherwise evaluation, or a later run, would draw from the generator of the first trace.
        handlers |= draws_private.keeping_traces_apart(weakref.ref(generator))
    return draws_private.handled_by(handlers)
