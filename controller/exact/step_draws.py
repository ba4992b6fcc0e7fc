"""Has `tf.random` draw from a generator while a step is traced, so that its state can be saved."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.exact.stateless import EQUIVALENTS, Draw


class _Keys:
    """Gives a key to each random op in one replica's trace."""

    def __init__(self, generator: tf.random.Generator) -> None:
        self.generator = generator
        self._of_seeded_ops: dict[tuple[tf.Graph, int, int], tf.Tensor] = {}

    def for_op(self, seed: int, seed2: int) -> tf.Tensor:
        """Returns a new key. Ops with the same seeds draw alike, as for an image and its mask."""
        if not (seed or seed2):
            return self._new()
        identity = (tf.compat.v1.get_default_graph(), seed, seed2)
        if identity not in self._of_seeded_ops:
            self._of_seeded_ops[identity] = self._new()
        return self._of_seeded_ops[identity]

    def _new(self) -> tf.Tensor:
        return self.generator.uniform_full_int([1], tf.uint64)


class _Patches:
    """Keeps TensorFlow's random ops patched for as long as any thread is tracing a step.

    Replicas are traced on threads of their own, which take turns.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._users = 0
        self._installed = contextlib.ExitStack()

    @contextlib.contextmanager
    def using(self, keys: _Keys) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._installed = tf_private.wrapping_random_ops(EQUIVALENTS, self._wrap)
                self._installed.enter_context(tf_private.keeping_traces_apart(self._purpose))
            self._users += 1
        self._thread.keys = keys
        try:
            yield
        finally:
            self._thread.keys = None
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._installed.close()

    def _purpose(self) -> Hashable:
        """Identifies this thread's generator. A `tf.function` is traced again for each one.

        Otherwise evaluation, or a later run, would draw from the generator of the first trace.
        """
        keys = getattr(self._thread, "keys", None)
        return None if keys is None else weakref.ref(keys.generator)

    def _wrap(self, op_type: str, make_op: Callable[..., Any]) -> Callable[..., Any]:
        def make_stateless_op(*args: object, **kwargs: object) -> Any:
            keys = getattr(self._thread, "keys", None)
            if keys is None or tf.executing_eagerly():  # A layer may make its weights eagerly.
                return make_op(*args, **kwargs)
            given = inspect.signature(make_op).bind(*args, **kwargs).arguments
            key = keys.for_op(given.get("seed"), given.get("seed2"))
            return EQUIVALENTS[op_type](Draw(key), **given)

        return make_stateless_op


_patches = _Patches()


def drawing_from(generator: tf.random.Generator) -> contextlib.AbstractContextManager[None]:
    """Makes the random ops that this thread traces in the block draw from `generator`.

    One that was made in a strategy's scope gives each replica other draws.
    """
    return _patches.using(_Keys(generator))
