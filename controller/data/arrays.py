"""A source over arrays in memory."""

from typing import Any

import numpy as np
import tensorflow as tf

from controller.data.source import Source, Storage
from controller.errors import ConfigError


def from_arrays(features: Any, labels: Any = None) -> Source:
    """Returns a source of (features, labels), or of features alone.

    Each is an array, or a dict or tuple of arrays, with one row an example. float64 becomes
    float32, which is what Keras layers compute in. A vector of integer labels gives the classes.
    """
    arrays = _to_tensors(features if labels is None else (features, labels))
    leaves = tf.nest.flatten(arrays)
    lengths = {len(leaf) if leaf.shape.rank else None for leaf in leaves}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(leaf.shape) for leaf in leaves)
        raise ConfigError(f"from_arrays needs arrays with equally many rows, not {shapes}.")
    return Source(_Arrays(arrays), len(leaves[0]), None if labels is None else _classes(arrays[1]))


def _classes(labels: Any) -> np.ndarray | None:
    is_vector = isinstance(labels, tf.Tensor) and labels.shape.rank == 1
    return labels.numpy() if is_vector and labels.dtype.is_integer else None


class _Arrays(Storage):
    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays
        self.is_in_memory = all(leaf.dtype != tf.string for leaf in tf.nest.flatten(arrays))

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda array: tf.gather(array, ids), self._arrays)


def _to_tensors(nest: Any) -> Any:
    """Dicts and tuples are structure. A list is data, as it is to tf.data."""
    if isinstance(nest, dict):
        return {key: _to_tensors(value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map(_to_tensors, nest))
    try:
        array = np.asarray(nest)
        with tf.device("cpu:0"):
            return tf.constant(array.astype(np.float32) if array.dtype == np.float64 else array)
    except ValueError as error:
        raise ConfigError(f"from_arrays needs rectangular arrays of one type: {error}") from error
