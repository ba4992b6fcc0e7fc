"""Has `tf.random` draw from a generator in an eager step, as `exact.step_draws` does in a trace."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.exact.stateless import EQUIVALENTS, Draw


def drawing_from(generator: tf.random.Generator) -> contextlib.AbstractContextManager[object]:
    """Makes the random ops that this thread runs eagerly in the block draw from `generator`.

    Each op takes the key that it would in a trace, so the draws are those of a traced run.
    """
    thread = threading.get_ident()
    keys_by_seeds: dict[tuple[int, int], tf.Tensor] = {}

    def key_for(seed: int, seed2: int) -> tf.Tensor:
        """Returns a new key. Ops with the same seeds draw alike, as for an image and its mask."""
        if (seed, seed2) not in keys_by_seeds or not (seed or seed2):
            keys_by_seeds[seed, seed2] = generator.uniform_full_int([1], tf.uint64)
        return keys_by_seeds[seed, seed2]

    def wrap(op_type: str, run_op: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_op)  # The patch for traces goes on top, and reads the signature.
        def run_stateless_op(*args: object, **kwargs: object) -> Any:
            if threading.get_ident() != thread or not tf.executing_eagerly():
                return run_op(*args, **kwargs)
            given = inspect.signature(run_op).bind(*args, **kwargs).arguments
            key = key_for(given.get("seed", 0), given.get("seed2", 0))
            return EQUIVALENTS[op_type](Draw(key), **given)

        return run_stateless_op

    return tf_private.wrapping_random_ops(EQUIVALENTS, wrap)
