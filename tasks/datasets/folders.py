"""Data sets in a folder that the user names."""

import functools
import os

import controller
from tasks.datasets.base import Images

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}
_NAMES_OF_NO_CLASS = ("images", "test", "testing", "unknown", "unlabeled", "unlabelled")
_CLUTTER = ("__macosx", "@eadir")


class ImageFolder(Images):
    """One folder of images a class, directly inside or under train/, validation/ and test/.

    The images of test/ may be unlabelled, as in a competition.
    """

    splits_may_part_classes = True

    def __init__(self, folder: str, image_size: int, channels: int) -> None:
        self.shape = (image_size, image_size, channels)
        self._read = functools.partial(
            controller.data.from_image_folder, image_size=image_size, channels=channels
        )
        inside = {name.lower(): os.path.join(folder, name) for name in _folders_in(folder)}
        found = {
            split: inside[name]
            for split, names in _SPLIT_FOLDERS.items()
            for name in names
            if name in inside
        }
        # A class may well be called "train", but it would hold images and not folders.
        has_splits = "train" in found and bool(_folders_in(found["train"]))
        self._folders = found if has_splits else {"train": folder}
        if "test" in self._folders and (loose := self._find_unlabelled(self._folders["test"])):
            self._folders["test"] = loose
            self.unlabelled_splits = ("test",)
        self.own_splits = tuple(
            name for name in self._folders if name not in self.unlabelled_splits
        )

    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        folder = self._folders[split]
        if split in self.unlabelled_splits:
            return self._read(folder)
        if not _folders_in(folder):
            raise controller.ConfigError(
                f"{folder} has no class folders. Put each class's images in a folder."
            )
        class_names = self.training_part.class_names if with_training_ids else None
        return self._read(folder, class_names=class_names)

    def _find_unlabelled(self, folder: str) -> str | None:
        """Returns the folder of a split's loose images: itself, or one such as test/images/."""
        inside = _folders_in(folder)
        if not inside:
            return folder
        inner = os.path.join(folder, inside[0])
        is_wrapper = len(inside) == 1 and inside[0].lower() in _NAMES_OF_NO_CLASS
        is_class = inside[0] in _folders_in(self._folders["train"])
        return inner if is_wrapper and not is_class and not _folders_in(inner) else None


class MetaDataset(Images):
    """A data set in Meta-Dataset's records, whose splits have different classes."""

    splits_share_classes = False
    splits_may_part_classes = True

    def __init__(self, folder: str, image_size: int, channels: int) -> None:
        self.shape = (image_size, image_size, channels)
        self._folder = folder
        self.own_splits = controller.data.meta_dataset_splits(folder)

    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        image_size, _, channels = self.shape
        return controller.data.from_meta_dataset(self._folder, split, image_size, channels)


def _folders_in(folder: str) -> list[str]:
    try:
        names = [entry.name for entry in os.scandir(folder) if entry.is_dir()]
    except PermissionError as error:
        raise controller.ConfigError(f"Cannot read {folder}: {error.strerror}.") from error
    return [name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER]
