"""Turns the Python of a step into a function that can be called, and that shows what it uses."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.engine import microbatches
from controller.engine.inputs.reader import Reader
from controller.support import garbage
from controller.types import BatchSpec, ConcreteFunction, Nest

Context = contextlib.AbstractContextManager[object]


class Argument(NamedTuple):
    """An argument of a function: its spec, and what returns a value to try the function on."""

    spec: BatchSpec
    sample: Callable[[], Nest]

    @classmethod
    def batch_of(cls, reader: Reader) -> "Argument":
        """Returns the argument that is any batch of `reader`."""
        return cls(reader.spec, lambda: reader.sample)

    @classmethod
    def like(cls, value: Nest) -> "Argument":
        """Returns the argument that has the shapes and the types of `value`."""
        return cls(microbatches.spec_of(value), lambda: value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a graph keeps of the moment when it was traced, and an eager call needs each time.

    Attributes:
      settings: Returns the context that the function was traced in.
      draws: The generator that `tf.random` draws from.
      seed, position: With these two, the second of which counts the calls, NumPy is seeded.
      may_write: Returns the variables that it may write, whichever way its Python branches.
    """

    settings: Callable[[], Context]
    draws: tf.random.Generator
    seed: int
    position: Callable[[], int]
    may_write: Callable[[], Iterable[tf.Variable]]


class Tracer:
    """Makes graphs. `engine.eager` has the tracer for steps that run without one."""

    is_eager = False

    def trace(
        self, function: Callable[..., object], *arguments: Argument, jit_compile: bool | None = None
    ) -> ConcreteFunction:
        """Returns `function` for these arguments. No variable has changed afterwards."""
        traceable = tf.function(function, autograph=False, jit_compile=jit_compile)
        with garbage.collection_paused():
            concrete = traceable.get_concrete_function(*(argument.spec for argument in arguments))
        tf_private.forget_custom_gradients(concrete)
        return concrete

    def within(self, function: ConcreteFunction, surroundings: Surroundings) -> ConcreteFunction:
        """Returns a function that `trace` made, such that each call of it has `surroundings`."""
        return function

    def rehearsing(self) -> Context:
        """Returns the context for calls of the user's code that are no part of the run."""
        return contextlib.nullcontext()

    def keeping_counters(self) -> Context:
        """Returns a context that undoes any change to the numbers which training has in Python."""
        return contextlib.nullcontext()

    def explaining_export(self) -> Context:
        """Returns a context that says why an export fails, if that has to do with this tracer."""
        return contextlib.nullcontext()

    def op_types(self, function: ConcreteFunction) -> set[str]:
        """Returns the types of op that a call of the function runs."""
        return graphs.ops_in(function)


def with_state_made_aside(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """Wraps a step so that making its optimizer's slots and its metrics costs no second trace.

    A `tf.function` that makes a variable is traced again, to see that it makes no more. It need not
    know of these, in a step that is known to make them once.
    """

    def create(make_variable: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        is_slot = tf.executing_eagerly() and options.get("trainable") is False
        is_sum = options.get("synchronization") == tf.VariableSynchronization.ON_READ
        is_of_metric = is_sum and callable(options.get("initial_value"))
        if not (is_slot or is_of_metric):
            return make_variable(**options)
        with tf.init_scope():
            return make_variable(**options | {"experimental_enable_variable_lifting": False})

    def call(*arguments: Nest) -> Nest:
        with tf.variable_creator_scope(create):
            return function(*arguments)

    return call
