"""Turns what `Model.fit` takes as data into inputs that a restart can take up."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from controller.compat.keras_compat import PY_DATASETS
from controller.data.arrays import from_arrays
from controller.data.source import Source
from controller.engine.inputs.py_datasets import PyDatasetInput
from controller.errors import ConfigError
from controller.keras_fit import keras_batches
from controller.keras_fit.array_epochs import ArrayEpochs
from controller.support import checks
from controller.task import InputContext


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Arrays that a source cannot hold: ragged, sparse, or for a `floatx` other than float32."""

    rows: tf.data.Dataset

    def __len__(self) -> int:
        return len(self.rows)


def is_arrays(data: Any) -> bool:
    return isinstance(data, Source | _Rows)


def is_py_dataset(data: Any) -> bool:
    return isinstance(data, PY_DATASETS)


def is_generator(data: Any) -> bool:
    """What `ImageDataGenerator.flow` returns is an iterator too."""
    return isinstance(data, Iterator) and not is_py_dataset(data)


def prepared(name: str, given: Any, split_off: float = 0) -> list[Any]:
    """Takes (x, y, sample_weight), or fewer. Returns the data, and the part split off, if any."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(given)
    if isinstance(x, (tf.data.Dataset, *PY_DATASETS, Iterator)):
        for argument, value in {"y": y, "sample_weight": weights}.items():
            if value is not None:
                raise ConfigError(f"{name} yields whole batches, so leave out {argument}.")
        if split_off:
            raise ConfigError("validation_split needs arrays. Pass validation_data instead.")
        return [keras_batches.as_generator(x) if is_generator(x) else x]
    if x is None or not (isinstance(x, Mapping | list | tuple) or hasattr(x, "shape")):
        raise checks.reject(name, x, "arrays, a tf.data.Dataset, a PyDataset or a generator")
    x, y, weights = (each if each is None else _arrays(each) for each in (x, y, weights))
    if tf.nest.is_nested(y) and weights is not None and not tf.nest.is_nested(weights):
        weights = tf.nest.map_structure(lambda _: weights, y)
    arrays = keras.utils.pack_x_y_sample_weight(x, y, weights)
    sizes = {leaf.shape[0] if len(leaf.shape) else None for leaf in tf.nest.flatten(arrays)}
    if len(sizes) != 1 or not (size := next(iter(sizes))):
        shapes = ", ".join(str(tuple(leaf.shape)) for leaf in tf.nest.flatten(arrays))
        raise ConfigError(f"{name} needs arrays with equally many rows, and not {shapes}.")
    cuts = [0, size]
    if split_off:
        cuts.insert(1, math.floor(size * (1 - split_off)))
        if cuts[1] in (0, size):
            raise ConfigError(f"validation_split={split_off} leaves one part of {size} rows empty.")
    return [_part(arrays, start, stop) for start, stop in itertools.pairwise(cuts)]


def for_training(data: Any, context: InputContext, shuffle_key: tuple[int, ...] | None) -> Any:
    if isinstance(data, Source):
        return ArrayEpochs(data, shuffle_key)
    if isinstance(data, _Rows):
        rows = data.rows.shuffle(len(data), sum(shuffle_key)) if shuffle_key else data.rows
        return rows.batch(context.batch_size)
    if is_generator(data):
        return PyDatasetInput(keras_batches.OfGenerator(data, context.seed), original=data)
    is_shuffled = shuffle_key and is_py_dataset(data) and count_batches(data, 1)
    return PyDatasetInput(keras_batches.Shuffled(data), original=data) if is_shuffled else data


def for_validation(data: Any, context: InputContext) -> Any:
    if is_generator(data):
        return PyDatasetInput(keras_batches.recorded(data), original=data)
    return data.rows.batch(context.batch_size) if isinstance(data, _Rows) else data


def count_batches(data: Any, batch_size: int) -> int | None:
    """None if it is endless, or only reading it would tell."""
    if is_arrays(data):
        return math.ceil(len(data) / batch_size)
    if isinstance(data, tf.data.Dataset):
        return count if (count := int(data.cardinality())) >= 0 else None
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches
    return None if is_generator(data) else len(data)


def _arrays(nest: Any) -> Any:
    """A list of arrays is several inputs, and any other list is one."""
    if isinstance(nest, Mapping):
        return {key: _arrays(each) for key, each in nest.items()}
    if isinstance(nest, list | tuple) and all(
        isinstance(each, Mapping) or len(getattr(each, "shape", ())) for each in nest
    ):
        return tuple(map(_arrays, nest))
    if hasattr(nest, "tocoo"):  # SciPy's sparse matrices.
        cells = nest.tocoo()
        places = np.stack([cells.row, cells.col], axis=1).astype(np.int64)
        nest = tf.sparse.reorder(tf.SparseTensor(places, cells.data, cells.shape))
    if isinstance(nest, tf.RaggedTensor | tf.SparseTensor):
        return tf.cast(nest, keras.config.floatx()) if nest.dtype.is_floating else nest
    if isinstance(nest, pd.DataFrame):
        return nest
    array = np.asarray(nest)
    if array.dtype == np.float16:
        array = array.astype(keras.config.floatx())
    return array[:, None] if isinstance(nest, pd.Series) else array


def _part(arrays: Any, start: int, stop: int) -> Source | _Rows:
    leaves, floatx = tf.nest.flatten(arrays), keras.config.floatx()
    if floatx == "float32" and not any(map(tf.is_tensor, leaves)):
        return from_arrays(
            tf.nest.map_structure(lambda leaf: leaf[start:stop], arrays), allow_nan=True
        )

    def as_computed(leaf: Any) -> Any:
        leaf = leaf if tf.is_tensor(leaf) else tf.constant(np.asarray(leaf))
        return tf.cast(leaf, floatx) if leaf.dtype.is_floating else leaf

    rows = tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(as_computed, arrays))
    return _Rows(rows.take(stop).skip(start))
