"""Cuts a worker's batch into a piece for each replica and accumulation step."""

from typing import Any

import tensorflow as tf

from controller.runners import steps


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
        return _rows(batch, index * size, (index + 1) * size, size), size
    size = tf.cast(size, tf.int32)
    start, stop = index * size // count, (index + 1) * size // count
    return _rows(batch, start, tf.maximum(stop, start + 1), None), stop - start


def _rows(batch: Any, start: Any, stop: Any, size: int | None) -> Any:
    def take(leaf: Any) -> Any:
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        rows = leaf[start:stop]
        if size and isinstance(leaf, tf.Tensor):
            rows.set_shape([size, *leaf.shape[1:]])
        return rows

    return tf.nest.map_structure(take, batch)
