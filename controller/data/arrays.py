"""A source over arrays in memory."""

from typing import Any

import numpy as np
import tensorflow as tf

from controller.data.source import Source
from controller.errors import ConfigError


def from_arrays(features: Any, labels: Any = None) -> Source:
    """Returns a source of (features, labels), or of features alone.

    Each is an array, or a dict or tuple of arrays, with one row an example. float64 becomes
    float32, which is what Keras layers compute in.
    """
    return _Arrays(_to_tensors(features if labels is None else (features, labels)))


class _Arrays(Source):
    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays
        leaves = tf.nest.flatten(arrays)
        lengths = [leaf.shape[0] if leaf.shape.rank else None for leaf in leaves]
        if None in lengths or len(set(lengths)) != 1:
            shapes = ", ".join(str(leaf.shape) for leaf in leaves)
            raise ConfigError(f"from_arrays needs arrays with equally many rows, not {shapes}.")
        self._length = len(leaves[0])
        self.is_in_memory = all(leaf.dtype != tf.string for leaf in leaves)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: tf.Tensor, seeds: tf.Tensor) -> Any:
        with tf.device("cpu:0"):
            return tf.nest.map_structure(lambda array: tf.gather(array, indices), self._arrays)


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
