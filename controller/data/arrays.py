"""A source over arrays in memory."""

from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.data import columns
from controller.data.source import Source, Storage
from controller.errors import ConfigError


def from_arrays(features: Any, labels: Any = None, weights: Any = None) -> Source:
    """Returns a source of (features, labels), of (features, labels, weights), or of features alone.

    Each is an array, a DataFrame, or a dict or tuple of these, with one row an example. float64
    becomes float32, which is what Keras layers compute in. A DataFrame is a matrix, or with both
    numbers and text a dict of its columns. A vector of integer labels gives the classes.
    """
    if labels is None and weights is not None:
        raise ConfigError("from_arrays takes weights only beside labels.")
    parts = {"features": features, "labels": labels, "weights": weights}
    given = tuple(_to_tensors(part, name) for name, part in parts.items() if part is not None)
    arrays: Any = given[0] if len(given) == 1 else given
    for leaf in tf.nest.flatten(given[2:]):
        _require_weights(leaf.numpy())
    leaves = tf.nest.flatten(arrays)
    lengths = {len(leaf) if leaf.shape.rank else None for leaf in leaves}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(leaf.shape) for leaf in leaves)
        raise ConfigError(f"from_arrays needs arrays with equally many rows, not {shapes}.")
    return Source(_Arrays(arrays), len(leaves[0]), None if labels is None else _classes(arrays[1]))


def _require_weights(weights: np.ndarray) -> None:
    if weights.dtype.kind not in "biuf":
        raise ConfigError("The weights must be numbers.")
    if len(bad := np.argwhere(~np.isfinite(weights) | (weights < 0))):
        raise ConfigError(
            f"A weight must be finite and at least 0, but example {bad[0][0]} has "
            f"{weights[tuple(bad[0])]}."
        )


def _classes(labels: Any) -> np.ndarray | None:
    is_vector = isinstance(labels, tf.Tensor) and labels.shape.rank == 1
    return labels.numpy() if is_vector and labels.dtype.is_integer else None


class _Arrays(Storage):
    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays
        self.is_in_memory = all(leaf.dtype != tf.string for leaf in tf.nest.flatten(arrays))

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda array: tf.gather(array, ids), self._arrays)


def _to_tensors(nest: Any, name: str) -> Any:
    """Dicts and tuples are structure. A list is data, as it is to tf.data."""
    if isinstance(nest, pd.DataFrame):
        nest = columns.of_frame(nest)
    if isinstance(nest, dict):
        return {key: _to_tensors(value, f"column {key!r}") for key, value in nest.items()}
    if isinstance(nest, tuple):
        return tuple(_to_tensors(each, name) for each in nest)
    try:
        array = columns.to_array(nest, name)
        with tf.device("cpu:0"):
            return tf.constant(array.astype(np.float32) if array.dtype == np.float64 else array)
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"from_arrays needs rectangular arrays of one type, unlike the {name}: {error}"
        ) from error
