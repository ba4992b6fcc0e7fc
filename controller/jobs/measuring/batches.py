"""Turns a batch into NumPy's arrays, under names that a user will know."""

from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from controller.solver import steps
from controller.types import Batch, Nest


def as_arrays(batch: Batch) -> dict[str, np.ndarray]:
    """Returns each tensor of a batch as a dense array, by a name such as "features/age"."""
    if steps.has_labels(batch):
        parts = dict(zip(("features", "labels", "weights"), batch, strict=False))
    else:
        parts = {"features": batch}
    return {
        name: _as_array(leaf) for part, nest in parts.items() for name, leaf in _leaves(part, nest)
    }


def _leaves(name: str, nest: Nest) -> Iterator[tuple[str, Nest]]:
    if isinstance(nest, Mapping):
        for key in sorted(nest):
            yield from _leaves(f"{name}/{key}", nest[key])
    elif isinstance(nest, list | tuple):
        for index, item in enumerate(nest):
            yield from _leaves(f"{name}/{index}", item)
    elif nest is not None:
        yield name, nest


def _as_array(leaf: Nest) -> np.ndarray:
    if isinstance(leaf, tf.SparseTensor):
        leaf = tf.sparse.to_dense(tf.sparse.reorder(leaf))
    elif isinstance(leaf, tf.RaggedTensor):
        leaf = leaf.to_tensor()
    if leaf.dtype == tf.bfloat16:
        leaf = tf.cast(leaf, tf.float32)
    return np.asarray(leaf.numpy())
