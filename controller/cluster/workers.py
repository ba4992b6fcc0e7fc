"""The processes of a run, and how they talk: over TensorFlow's own collectives."""

import dataclasses
import enum
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_GROUP_KEY = 1 << 20  # Far from the keys that tf.distribute counts up from 1.


class Line(enum.IntEnum):
    """Exchanges on different lines may overlap. On one line, all workers take them in one order."""

    BATCH_SIZE = 1
    STEP_OUTCOME = 2
    HEARTBEAT = 3
    LOSS_WEIGHTS = 4
    MESSAGE_SIZES = 5
    GUARDED_LOSS = 6
    MESSAGES = 7  # And upwards: a line carries tensors of one shape only.


@dataclasses.dataclass(frozen=True)
class Workers:
    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy) -> "Workers":
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return cls()
        resolver = strategy.cluster_resolver
        jobs = resolver.cluster_spec().as_dict()
        chiefs, workers = (len(jobs.get(job, ())) for job in ("chief", "worker"))
        index = int(resolver.task_id or 0) + (chiefs if resolver.task_type == "worker" else 0)
        return cls(index, max(chiefs + workers, 1))

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather(self, values: tf.Tensor, line: int, timeout_secs: float = 0) -> tf.Tensor:
        """Stacks every worker's `values`, once all have given theirs. Works in a graph too."""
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

    def total(self, values: tf.Tensor, line: Line) -> tf.Tensor:
        return values if self.count == 1 else tf.reduce_sum(self.gather(values, line), axis=0)

    def exchange(self, message: Any) -> list[Any]:
        """Returns every worker's message: anything that JSON can hold."""
        if self.count == 1:
            return [message]
        return list(map(json.loads, self.exchange_bytes(json.dumps(message).encode())))

    def exchange_tensors(self, tensors: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Returns every worker's. They may differ in number, shape and type."""
        if self.count == 1:
            return [list(tensors)]
        with tf.device("cpu:0"):
            listed = [b"%3d" % each.dtype.as_datatype_enum + _serialized(each) for each in tensors]
            every = self.exchange_bytes(_serialized(tf.constant(listed, tf.string)))
            return [
                [tf.io.parse_tensor(each[3:], tf.as_dtype(int(each[:3]))) for each in theirs]
                for theirs in (tf.io.parse_tensor(one, tf.string).numpy() for one in every)
            ]

    def exchange_bytes(self, message: bytes) -> list[bytes]:
        sizes = self.gather(tf.constant([len(message)], tf.int64), Line.MESSAGE_SIZES).numpy()[:, 0]
        bits = max(int(sizes.max()).bit_length(), 10)
        with tf.device("cpu:0"):
            padded = tf.constant(np.frombuffer(message.ljust(1 << bits), np.int64))
        rows = self.gather(padded, Line.MESSAGES + bits).numpy()
        return [row.view(np.uint8)[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def _serialized(tensor: tf.Tensor) -> bytes:
    return tf.io.serialize_tensor(tensor).numpy()
