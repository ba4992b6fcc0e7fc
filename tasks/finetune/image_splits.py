"""A folder of class folders as three splits, with other folders to predict for."""

import functools
import logging
import os
from collections.abc import Sequence

import numpy as np

import controller
from tasks.datasets import ImageFolder
from tasks.datasets.base import labels_of, share_of_each_class

_log = logging.getLogger("epicycle")

_SPLITS = ("train", "validation", "test")
_HELD_OUT_SHARE = 0.15  # Of each class, for each split that the folder does not have.
_FEWEST_CLASSES = 2


class ImageSplits:
    """Gives sources of (image, class id), with pixels in [0, 1].

    A split that has no labelled folder of its own is held out of the training images. The copies
    of a file fall on one side.
    """

    def __init__(self, folder: str, image_size: int) -> None:
        self._path = folder
        self._image_size = image_size
        self._folder = ImageFolder(folder, image_size, channels=3)

    @functools.cached_property
    def class_names(self) -> Sequence[str]:
        """Returns the classes in the order of their ids."""
        names = self._folder.training_part.class_names or ()
        if len(names) < _FEWEST_CLASSES:
            raise controller.ConfigError(
                f"{self._path} has only the class {names[0]!r}. DATA_DIR must be the folder that "
                "holds a folder for each class.",
                setting="FinetuneImages.data_dir",
            )
        _log.info("The classes, in order: %s.", ", ".join(names[:50]))
        return names

    def source(self, split: str) -> controller.data.Source:
        """Returns a split's images. `split` may also be the path of another folder."""
        class_names = self.class_names
        if split not in _SPLITS:
            return self._other_images(split, class_names)
        if split != "train" and split in self._folder.own_splits:
            return self._folder.read(split, with_training_ids=True)
        rest = self._folder.training_part
        missing = [name for name in ("test", "validation") if name not in self._folder.own_splits]
        if not missing:
            return rest
        groups = self._groups
        for number, name in enumerate(missing):
            share_of_rest = _HELD_OUT_SHARE / (1 - number * _HELD_OUT_SHARE)
            chosen = _share_of_groups(groups, labels_of(rest), share_of_rest)
            is_held_out = controller.data.held_out(rest, chosen, name)
            if not is_held_out.any():
                raise controller.ConfigError(
                    f"{self._path} has too few images to hold out some for the {name} split. "
                    "Give each class at least three different ones."
                )
            if name == split:
                return rest.subset(is_held_out)
            # Images that are added later go to training, unless they are copies of held-out ones.
            is_left = ~np.isin(groups, groups[is_held_out])
            rest = rest.subset(is_left)
            groups = groups[is_left]
        return rest

    @functools.cached_property
    def _groups(self) -> np.ndarray:
        """Returns a number for each training image, which the copies of its file share."""
        return controller.data.first_copies(self._folder.training_part)

    def _other_images(self, path: str, class_names: Sequence[str]) -> controller.data.Source:
        """Returns one image, or those of a folder."""
        expanded = os.path.expanduser(path)
        if not os.path.exists(expanded):
            raise controller.ConfigError(
                f"A split is {', '.join(_SPLITS)}, an image or the path of a folder of images, "
                f"not {path!r}."
            )
        return controller.data.from_images(expanded, self._image_size, class_names)


def _share_of_groups(groups: np.ndarray, labels: np.ndarray, share: float) -> np.ndarray:
    """Marks `share` of each class's groups, with all of their images."""
    numbers, firsts = np.unique(groups, return_index=True)
    return np.isin(groups, numbers[share_of_each_class(labels[firsts], share)])
