"""Data sets in a folder that the user names."""

import functools
import json
import os

import controller
from tasks.datasets.base import Images

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}


class ImageFolder(Images):
    """Class folders, either directly inside or under train/, validation/ and test/."""

    splits_may_part_classes = True

    def __init__(self, folder: str, image_size: int, channels: int) -> None:
        self.shape = (image_size, image_size, channels)
        self._read = functools.partial(
            controller.data.from_image_folder, image_size=image_size, channels=channels
        )
        inside = {entry.name.lower(): entry.path for entry in os.scandir(folder) if entry.is_dir()}
        found = {
            split: inside[name]
            for split, names in _SPLIT_FOLDERS.items()
            for name in names
            if name in inside
        }
        # A class may well be called "train", but it would hold images and not folders.
        has_splits = "train" in found and any(
            entry.is_dir() and not entry.name.startswith(".")
            for entry in os.scandir(found["train"])
        )
        self._folders = found if has_splits else {"train": folder}
        self.own_splits = tuple(self._folders)

    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        class_names = self.training_part.class_names if with_training_ids else None
        return self._read(self._folders[split], class_names=class_names)


class MetaDataset(Images):
    splits_share_classes = False
    splits_may_part_classes = True

    def __init__(self, folder: str, image_size: int, channels: int) -> None:
        self.shape = (image_size, image_size, channels)
        self._folder = folder
        path = os.path.join(folder, "dataset_spec.json")
        try:
            with open(path, encoding="utf-8-sig") as file:
                counts = json.load(file)["classes_per_split"]
            names = {"train": "TRAIN", "validation": "VALID", "test": "TEST"}
            self.own_splits = tuple(split for split, name in names.items() if counts[name])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise controller.ConfigError(
                f"Cannot read classes_per_split from {path}: {error!r}.",
                setting="images_in.data_dir",
            ) from error

    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        return controller.data.from_meta_dataset(self._folder, split, self.shape[0], self.shape[2])
