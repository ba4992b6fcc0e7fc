"""Lets the processes of a run exchange messages, over TensorFlow's own collectives."""

import dataclasses
import enum
import json
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from controller.types import Json

_GROUP_KEY = 1 << 20  # It is far from the keys that tf.distribute counts up from 1.
_MIN_MESSAGE_BITS = 10  # A message is padded to a power of two, of at least this exponent.
_DTYPE_DIGITS = 3  # An encoded tensor begins with the number of its dtype.


class Channel(enum.IntEnum):
    """A channel between the workers, which is a collective's instance key.

    Exchanges on different lines may overlap. On one line, all workers make them in the same order.
    """

    BATCH_SIZE = 1
    STEP_OUTCOME = 2
    HEARTBEAT = 3
    LOSS_WEIGHTS = 4
    MESSAGE_SIZES = 5
    GUARDED_LOSS = 6
    MESSAGES = 7  # Messages also use the numbers above, since a line carries only one shape.


@dataclasses.dataclass(frozen=True)
class Workers:
    """The `count` processes of a run, of which this one is number `index`.

    Every worker must make each exchange, and it returns once all have.
    """

    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy) -> "Workers":
        """Returns the workers of a strategy. The chief is number 0."""
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return cls()
        resolver = strategy.cluster_resolver
        jobs = resolver.cluster_spec().as_dict()
        num_chiefs = len(jobs.get("chief", ()))
        num_others = len(jobs.get("worker", ()))
        index = int(resolver.task_id or 0)
        if resolver.task_type == "worker":
            index += num_chiefs
        return cls(index=index, count=max(num_chiefs + num_others, 1))

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather(self, values: tf.Tensor, line: int, timeout_secs: float = 0) -> tf.Tensor:
        """Stacks every worker's `values`, once all have given theirs. It works in a graph too."""
        if self.count == 1:
            return values[None]
        with tf.device("cpu:0"):
            gathered = tf.raw_ops.CollectiveGatherV2(
                input=values[None],
                group_size=self.count,
                group_key=_GROUP_KEY,
                instance_key=int(line),
                ordering_token=[],
                timeout_seconds=timeout_secs,
            )
        return tf.ensure_shape(gathered, [self.count, *values.shape])

    def total(self, values: tf.Tensor, line: Channel) -> tf.Tensor:
        """Returns the sum of every worker's `values`."""
        return values if self.count == 1 else tf.reduce_sum(self.gather(values, line), axis=0)

    def exchange(self, message: Json) -> list[Json]:
        """Returns every worker's message, which may be anything that JSON can hold."""
        if self.count == 1:
            return [message]
        messages = self._exchange_bytes(json.dumps(message).encode())
        return [json.loads(encoded) for encoded in messages]

    def exchange_tensors(self, tensors: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Returns every worker's tensors, which may differ in number, shape and type."""
        if self.count == 1:
            return [list(tensors)]
        with tf.device("cpu:0"):
            messages = self._exchange_bytes(_encode_tensors(tensors))
            return [_decode_tensors(encoded) for encoded in messages]

    def _exchange_bytes(self, message: bytes) -> list[bytes]:
        """Exchanges the messages' sizes, and then the messages, padded to one size."""
        own_size = tf.constant([len(message)], tf.int64)
        sizes = self.gather(own_size, Channel.MESSAGE_SIZES).numpy()[:, 0]
        bits = max(int(sizes.max()).bit_length(), _MIN_MESSAGE_BITS)
        with tf.device("cpu:0"):
            padded = tf.constant(np.frombuffer(message.ljust(1 << bits), np.int64))
        rows = self.gather(padded, Channel.MESSAGES + bits).numpy()
        return [row.view(np.uint8)[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def _encode_tensors(tensors: Sequence[tf.Tensor]) -> bytes:
    items = []
    for tensor in tensors:
        dtype_number = str(tensor.dtype.as_datatype_enum).rjust(_DTYPE_DIGITS)
        items.append(dtype_number.encode() + _serialized(tensor))
    return _serialized(tf.constant(items, tf.string))


def _decode_tensors(message: bytes) -> list[tf.Tensor]:
    tensors = []
    for item in tf.io.parse_tensor(message, tf.string).numpy():
        dtype = tf.as_dtype(int(item[:_DTYPE_DIGITS]))
        tensors.append(tf.io.parse_tensor(item[_DTYPE_DIGITS:], dtype))
    return tensors


def _serialized(tensor: tf.Tensor) -> bytes:
    return tf.io.serialize_tensor(tensor).numpy()
