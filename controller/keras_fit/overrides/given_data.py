"""The data as a script gave it, before anything has converted or preprocessed it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from controller.compat.keras_compat import PY_DATASETS
from controller.data.pipelines import queue_for_unfinished_iterators
from controller.exact import stages
from controller.keras_fit.inputs import GivenData
from controller.types import Batch, Nest

_SAMPLE_ROWS = 2

# An iterator that is dropped while it reads ahead may spoil a cache, so the last few are kept.
_unfinished: collections.deque[Iterable[tf.data.Iterator]] = collections.deque(maxlen=3)


@dataclasses.dataclass(frozen=True, eq=False)
class GivenSplits:
    """The training and validation data of a call, each as x, (x, y) or (x, y, sample_weight)."""

    train: GivenData
    validation: GivenData
    validation_split: float

    def of(self, split: str) -> tuple[GivenData, GivenData, GivenData]:
        """Returns a split's x, y and sample_weight. All are None if it was not given."""
        if self.validation is not None or not self.validation_split:
            data = self.train if split == "train" else self.validation
            return keras.utils.unpack_x_y_sample_weight(data)

        def rows_of_split(array: GivenData) -> GivenData:
            size = array.shape[0] if hasattr(array, "shape") else len(array)
            cut = math.floor(size * (1 - self.validation_split))
            return array[:cut] if split == "train" else array[cut:]

        x, y, weights = keras.utils.unpack_x_y_sample_weight(self.train)
        return (
            _map_arrays(rows_of_split, x),
            _map_arrays(rows_of_split, y),
            _map_arrays(rows_of_split, weights),
        )


def sample_of(x: GivenData) -> Nest | None:
    """Returns the first few examples' features as tensors, or None if they cannot be read again."""
    if isinstance(x, tf.data.Dataset):
        x, _, _ = keras.utils.unpack_x_y_sample_weight(_first_batch(x))
    elif isinstance(x, PY_DATASETS):
        x, _, _ = keras.utils.unpack_x_y_sample_weight(x[0])
    is_arrays = isinstance(x, Mapping | list | tuple) or hasattr(x, "shape")
    if isinstance(x, Iterator) or not is_arrays:
        return None
    return _map_arrays(_first_rows, x)


def describe_features(x: GivenData) -> list[tuple[bool, tf.TensorShape]] | None:
    """Returns whether each feature is text, and its shape in one example. It reads no batch."""
    if yields_batches(x) and not isinstance(x, tf.data.Dataset):
        return None
    if isinstance(x, tf.data.Dataset):
        features, _, _ = keras.utils.unpack_x_y_sample_weight(x.element_spec)
    else:
        features = sample_of(x)
    leaves = [leaf for leaf in tf.nest.flatten(features) if leaf is not None]
    return [(leaf.dtype == tf.string, leaf.shape[1:]) for leaf in leaves]


def yields_batches(x: GivenData) -> bool:
    """Returns whether it is a dataset or a generator, as opposed to arrays."""
    return isinstance(x, (tf.data.Dataset, *PY_DATASETS, Iterator))


def as_numpy(features: Nest) -> Nest:
    """Returns tensors as a script would hold them: dense ones as arrays, and text as `str`."""

    def convert(leaf: Nest) -> Nest:
        if not isinstance(leaf, tf.Tensor):
            return leaf
        if leaf.dtype != tf.string:
            return leaf.numpy()
        return np.vectorize(_as_text, otypes=[object])(leaf.numpy())

    return tf.nest.map_structure(convert, features)


def _first_batch(dataset: tf.data.Dataset) -> Batch:
    """Returns a batch, and leaves the dataset's random maps and its cache as they were."""
    batches = iter(stages.made_exact(dataset, seed="sample"))
    batch = next(batches)
    unfinished = queue_for_unfinished_iterators(dataset)
    unfinished.append(batches)
    _unfinished.append(unfinished)
    return batch


def _as_text(content: bytes) -> str | bytes:
    try:
        return content.decode()
    except UnicodeDecodeError:  # It is no text, but an encoded image, say.
        return content


def _first_rows(array: GivenData) -> Nest:
    if hasattr(array, "tocoo"):  # It is one of SciPy's sparse matrices.
        return tf.sparse.from_dense(_first_rows(array.tocsr()[:_SAMPLE_ROWS].toarray()))
    if isinstance(array, tf.SparseTensor):
        size = [_SAMPLE_ROWS, *array.shape[1:]]
        rows = tf.sparse.slice(array, [0] * len(size), size)
    else:
        rows = array[:_SAMPLE_ROWS]
    if not tf.is_tensor(rows):
        rows = np.asarray(rows)
        if rows.dtype == object and not isinstance(rows.flat[0], str | bytes):
            rows = rows.astype(float)  # It is a table with columns of several types.
        rows = tf.constant(rows)
    return tf.cast(rows, keras.config.floatx()) if rows.dtype == tf.float64 else rows


def _map_arrays(function: Callable[[GivenData], Nest], given: GivenData) -> Nest:
    """Applies `function` to each array of a nest. A list of strings or numbers is one array."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {key: _map_arrays(function, item) for key, item in given.items()}
    if isinstance(given, tuple):
        return tuple(_map_arrays(function, item) for item in given)
    if isinstance(given, list) and all(getattr(item, "shape", ()) for item in given):
        return [function(item) for item in given]
    return function(given)
