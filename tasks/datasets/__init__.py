"""Labelled images for the shipped tasks. Nothing is read until a split is asked for.

`Images` (`base`) is what a task sees. It hands out splits that share their classes, for
classification, or that part them, for few-shot learning. Its subclasses only read: `Digits`,
`FashionMnist`, and in `folders`, `ImageFolder` and `MetaDataset`. `images_in` picks the one that
suits a folder.
"""

import os

import gin

import controller
from tasks.datasets.base import Images
from tasks.datasets.digits import Digits
from tasks.datasets.fashion_mnist import FashionMnist
from tasks.datasets.folders import ImageFolder, MetaDataset

__all__ = ["Digits", "FashionMnist", "ImageFolder", "Images", "MetaDataset", "images_in"]


@gin.configurable
def images_in(data_dir: str | None = None, image_size: int = 32, channels: int = 3) -> Images:
    """Recognises what a folder holds. With no folder, returns the bundled digits.

    Args:
      data_dir: A Meta-Dataset folder, Fashion-MNIST's IDX files, or a folder of class folders.
      image_size: The side that image files are resized to.
      channels: 3 to read image files in colour, or 1 in grey.
    """
    if data_dir is None:
        return Digits()
    folder = os.path.expanduser(data_dir) if isinstance(data_dir, str) else ""
    if not os.path.isdir(folder):
        raise controller.ConfigError(
            f"There is no folder {data_dir!r}.", setting="images_in.data_dir"
        )
    names = os.listdir(folder)
    if any(name.startswith("train-images-idx3-ubyte") for name in names):
        return FashionMnist(folder)
    if any(name == "dataset_spec.json" or name.endswith(".tfrecords") for name in names):
        return MetaDataset(folder, image_size, channels)
    return ImageFolder(folder, image_size, channels)
