"""Cuts a worker's batch into a microbatch for each replica and accumulation step."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from controller.solver import steps
from controller.types import Batch, BatchSpec

# A size or an index. It is an int if it is known while tracing.
Integer: TypeAlias = int | tf.Tensor
_Leaf: TypeAlias = tf.Tensor | tf.SparseTensor | tf.RaggedTensor | None


class ReplicaBatches(NamedTuple):
    """A batch that is cut ahead of its step, so that each part can wait on its replica's device.

    Attributes:
      sizes: How many examples each part stands for, as in `cut`. None if they are all alike.
    """

    parts: tuple[Batch, ...]
    sizes: tuple[tf.Tensor, ...] | None


def split(batch: Batch, count: int) -> Batch | ReplicaBatches:
    """Returns a part for each of `count` replicas, or the batch itself for a lone replica."""
    if count == 1:
        return batch
    cuts = [cut(batch, index, count) for index in range(count)]
    parts, sizes = zip(*cuts, strict=True)
    return ReplicaBatches(parts, sizes if tf.is_tensor(sizes[0]) else None)


def split_spec(batch_spec: BatchSpec, count: int) -> BatchSpec:
    """Returns the spec of what `split` makes of such a batch."""
    if count == 1:
        return batch_spec
    traceable = tf.function(lambda batch: split(batch, count), autograph=False)
    return spec_of(traceable.get_concrete_function(batch_spec).structured_outputs)


def placed(batch: Batch | ReplicaBatches, devices: Sequence[str]) -> Batch | ReplicaBatches:
    """Copies each part of what `split` returned to its replica's device."""
    if not isinstance(batch, ReplicaBatches):
        return _copied_to(devices[0], batch)
    return ReplicaBatches(tuple(map(_copied_to, devices, batch.parts)), batch.sizes)


def spec_of(batch: Batch) -> BatchSpec:
    """Returns the spec of each tensor in a nest. A None stays None."""
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), batch
    )


def size_of(batch: Batch | ReplicaBatches) -> Integer:
    """Returns the number of examples in a batch, whether it is split or not."""
    if isinstance(batch, ReplicaBatches):
        return sum(batch.sizes or map(size_of, batch.parts))
    return static_size(batch) or steps.count_examples(batch)


def static_size(batch: Batch | BatchSpec) -> int | None:
    """Returns the number of examples in a batch, if that is known while tracing."""
    for leaf in tf.nest.flatten(batch):
        if leaf is not None and leaf.shape.rank:
            return leaf.shape[0]
    return None


def for_replicas(
    batch: Batch | ReplicaBatches, devices: Sequence[str], index: Integer, accumulation_steps: int
) -> list[tuple[Batch, Integer]]:
    """Returns each replica's microbatch for accumulation step `index`, as `cut` gives it."""
    if not isinstance(batch, ReplicaBatches):
        count = len(devices) * accumulation_steps
        return [
            cut(batch, replica * accumulation_steps + index, count)
            for replica in range(len(devices))
        ]
    cuts = []
    for replica, device in enumerate(devices):
        with tf.device(device):
            microbatch, size = cut(batch.parts[replica], index, accumulation_steps)
        if batch.sizes:  # The replica's part may itself be a borrowed example.
            size = tf.minimum(size, batch.sizes[replica])
        cuts.append((microbatch, size))
    return cuts


def cut(batch: Batch, index: Integer, count: int) -> tuple[Batch, Integer]:
    """Returns microbatch `index` of `count`, and how many of the batch's examples it stands for.

    A short last batch may have none left for a microbatch. That borrows one, and stands for 0.
    """
    known_size = static_size(batch)
    batch_size = known_size or steps.count_examples(batch)
    if count == 1:
        return batch, batch_size
    if known_size and known_size % count == 0:
        size = known_size // count
        return rows(batch, index * size, size), size
    batch_size = tf.cast(batch_size, tf.int32)
    start = index * batch_size // count
    stop = (index + 1) * batch_size // count
    return rows(batch, start, tf.maximum(stop - start, 1)), stop - start


def take(batch: Batch, chosen: Sequence[int]) -> Batch:
    """Returns the `chosen` examples of an eager batch. An example may be chosen more than once."""

    def take_from(leaf: _Leaf) -> _Leaf:
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.concat(0, [rows(leaf, row, 1) for row in chosen])
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        return tf.gather(leaf, list(chosen))

    return tf.nest.map_structure(take_from, batch)


def rows(batch: Batch, start: Integer, size: Integer) -> Batch:
    """Returns `size` consecutive examples of a batch, from `start` on."""
    known_size = tf.get_static_value(size)

    def rows_of(leaf: _Leaf) -> _Leaf:
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        if isinstance(leaf, tf.SparseTensor):
            return _sparse_rows(leaf, start, size)
        # XLA refuses a gather of an unknown size. It would pad a slice, and `tf.roll` see that.
        if known_size is None or not (isinstance(leaf, tf.Tensor) and leaf.shape.rank):
            return tf.gather(leaf, start + tf.range(size))
        # Unlike that of leaf[a:b], this size is known to XLA. A gather would count as a look-up.
        corner = tf.one_hot(0, leaf.shape.rank, tf.cast(start, tf.int32))
        extent = tf.concat([[size], tf.shape(leaf)[1:]], axis=0)
        part = tf.slice(leaf, corner, extent)
        part.set_shape([known_size, *leaf.shape[1:]])
        return part

    return tf.nest.map_structure(rows_of, batch)


def _sparse_rows(tensor: tf.SparseTensor, start: Integer, size: Integer) -> tf.SparseTensor:
    corner = tf.one_hot(0, tensor.shape.rank, tf.cast(start, tf.int64))
    extent = tf.concat([[tf.cast(size, tf.int64)], tensor.dense_shape[1:]], axis=0)
    part = tf.sparse.slice(tensor, corner, extent)
    part.set_shape([None, *tensor.shape[1:]])
    return part


def _copied_to(device: str, batch: Batch) -> Batch:
    with tf.device(device):
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else tf.identity(leaf), batch
        )
