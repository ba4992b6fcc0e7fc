"""Gives the examples of an unseeded Keras loader an order that is the same in every launch.

Such a loader, as `image_dataset_from_directory` is, draws a seed. With that it shuffles its files
or windows in Python, and then adds a `shuffle` stage. Here the first is undone and done again from
the run's seed, and that stage is given another.
"""

import functools
import itertools
import os

import numpy as np
import tensorflow as tf

from controller.compat import tf_data_private
from controller.support.generators import MAX_TYPED_SEED

# The new stage for each old one, by the old one's id.
Replacements = dict[int, tf.data.Dataset]

_SEEDS_DRAWN_BELOW = 1_000_000
_NO_GLOBAL_SEED = 87654321  # TensorFlow pairs this with an op's seed if the script has set none.
_OF_FILES = {"Map", "Options", "Prefetch", "TensorSlice", "Zip"}


def sources_in_fixed_order(shuffle: tf.data.Dataset, seed: int) -> Replacements:
    """Returns new sources for a shuffle that such a loader has made, and nothing for any other."""
    global_seed, own_seed = tf_data_private.seeds_of(shuffle) or (0, 0)
    if global_seed != _NO_GLOBAL_SEED or not MAX_TYPED_SEED < own_seed < _SEEDS_DRAWN_BELOW:
        return {}
    earlier = tf_data_private.stages_in(shuffle)[1:]
    order = np.random.default_rng(seed)
    return _of_files(earlier, order, own_seed) or _of_windows(earlier, order, own_seed)


def _of_files(
    stages: list[tf.data.Dataset], order: np.random.Generator, loaders_seed: int
) -> Replacements:
    """Reorders a source of paths, and alike any source of labels that it is zipped with."""
    if not _OF_FILES.issuperset(map(tf_data_private.kind_of, stages)):
        return {}
    sources = [stage for stage in stages if tf_data_private.kind_of(stage) == "TensorSlice"]
    slices = [tf_data_private.describe_stages(source)[0].slices for source in sources]
    columns = tf.nest.flatten(slices)
    if not all(isinstance(column, tf.Tensor) for column in columns):
        return {}
    texts = [column for column in columns if column.dtype == tf.string and column.shape.rank == 1]
    if not texts or any(len(column) != len(texts[0]) for column in columns):
        return {}
    as_listed = np.argsort(np.random.RandomState(loaders_seed).permutation(len(texts[0])))
    if not _is_a_listing(texts[0].numpy()[as_listed]):  # Then no loader has shuffled them.
        return {}
    places = order.permutation(as_listed)
    reorder = functools.partial(tf.gather, indices=places)
    return {
        id(source): tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(reorder, held))
        for source, held in zip(sources, slices, strict=True)
    }


def _is_a_listing(paths: np.ndarray) -> bool:
    """Returns whether the files of each folder are together, and sorted."""
    runs = [list(run) for _, run in itertools.groupby(paths, key=os.path.dirname)]
    has_files = all(map(os.path.dirname, paths))
    is_each_folder_once = len(runs) == len(set(map(os.path.dirname, paths)))
    return has_files and is_each_folder_once and all(run == sorted(run) for run in runs)


def _of_windows(
    stages: list[tf.data.Dataset], order: np.random.Generator, loaders_seed: int
) -> Replacements:
    """Reorders the places at which `timeseries_dataset_from_array` begins its windows."""
    for stage in stages:
        spec = stage.element_spec
        is_one_tensor = tf_data_private.kind_of(stage) == "Tensor" and isinstance(
            spec, tf.TensorSpec
        )
        if not (is_one_tensor and spec.dtype.is_integer and spec.shape.rank == 1):
            continue
        starts = stage.get_single_element().numpy()
        in_order = np.sort(starts)
        if np.array_equal(np.random.RandomState(loaders_seed).permutation(in_order), starts):
            return {id(stage): tf.data.Dataset.from_tensors(order.permutation(in_order))}
    return {}
