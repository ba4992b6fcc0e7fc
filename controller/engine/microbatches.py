"""Cuts a worker's batch into a piece for each replica and accumulation step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from controller.solver import steps


class ReplicaBatches(NamedTuple):
    """A batch cut ahead of its step, so that each part can wait on its replica's device."""

    parts: tuple[Any, ...]
    sizes: tuple[Any, ...] | None  # As `cut` gives them. None if they are all alike.


def split(batch: Any, count: int) -> Any:
    if count == 1:
        return batch
    parts, sizes = zip(*(cut(batch, index, count) for index in range(count)), strict=True)
    return ReplicaBatches(parts, sizes if tf.is_tensor(sizes[0]) else None)


def split_spec(batch_spec: Any, count: int) -> Any:
    if count == 1:
        return batch_spec
    traceable = tf.function(lambda batch: split(batch, count), autograph=False)
    return spec_of(traceable.get_concrete_function(batch_spec).structured_outputs)


def placed(batch: Any, devices: Sequence[str]) -> Any:
    """Copies what `split` gave to the devices."""

    def on(device: str, part: Any) -> Any:
        with tf.device(device):
            return tf.nest.map_structure(
                lambda leaf: leaf if leaf is None else tf.identity(leaf), part
            )

    if not isinstance(batch, ReplicaBatches):
        return on(devices[0], batch)
    return ReplicaBatches(tuple(map(on, devices, batch.parts)), batch.sizes)


def spec_of(batch: Any) -> Any:
    return tf.nest.map_structure(lambda x: x if x is None else tf.type_spec_from_value(x), batch)


def size_of(batch: Any) -> Any:
    """An int if it is known while tracing."""
    if isinstance(batch, ReplicaBatches):
        return sum(batch.sizes or map(size_of, batch.parts))
    return static_size(batch) or steps.count_examples(batch)


def for_replicas(batch: Any, devices: Sequence[str], turn: Any, turns: int) -> list[Any]:
    """Each replica's piece for one accumulation step, as `cut` gives it."""
    if not isinstance(batch, ReplicaBatches):
        return [cut(batch, n * turns + turn, len(devices) * turns) for n in range(len(devices))]
    cuts = []
    for replica, device in enumerate(devices):
        with tf.device(device):
            piece, size = cut(batch.parts[replica], turn, turns)
        cuts.append((piece, tf.minimum(size, batch.sizes[replica]) if batch.sizes else size))
    return cuts


def static_size(batch: Any) -> int | None:
    leaves = (leaf for leaf in tf.nest.flatten(batch) if leaf is not None)
    return next((leaf.shape[0] for leaf in leaves if leaf.shape.rank), None)


def cut(batch: Any, index: Any, count: int) -> tuple[Any, Any]:
    """Returns piece `index` of `count`, and how many of the batch's examples it stands for.

    A short last batch may have none left for a piece. That piece borrows one, and stands for 0.
    """
    known = static_size(batch)
    size = known or steps.count_examples(batch)
    if count == 1:
        return batch, size
    if known and known % count == 0:
        size = known // count
        return rows(batch, index * size, size), size
    size = tf.cast(size, tf.int32)
    start, stop = index * size // count, (index + 1) * size // count
    return rows(batch, start, tf.maximum(stop - start, 1)), stop - start


def take(batch: Any, chosen: Sequence[int]) -> Any:
    """These examples of an eager batch, which may repeat."""

    def of(leaf: Any) -> Any:
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.concat(0, [rows(leaf, row, 1) for row in chosen])
        return leaf if leaf is None or leaf.shape.rank == 0 else tf.gather(leaf, list(chosen))

    return tf.nest.map_structure(of, batch)


def rows(batch: Any, start: Any, size: Any) -> Any:
    known = tf.get_static_value(size)

    def of(leaf: Any) -> Any:
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        if isinstance(leaf, tf.SparseTensor):
            corner = tf.one_hot(0, leaf.shape.rank, tf.cast(start, tf.int64))
            extent = tf.concat([[tf.cast(size, tf.int64)], leaf.dense_shape[1:]], axis=0)
            part = tf.sparse.slice(leaf, corner, extent)
            part.set_shape([None, *leaf.shape[1:]])
            return part
        # XLA refuses a gather of an unknown size. It would pad a slice, and `tf.roll` see that.
        if known is None or not (isinstance(leaf, tf.Tensor) and leaf.shape.rank):
            return tf.gather(leaf, start + tf.range(size))
        # Unlike that of leaf[a:b], this size is known to XLA. A gather would count as a look-up.
        corner = tf.one_hot(0, leaf.shape.rank, tf.cast(start, tf.int32))
        part = tf.slice(leaf, corner, tf.concat([[size], tf.shape(leaf)[1:]], axis=0))
        part.set_shape([known, *leaf.shape[1:]])
        return part

    return tf.nest.map_structure(of, batch)
