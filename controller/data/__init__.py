"""Seekable input: the batch at a step depends only on the seed and the step.

A `Source` (in `source`) is a data set that is read by index, and `maps` applies its functions.

- `arrays`, `image_folder`, `tfrecords` and `meta_dataset` each make a source, with a `Storage` of
  their own. They read through `columns`, `images`, `record_index` and `file_pool`.
- `mixing` and `episodic` make a source out of other sources.
- `sampling` chooses the order of training, from the `classes` and the permutations of `shuffling`.
- `pipelines` turns a source and an order into the batches that the engine reads.
- `holdout` keeps a run's validation examples the same while its data changes. It recognises them
  with `edited_rows`, which builds on the hashes of `rows`.
"""

from controller.data.arrays import from_arrays
from controller.data.episodic import episodes
from controller.data.holdout import held_out
from controller.data.image_folder import from_image_folder
from controller.data.meta_dataset import from_meta_dataset, meta_dataset_splits
from controller.data.mixing import mix
from controller.data.source import Source
from controller.data.tfrecords import from_tfrecords

__all__ = [
    "Source",
    "episodes",
    "from_arrays",
    "from_image_folder",
    "from_meta_dataset",
    "from_tfrecords",
    "held_out",
    "meta_dataset_splits",
    "mix",
]
