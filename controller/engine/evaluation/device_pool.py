"""Runs one traced function on all of this process's devices at once, each on batches of its own."""

import collections
import concurrent.futures
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from controller.cluster.devices import short_name
from controller.compat import tf_private
from controller.support import threads
from controller.types import Batch, ConcreteFunction, Nest

_BATCHES_AHEAD = 2  # For each device.

_Submitted = tuple[Batch, concurrent.futures.Future[Nest]]


class _PoolMember(NamedTuple):
    """A device, with its own thread and its own copy of the function."""

    thread: concurrent.futures.Executor
    device: str
    function: Callable[[Batch], Nest]


class DevicePool:
    """Gives each device a copy of a function, with weights on that device and sums of its own.

    Args:
      whole_variable: Returns the variable that a replica's copy belongs to.
      itemises: Whether each result comes in a pair with what its batch added to the sums.

    Attributes:
      read: The variables that the function only reads.
      written: The variables that it writes. The pool leaves these as they are: see `sums`.
    """

    def __init__(
        self,
        function: ConcreteFunction,
        devices: Sequence[str],
        whole_variable: Callable[[tf.Variable], tf.Variable],
        *,
        itemises: bool = False,
    ) -> None:
        self.written = tf_private.variables_used_by(function, written=True)
        written_handles = {id(variable.handle) for variable in self.written}
        used = tf_private.variables_used_by(function)
        self.read = [variable for variable in used if id(variable.handle) not in written_handles]
        weights = [variable for variable in self.read if variable.dtype.is_floating]

        self._copied_weights: list[tuple[tf.Variable, tf.Variable]] = []  # (original, copy)
        self._sums_by_device = [list(map(_zeros_like, self.written)) for _ in devices]
        self._members: list[_PoolMember] = []
        for device, sums in zip(devices, self._sums_by_device, strict=True):
            local_weights = [self._weight_on(device, whole_variable(weight)) for weight in weights]
            pairs = zip([*weights, *self.written], [*local_weights, *sums], strict=True)
            replacements = {id(original.handle): local for original, local in pairs}
            local_function = tf_private.with_variables_replaced(function, replacements)
            if itemises:
                local_function = functools.partial(_call_itemised, local_function, sums)
            self._members.append(_PoolMember(threads.executor("scoring"), device, local_function))

    def __len__(self) -> int:
        return len(self._members)

    def start(self) -> None:
        """Begins a pass, with the weights as they now are and with sums of zero."""
        for original, copy in self._copied_weights:
            copy.assign(original.read_value())
        for sums in self._sums_by_device:
            _set_to_zero(sums)

    def map(self, batches: Iterable[Batch], first: int = 0) -> Generator[_Submitted, None, None]:
        """Yields each batch with a Future of its result. `first` is the number of the first one.

        A batch's number alone decides its device, so that the sums have the same bits each time.
        """
        ahead: collections.deque[_Submitted] = collections.deque()
        try:
            for number, batch in enumerate(batches, first):
                member = self._members[number % len(self)]
                future = member.thread.submit(_call_on, member.device, member.function, batch)
                ahead.append((batch, future))
                if len(ahead) >= _BATCHES_AHEAD * len(self):
                    yield ahead[0]
                    ahead.popleft()
            yield from ahead
        finally:
            concurrent.futures.wait([future for _, future in ahead])

    def sums(self) -> list[tf.Tensor]:
        """Returns what the devices have added since `start`, for each of `written`."""
        by_variable = zip(*self._sums_by_device, strict=True)
        return [sum(part.read_value() for part in parts) for parts in by_variable]

    def _weight_on(self, device: str, weight: tf.Variable) -> tf.Variable:
        """Returns a replica's copy of the weight on that device, or else makes one there."""
        copies = tf_private.copies_of(weight)
        for copy in copies:
            if short_name(copy.device) == short_name(device):
                return copy
        original = copies[0]
        with tf.device(device):
            copy = tf.Variable(original.read_value(), shape=weight.shape, trainable=False)
        self._copied_weights.append((original, copy))
        return copy


def _zeros_like(variable: tf.Variable) -> tf.Variable:
    with tf.device(variable.device):  # The graph may have placed its updates there.
        return tf.Variable(tf.zeros_like(variable), shape=variable.shape, trainable=False)


def _set_to_zero(variables: Iterable[tf.Variable]) -> None:
    for variable in variables:
        variable.assign(tf.zeros_like(variable))


def _call_itemised(
    function: ConcreteFunction, sums: Sequence[tf.Variable], batch: Batch
) -> tuple[Nest, list[tf.Tensor]]:
    """Returns a batch's result and what it added to the sums, which it then takes out of them."""
    result = function(batch)
    amounts = [variable.read_value() for variable in sums]
    _set_to_zero(sums)
    return result, amounts


def _call_on(device: str, function: Callable[[Batch], Nest], batch: Batch) -> Nest:
    with tf.device(device):
        return function(batch)
