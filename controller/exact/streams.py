"""Answers what Python code draws from TensorFlow and Keras, and its requests for fresh entropy.

The answers are given on the calling thread. Seeding those generators would not do, since a model
that is training meanwhile may use them too.
"""

import contextlib
import random
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import keras
import tensorflow as tf

from controller.compat import draws_private, keras_compat, tf_private
from controller.compat.variables import tf_variable
from controller.exact import held_generators, stateless
from controller.types import ConcreteFunction, Nest

_SEED_RANGE = 2**31 - 1

_integer_variables: MutableMapping[ConcreteFunction, list[tf.Variable]] = (
    weakref.WeakKeyDictionary()
)


class Streams:
    """Answers the draws of one call, or of one pass over a generator, without any shared state.

    Attributes:
      has_drawn: Whether it has answered any.
    """

    def __init__(self, key: object, number: int, numbers_by_id: dict[int, int]) -> None:
        self.has_drawn = False
        self._key = key
        self._number = number
        self._numbers_by_id = numbers_by_id
        self._by_source: dict[Hashable, random.Random] = {}
        # Once the code has set TensorFlow's seed: that seed, and the ops' seeds to come and so far.
        self._tf_seed: int | None = None
        self._op_seeds: random.Random
        self._used_op_seeds: set[int] = set()

    def answering(self) -> contextlib.AbstractContextManager[None]:
        """Answers what this thread draws in the block."""
        handlers: dict[str, draws_private.Handler] = {
            "call_function": self._call_function,
            "global_keras_generator": lambda usual: self if tf.executing_eagerly() else usual(),
            "next_keras_seed": self._next_keras_seed,
            "next_op_seed": self._next_op_seed,
            "numpy_entropy": lambda _, count: self._bits("numpy", count),
            "reset_generator": self._reset_generator,
            "seed_python": self._seed_python,
            "seed_tensorflow": self._seed_tensorflow,
            "skip_generator": self._skip_generator,
        }
        return draws_private.handled_by(stateless.handlers(self._draw_for_op) | handlers)

    def next(self, ordered: bool = True) -> tf.Tensor:
        """Returns a seed for Keras, which takes this object for its global SeedGenerator."""
        return self._state("unheld", 2, tf.int64)

    def _bits(self, source: Hashable, count: int, name: object = None) -> int:
        """Returns the next bits of a source's stream. Two sources of one `name` draw alike."""
        if source not in self._by_source:
            held = self._numbers_by_id.get(source) if isinstance(source, int) else None
            identity = (self._number, name or source) if held is None else (held,)
            self._by_source[source] = stream(self._key, *identity)
        self.has_drawn = True
        return self._by_source[source].getrandbits(count)

    def _state(self, source: Hashable, size: int, dtype: tf.DType) -> tf.Tensor:
        """Returns a new state for a generator. Keras keeps only 31 bits of each number."""
        return tf.constant([self._bits(source, 30) for _ in range(size)], dtype)

    def _draw_for_op(self, seed: int, op_seed: int) -> stateless.Draw | None:
        """Returns a new draw. After the code has set a seed, it is TensorFlow's own."""
        if not tf.executing_eagerly():
            return None
        if self._tf_seed is None or op_seed in self._used_op_seeds:
            return stateless.Draw(tf.constant([self._bits("ops", 64)], tf.uint64))
        self.has_drawn = True
        self._used_op_seeds.add(op_seed)
        return stateless.Draw(tf.constant([self._tf_seed % _SEED_RANGE], tf.uint64), op_seed)

    def _next_op_seed(self, usual: Callable[..., int], context: object) -> int:
        return usual(context) if self._tf_seed is None else self._op_seeds.randint(0, _SEED_RANGE)

    def _source_for(self, generator: held_generators.InVariable) -> Hashable:
        """Returns None for a generator that the code has made itself, whose seed then holds."""
        if not tf.executing_eagerly():
            return None
        if id_of(generator) in self._numbers_by_id:
            return id_of(generator)
        return "unheld" if draws_private.is_global_generator(generator) else None

    def _next_keras_seed(
        self, usual: Callable[..., Any], generator: keras.random.SeedGenerator, ordered: bool = True
    ) -> tf.Tensor:
        source = self._source_for(generator)
        return (
            self._state(source, 2, generator.state.dtype) if source else usual(generator, ordered)
        )

    def _skip_generator(
        self, usual: Callable[..., Any], generator: tf.random.Generator, delta: tf.Tensor
    ) -> tf.Tensor:
        """Returns the state from which a `tf.random.Generator` makes its next draw."""
        source = self._source_for(generator)
        return self._state(source, 3, tf.int64) if source else usual(generator, delta)

    def _reset_generator(
        self, usual: Callable[..., Any], generator: tf.random.Generator, seed: int
    ) -> None:
        usual(generator, seed)
        if source := self._source_for(generator):
            self._by_source[source] = stream(int(seed))

    def _seed_tensorflow(self, usual: Callable[..., Any], context: object, seed: Any) -> None:
        usual(context, seed)
        if seed is not None:
            self._by_source["ops"] = stream(int(seed))
            self._tf_seed = int(seed)
            self._op_seeds = random.Random(int(seed))
            self._used_op_seeds.clear()

    def _seed_python(
        self,
        usual: Callable[..., Any],
        generator: random.Random,
        a: object = None,
        version: int = 2,
    ) -> None:
        usual(generator, self._bits("python", 128) if a is None else a, version)

    def _call_function(
        self,
        call: Callable[..., Nest],
        function: ConcreteFunction,
        tensor_inputs: list[tf.Tensor],
        captured_inputs: list[tf.Tensor],
    ) -> Nest:
        """Calls a `tf.function` on generators of this call's own, and with a key for its ops."""
        from controller.exact import functions  # It imports this module, for the calls of Python.

        if not tf.executing_eagerly():
            return call(function, tensor_inputs, captured_inputs)
        stand_ins = self._stand_ins_for_generators(function)
        captured = [
            stand_ins[id(each)].handle if id(each) in stand_ins else each
            for each in captured_inputs
        ]
        copy = functions.keyed_copy(function)
        if copy is None:
            return call(function, tensor_inputs, captured)
        # Two functions whose ops have the same seeds draw alike, as for an image and its mask.
        bits = self._bits(function if copy.seeds else "ops", 64, name=copy.seeds)
        arguments = [tf.constant([bits], tf.uint64), *tensor_inputs, *captured]
        return draws_private.call_in_place_of(function, copy.function, arguments)

    def _stand_ins_for_generators(self, function: ConcreteFunction) -> dict[int, tf.Variable]:
        """Returns a new variable for each generator of a function, by the id of its handle."""
        stand_ins = {}
        for variable in _integer_variables_of(function):
            is_held = id(variable.handle) in self._numbers_by_id
            if is_held or keras_compat.is_shared_seed(variable):
                source = id(variable.handle) if is_held else "unheld"
                state = self._state(source, variable.shape[0], variable.dtype)
                stand_ins[id(variable.handle)] = tf.Variable(state, trainable=False)
        return stand_ins


def _integer_variables_of(function: ConcreteFunction) -> list[tf.Variable]:
    """Returns those of a function's variables that may be generators. It looks only once."""
    if function not in _integer_variables:
        variables = tf_private.variables_used_by(function)
        _integer_variables[function] = [each for each in variables if each.dtype.is_integer]
    return _integer_variables[function]


def id_of(generator: held_generators.InVariable) -> int:
    """Returns the id of the handle of a generator's variable."""
    return id(tf_private.copies_of(tf_variable(generator.state))[0].handle)


def stream(*identity: object) -> random.Random:
    """Returns a generator whose draws follow from these plain values."""
    return random.Random(repr(identity))
