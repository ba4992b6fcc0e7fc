"""Turns what `Model.fit` takes as data into inputs that a restart can take up."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from controller.compat import distribute_private
from controller.compat.keras_compat import PY_DATASETS
from controller.data.arrays import from_arrays
from controller.data.source import Source
from controller.engine.inputs import kinds
from controller.engine.inputs.py_datasets import PyDatasetInput
from controller.engine.inputs.seeded_batches import as_tuple_like, is_several_inputs
from controller.errors import ConfigError
from controller.keras_fit.epochs import CallEpochs
from controller.keras_fit.readers import endings, generators, py_datasets, sparse, torch_loaders
from controller.keras_fit.readers.array_epochs import ArrayEpochs
from controller.keras_fit.readers.shares import SharedInput, Shares
from controller.support import checks
from controller.task import InputContext
from controller.types import Nest

# What a script hands to `fit`: any nest of arrays or tables, a dataset or an iterator.
GivenData: TypeAlias = Any
# What `prepare` makes of it: a Source, `_Rows`, a batched dataset, a PyDataset or a generator.
SplitData: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Arrays that a source cannot hold: ragged, sparse, None, or for another `floatx`."""

    rows: tf.data.Dataset

    def __len__(self) -> int:
        return len(self.rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallReading:
    """How one call of `fit` reads its data.

    Attributes:
      steps: How many steps it plans to take.
      batch_size: The rows of a batch of arrays, on all replicas together.
      shares: Cuts a batch among the replicas.
      epoch_calls: What earlier tries in this process have done to a PyDataset.
    """

    epochs: CallEpochs
    steps: int
    batch_size: int
    workers: py_datasets.Workers
    shares: Shares
    epoch_calls: py_datasets.EpochCalls


def is_arrays(data: SplitData) -> bool:
    return isinstance(data, Source | _Rows)


def is_py_dataset(data: SplitData) -> bool:
    return isinstance(data, PY_DATASETS)


def is_generator(data: SplitData) -> bool:
    # What `ImageDataGenerator.flow` returns is both an iterator and a PyDataset.
    return isinstance(data, Iterator) and not is_py_dataset(data)


def may_end_unannounced(data: SplitData) -> bool:
    """Returns whether only reading it would tell whether it ends, and where."""
    if isinstance(data, tf.data.Dataset):
        return bool(data.cardinality() == tf.data.UNKNOWN_CARDINALITY)
    return is_generator(data)


def prepare(name: str, given: GivenData, validation_split: float = 0) -> list[SplitData]:
    """Checks the data, and returns it, followed by the part that `validation_split` takes, if any.

    Args:
      name: What messages call the data.
      given: x, (x, y) or (x, y, sample_weight).
    """
    x, y, weights = keras.utils.unpack_x_y_sample_weight(given)
    if isinstance(x, tf.distribute.DistributedDataset):
        x = _undistributed(name, x)
    if torch_loaders.is_loader(x):
        x = torch_loaders.LoaderBatches(name, x)
    if isinstance(x, tf.data.Dataset):
        x = _with_none_for_optionals(x)
    if isinstance(x, (tf.data.Dataset, *PY_DATASETS, Iterator)):
        for argument, value in {"y": y, "sample_weight": weights}.items():
            if value is not None:
                raise ConfigError(f"{name} yields whole batches, so leave out {argument}.")
        if validation_split:
            raise ConfigError("validation_split needs arrays. Pass validation_data instead.")
        return [generators.as_generator(x) if is_generator(x) else x]
    if not (isinstance(x, Mapping | list | tuple) or hasattr(x, "shape")):
        raise checks.reject(name, x, "arrays, a tf.data.Dataset, a PyDataset or a generator")

    arrays = _pack(x, y, weights)
    size = _count_rows(name, arrays)
    if not validation_split:
        return [_rows_between(arrays, 0, size)]
    cut = math.floor(size * (1 - validation_split))
    if cut in (0, size):
        raise ConfigError(
            f"validation_split={validation_split} leaves one part of {size} rows empty."
        )
    return [_rows_between(arrays, 0, cut), _rows_between(arrays, cut, size)]


def for_training(
    data: SplitData,
    context: InputContext,
    shuffle_key: tuple[int, ...] | None,
    call: CallReading | None,
) -> object:
    """Returns what `build_inputs` gives for training. With no `shuffle_key`, the order is kept."""
    if context.num_shards == 1:
        return _whole_batches(data, context, shuffle_key, call)
    if call is None:
        raise ConfigError(
            "A KerasTask runs on one worker. For several, use controller.fit, or write a Task."
        )
    context = InputContext(batch_size=call.batch_size, seed=context.seed, training=True)
    whole = kinds.as_input(_whole_batches(data, context, shuffle_key, call))
    assert whole
    return SharedInput(whole, call.shares, call.batch_size)


def _whole_batches(
    data: SplitData,
    context: InputContext,
    shuffle_key: tuple[int, ...] | None,
    call: CallReading | None,
) -> object:
    if isinstance(data, Source):
        return ArrayEpochs(data, shuffle_key)
    if isinstance(data, _Rows):
        rows = data.rows.shuffle(len(data), seed=sum(shuffle_key)) if shuffle_key else data.rows
        return rows.batch(context.batch_size)
    if is_generator(data):
        batches = generators.GeneratorBatches(data, context.seed, call.steps if call else None)
        make_input = endings.GeneratorWithEnd if call else PyDatasetInput
        return make_input(batches, original=generators.to_fingerprint(data, batches))
    if is_py_dataset(data):
        in_epochs = py_datasets.InEpochs(
            data,
            call.workers if call else py_datasets.Workers(),
            epochs=call.epochs if call else None,
            shuffles=bool(shuffle_key),
            calls=call.epoch_calls if call else py_datasets.EpochCalls(),
        )
        return PyDatasetInput(in_epochs, original=_to_fingerprint(data))
    if call and call.epochs.hides_length and not call.epochs.is_one_pass_each:
        return endings.PipelineWithEnd(data)
    return data


def for_validation(data: SplitData, context: InputContext, call: CallReading | None) -> object:
    """Returns what `build_inputs` gives for validation."""
    if is_generator(data):
        batches = generators.recorded(data)
        return PyDatasetInput(batches, original=generators.to_fingerprint(data, batches))
    if is_py_dataset(data) and call:
        return PyDatasetInput(
            py_datasets.WithWorkers(data, call.workers), original=_to_fingerprint(data)
        )
    return data.rows.batch(context.batch_size) if isinstance(data, _Rows) else data


def _to_fingerprint(dataset: SplitData) -> object:
    is_loader = isinstance(dataset, torch_loaders.LoaderBatches)
    return dataset.to_fingerprint() if is_loader else dataset


def count_batches(data: SplitData, batch_size: int) -> int | None:
    """Returns the number of batches, or None if it is endless or only reading it would tell."""
    if is_arrays(data):
        return math.ceil(len(data) / batch_size)
    if isinstance(data, tf.data.Dataset):
        count = int(data.cardinality())
        return count if count >= 0 else None
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches
    return None if is_generator(data) else len(data)


def _undistributed(name: str, distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset:
    """Returns the dataset of global batches, since a distributed one's position cannot be saved."""
    dataset = distribute_private.dataset_behind(distributed)
    if dataset is None:
        raise ConfigError(
            f"{name} comes from distribute_datasets_from_function, whose position no checkpoint "
            "can hold. Give a tf.data.Dataset of global batches, which fit cuts among the replicas."
        )
    return dataset


def _with_none_for_optionals(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Puts None in the place of each `Optional`, which Keras takes for an input that is absent."""
    spec = dataset.element_spec
    if not any(isinstance(leaf, tf.OptionalSpec) for leaf in tf.nest.flatten(spec)):
        return dataset

    @tf.autograph.experimental.do_not_convert
    def replace(*parts: Nest) -> Nest:
        leaves = tf.nest.flatten(parts)
        leaves = [None if isinstance(leaf, tf.experimental.Optional) else leaf for leaf in leaves]
        return tf.nest.pack_sequence_as(spec, leaves)

    return dataset.map(replace)


def _pack(x: GivenData, y: GivenData, weights: GivenData) -> Nest:
    """Returns one nest of arrays. A lone array of weights is repeated for each output."""
    x, y, weights = map(_as_arrays, (x, y, weights))
    if tf.nest.is_nested(y) and weights is not None and not tf.nest.is_nested(weights):
        weights = tf.nest.map_structure(lambda _: weights, y)
    return keras.utils.pack_x_y_sample_weight(x, y, weights)


def _count_rows(name: str, arrays: Nest) -> int:
    """Returns how many rows each array has, and raises unless they agree and have some."""
    leaves = [leaf for leaf in tf.nest.flatten(arrays) if leaf is not None]
    sizes = {leaf.shape[0] if len(leaf.shape) else None for leaf in leaves}
    size = sizes.pop() if len(sizes) == 1 else None
    if not size:
        shapes = ", ".join(str(tuple(leaf.shape)) for leaf in leaves)
        raise ConfigError(f"{name} needs arrays with equally many rows, and not {shapes}.")
    return size


def _as_arrays(given: GivenData) -> Nest:
    """Converts each leaf to an array. A list of arrays is several inputs, and any other is one."""
    if isinstance(given, Mapping):
        return {key: _as_arrays(item) for key, item in given.items()}
    if is_several_inputs(given):
        return as_tuple_like(given, map(_as_arrays, given))
    given = sparse.converted(given)
    if isinstance(given, tf.RaggedTensor | tf.SparseTensor):
        return tf.cast(given, keras.config.floatx()) if given.dtype.is_floating else given
    if given is None or isinstance(given, pd.DataFrame):
        return given
    array = np.asarray(given)
    if array.dtype == np.float16:
        array = array.astype(keras.config.floatx())
    return array[:, None] if isinstance(given, pd.Series) else array


def _rows_between(arrays: Nest, start: int, stop: int) -> Source | _Rows:
    floatx = keras.config.floatx()
    leaves = tf.nest.flatten(arrays)
    if floatx == "float32" and not any(leaf is None or tf.is_tensor(leaf) for leaf in leaves):
        sliced = tf.nest.map_structure(lambda leaf: leaf[start:stop], arrays)
        return from_arrays(sliced, allow_nan=True)

    def as_tensor(leaf: Nest) -> Nest:
        if leaf is None:
            return None
        tensor = leaf if tf.is_tensor(leaf) else tf.constant(np.asarray(leaf))
        return tf.cast(tensor, floatx) if tensor.dtype.is_floating else tensor

    rows = tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(as_tensor, arrays))
    return _Rows(rows.take(stop).skip(start))
