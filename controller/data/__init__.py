"""Seekable input: the batch at a step depends only on the seed and the step.

A `Source` (in `source`) is a data set that is read by index, and `maps` applies its functions.

- `arrays` and `indexable` each make a source, with a `Storage` of their own. So do the `readers`
  of files. `columns` and `examples` turn the user's values into arrays, and `python_rows` turns
  those into batches. `indexable` seeds `global_draws`, and hashes `stored_rows`.
- `mixing` and `episodic` make a source out of other sources.
- `sampling` chooses the order of training, from the `classes` and the permutations of `shuffling`.
- `pipelines` turns a source and an order into the batches that the engine reads.
- `holdout` keeps a run's validation examples the same while its data changes. It recognises them
  with `edited_rows`, which builds on the hashes of `rows`.
"""

from controller.data.arrays import from_arrays
from controller.data.episodic import episodes
from controller.data.holdout import held_out
from controller.data.indexable import from_indexable
from controller.data.mixing import mix
from controller.data.readers.copies import first_copies
from controller.data.readers.image_folder import from_image_folder, from_images
from controller.data.readers.meta_dataset import from_meta_dataset, meta_dataset_splits
from controller.data.readers.parquet import from_parquet
from controller.data.readers.tfrecords import from_tfrecords
from controller.data.source import Source

__all__ = [
    "Source",
    "episodes",
    "first_copies",
    "from_arrays",
    "from_image_folder",
    "from_images",
    "from_indexable",
    "from_meta_dataset",
    "from_parquet",
    "from_tfrecords",
    "held_out",
    "meta_dataset_splits",
    "mix",
]
