"""Runs one traced function on all of this process's devices at once, each on batches of its own."""

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import tensorflow as tf

from controller.cluster.devices import short_name
from controller.compat import tf_private
from controller.support import threads

_BATCHES_AHEAD = 2  # For each lane.


class DevicePool:
    """A lane reads the weights from its own device, and writes to variables of its own.

    Args:
      function: A concrete function.
      whole_variable: Gives the one that a replica's copy belongs to.
      itemises: Whether each result comes in a pair with what its batch added to the sums.

    Attributes:
      read: The variables that the function only reads.
      written: What it writes. The lanes leave these as they are: see `sums`.
    """

    def __init__(
        self,
        function: Any,
        devices: Sequence[str],
        whole_variable: Callable[[tf.Variable], tf.Variable],
        *,
        itemises: bool = False,
    ) -> None:
        self.written = tf_private.variables_used_by(function, written=True)
        handles = {id(each.handle) for each in self.written}
        used = tf_private.variables_used_by(function)
        self.read = [each for each in used if id(each.handle) not in handles]
        weights = [each for each in self.read if each.dtype.is_floating]
        self._made: list[tuple[tf.Variable, tf.Variable]] = []  # Each copy, after its original.
        self._sums = [list(map(_zeros_like, self.written)) for _ in devices]
        self._lanes = []
        for device, sums in zip(devices, self._sums, strict=True):
            near = [self._on(device, whole_variable(each)) for each in weights]
            pairs = zip([*weights, *self.written], [*near, *sums], strict=True)
            own = tf_private.with_variables_replaced(function, {id(a.handle): b for a, b in pairs})
            own = functools.partial(_itemised, own, sums) if itemises else own
            self._lanes.append((threads.executor("scoring"), device, own))

    def __len__(self) -> int:
        return len(self._lanes)

    def start(self) -> None:
        """With the weights as they now are, and sums of zero."""
        for original, copy in self._made:
            copy.assign(original.read_value())
        for total in itertools.chain(*self._sums):
            total.assign(tf.zeros_like(total))

    def map(self, batches: Iterable[Any], first: int = 0) -> Generator[tuple[Any, Any], None, None]:
        """Yields each batch with a Future of its result. `first` is the number of the first one.

        A batch's number alone decides its lane, so that the sums have the same bits each time.
        """
        ahead: collections.deque[tuple[Any, Any]] = collections.deque()
        try:
            for number, batch in enumerate(batches, first):
                thread, device, function = self._lanes[number % len(self)]
                ahead.append((batch, thread.submit(_call_on, device, function, batch)))
                if len(ahead) >= _BATCHES_AHEAD * len(self):
                    yield ahead[0]
                    ahead.popleft()
            yield from ahead
        finally:
            concurrent.futures.wait([future for _, future in ahead])

    def sums(self) -> list[tf.Tensor]:
        """What the lanes have added since `start`, for each of `written`."""
        return [sum(each.read_value() for each in alike) for alike in zip(*self._sums, strict=True)]

    def _on(self, device: str, weight: tf.Variable) -> tf.Variable:
        copies = tf_private.copies_of(weight)
        for each in copies:
            if short_name(each.device) == short_name(device):
                return each
        with tf.device(device):
            copy = tf.Variable(copies[0].read_value(), shape=weight.shape, trainable=False)
        self._made.append((copies[0], copy))
        return copy


def _zeros_like(variable: tf.Variable) -> tf.Variable:
    with tf.device(variable.device):  # Where the graph may have placed its updates.
        return tf.Variable(tf.zeros_like(variable), shape=variable.shape, trainable=False)


def _itemised(function: Any, sums: Sequence[tf.Variable], batch: Any) -> tuple[Any, list[Any]]:
    result, amounts = function(batch), [each.read_value() for each in sums]
    for each in sums:
        each.assign(tf.zeros_like(each))
    return result, amounts


def _call_on(device: str, function: Any, batch: Any) -> Any:
    with tf.device(device):
        return function(batch)
