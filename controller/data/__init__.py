"""Seekable input: the batch at a step depends only on the seed and the step."""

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
