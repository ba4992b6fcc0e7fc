"""Holds the patches by which a thread takes over its random draws. tests/compat guards them.

A patch stays for the life of the process, since threads begin and end their use of it in any order.
It changes nothing for a thread that has no handler.
"""

import contextlib
import functools
import inspect
import os
import random
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras.src.random import seed_generator
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager.polymorphic_function import concrete_function, function_context
from tensorflow.python.ops import (
    gen_candidate_sampling_ops,
    gen_image_ops,
    gen_random_ops,
    resource_variable_ops,
    stateful_random_ops,
)
from tensorflow.python.saved_model import load
from tf_keras.src import backend as tf_keras_backend

from controller.types import ConcreteFunction, Nest

# It takes the function that was patched, and then that function's arguments.
Handler: TypeAlias = Callable[..., Any]

# These can be handled, and so can each random op, by its type.
_PLACES = {
    "call_function": (concrete_function.ConcreteFunction, "_call_flat"),
    "context_of_trace": (function_context, "make_function_context"),
    "global_keras_generator": (seed_generator, "global_seed_generator"),
    "next_keras_seed": (keras.random.SeedGenerator, "next"),
    "next_op_seed": (eager_context.Context, "_internal_operation_seed"),
    "numpy_entropy": (np.random.bit_generator, "randbits"),
    "reset_generator": (tf.random.Generator, "reset_from_seed"),
    "seed_python": (random.Random, "seed"),
    "seed_tensorflow": (eager_context.Context, "_set_global_seed"),
    "skip_generator": (tf.random.Generator, "skip"),
}
_MODULES_OF_OPS = (gen_random_ops, gen_image_ops, gen_candidate_sampling_ops)

_thread = threading.local()
_signatures: dict[str, inspect.Signature] = {}  # Of all that has been patched.
_lock = threading.Lock()
_weak_keys: dict[object, object] = {}  # By generator.
# Workers that the user's code forks within a block would otherwise all get the same answers.
os.register_at_fork(after_in_child=lambda: vars(_thread).clear())


@contextlib.contextmanager
def handled_by(handlers: Mapping[str, Handler]) -> Iterator[None]:
    """Passes the calls that this thread makes in the block to these handlers, by name.

    What a handler passes on goes to that of an outer block, if there is one.
    """
    for name in handlers.keys() - _signatures.keys():
        _patch(name)
    outer = getattr(_thread, "blocks", ())
    _thread.blocks = (*outer, handlers)
    try:
        yield
    finally:
        _thread.blocks = outer


def by_name(op_type: str, *args: object, **kwargs: object) -> dict[str, Any]:
    """Returns the arguments that the handler of an op has got, by their names."""
    return _signatures[op_type].bind(*args, **kwargs).arguments


def _patch(name: str) -> None:
    with _lock:
        if name in _signatures:
            return
        places = _places_of(name)
        signature = inspect.signature(getattr(*places[0]))
        for owner, attribute in places:
            setattr(owner, attribute, _dispatcher(name, getattr(owner, attribute)))
        _signatures[name] = signature


def _places_of(name: str) -> list[tuple[object, str]]:
    if name in _PLACES:
        return [_PLACES[name]]
    attribute = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    module = next(module for module in _MODULES_OF_OPS if hasattr(module, attribute))
    return [(module, attribute), (tf.raw_ops, name)]


def _dispatcher(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def dispatch(*args: object, **kwargs: object) -> Any:
        call = usual
        for handlers in getattr(_thread, "blocks", ()):
            if name in handlers:
                call = functools.partial(handlers[name], call)
        return call(*args, **kwargs)

    vars(dispatch)["autograph_info__"] = None  # AutoGraph then leaves it as it is.
    return dispatch


def keeping_traces_apart(purpose: Hashable) -> dict[str, Handler]:
    """Returns a handler that has each `tf.function` reuse only the traces made for this purpose."""

    def make_context(make_usual_context: Callable[..., Any], scope_type: object = None) -> Any:
        usual = make_usual_context(scope_type)
        return usual._replace(context=(usual.context, purpose))

    return {"context_of_trace": make_context}


def with_traces_of_its_own() -> contextlib.AbstractContextManager[object]:
    """Keeps the traces of the block apart from all others, also on the threads of replicas."""
    _patch("context_of_trace")  # Made later, that patch would be undone with this one.
    (handler,) = keeping_traces_apart(purpose=object()).values()
    make_context = functools.partial(handler, function_context.make_function_context)
    return mock.patch.object(function_context, "make_function_context", make_context)


def is_loaded(function: ConcreteFunction) -> bool:
    """Returns whether a function comes from a SavedModel, so that it cannot be traced again."""
    return isinstance(function, load._WrapperFunction)


def call_in_place_of(
    function: ConcreteFunction, copy: ConcreteFunction, arguments: Sequence[tf.Tensor]
) -> Nest:
    """Calls a copy that has flat outputs, and returns them as `function` would. No handler sees it.

    A gradient tape watches the variables of `function`, whose handles are among the `arguments`.
    """
    for variable in function.graph.variables:
        resource_variable_ops.variable_accessed(variable)
    call = inspect.unwrap(concrete_function.ConcreteFunction._call_flat)
    return function.function_type.pack_output(call(copy, list(arguments), copy.captured_inputs))


def generator_within(value: object) -> tf.random.Generator | None:
    """Returns the generator behind a tf_keras layer's draws, which it may not have made yet."""
    if not isinstance(value, tf_keras_backend.RandomGenerator):
        return None
    if value._rng_type != value.RNG_STATEFUL:
        return None
    # A tf.function that saw the variable being made would trace itself twice.
    with tf.init_scope(), tf.variable_creator_scope(_make_plain_variable):
        value._maybe_init()
    return value._generator


def _make_plain_variable(next_creator: object, **arguments: object) -> tf.Variable:
    return resource_variable_ops.default_variable_creator_v2(**arguments)


def may_have_a_seed(generator: object) -> bool:
    """Returns False for a generator of NumPy's that was made with no seed. Python's do not tell."""
    bit_generator = getattr(generator, "_bit_generator", generator)
    entropy = getattr(getattr(bit_generator, "_seed_seq", None), "entropy", None)
    return not isinstance(entropy, int) or entropy < 2**64


def weak_key_for(generator: object) -> object:
    """Returns an object that lives as long as a generator does, and can be referred to weakly.

    NumPy's generators cannot be, but each has a lock of its own. PyTorch's have nothing of the
    kind, so they are kept for good.
    """
    bit_generator = getattr(generator, "_bit_generator", generator)
    if isinstance(bit_generator, np.random.BitGenerator):
        return bit_generator.lock
    if isinstance(generator, random.Random):
        return generator
    return _weak_keys.setdefault(generator, threading.Lock())


def is_global_generator(generator: object) -> bool:
    """Returns whether `tf.random.get_global_generator` gives it, without making that one."""
    return generator is stateful_random_ops.global_generator
