"""A source over a folder of images, with one folder a class."""

import logging
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from controller.data.readers import file_pool, images
from controller.data.source import Cells, Ids, Source, Storage, as_array, evenly_spaced, in_python
from controller.errors import ConfigError
from controller.support import file_digests, files
from controller.types import Batch, Nest

_log = logging.getLogger("epicycle")

_DECODABLE = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_UNDECODABLE = (".heic", ".heif")
_FILES_DIGESTED = 8
_MAX_BYTES_KEPT = 256 << 20  # A folder whose resized images fit in this is decoded only once.
_CLUTTER = ("__macosx", "@eadir", "desktop.ini", "thumbs.db")


def from_image_folder(
    folder: str | os.PathLike[str],
    image_size: images.Size,
    channels: int = 3,
    class_names: Sequence[str] | None = None,
) -> Source:
    """Returns a source of (image, class id). An image is float32 in [0, 1].

    A folder of loose images, with no class folders, gives images alone, to predict for.

    Args:
      folder: Holds a folder for each class, with images at any depth.
      image_size: Every image is resized to this: a side, or (height, width).
      channels: 3 for colour, or 1 for grey.
      class_names: Gives the ids, so that splits agree. By default the folders, in sorted order.
    """
    decoder = images.Decoder(image_size, channels)
    folder = files.resolve(folder)
    if not files.is_directory(folder):
        raise ConfigError(f"There is no folder {folder}.")
    paths, labels, names = _list_images(folder, class_names)
    if not names:
        return _unlabelled(folder, paths, decoder)
    storage = _LabelledImageFiles(folder, paths, decoder, labels=np.array(labels))
    source = Source(storage, len(paths), labels=np.array(labels), class_names=names)
    # A map's seed depends on its place. Without this one, a saved run's draws would change.
    return source.map(lambda resized, label, _seed: (decoder.scaled(resized), label))


def from_images(path: str, image_size: images.Size, class_names: Sequence[str]) -> Source:
    """Returns a source of one image file, or of all of a folder's images at any depth.

    They have labels only if each is in the folder of one of `class_names`.
    """
    decoder = images.Decoder(image_size, channels=3)
    path = files.resolve(path)
    if not files.is_directory(path):
        return _unlabelled(os.path.dirname(path), [path], decoder)
    inside = {name: os.path.join(path, stored) for name, stored in _visible_names(path)}
    folders = {name for name, entry in inside.items() if files.is_directory(entry)}
    has_loose_images = any(name.lower().endswith(_DECODABLE) for name in inside.keys() - folders)
    if folders and folders <= set(class_names) and not has_loose_images:
        return from_image_folder(path, image_size, class_names=class_names)

    paths, left_out = _images_and_others(path, set(map(_real_path, _with_ancestors(path))))
    if not paths:
        raise ConfigError(f"{path} has no images.")
    _warn_of(left_out, "no image")
    if not folders.isdisjoint(class_names):
        _log.warning("Some images of %s are in no known class's folder, so none gets a loss.", path)
    return _unlabelled(path, paths, decoder)


def _unlabelled(folder: str, paths: list[str], decoder: images.Decoder) -> Source:
    source = Source(_ImageFiles(folder, paths, decoder), len(paths))
    return source.map(lambda resized, _seed: decoder.scaled(resized))


class _ImageFiles(Storage):
    """Decodes and resizes image files as they are fetched, and keeps them if they all fit."""

    def __init__(self, folder: str, paths: list[str], decoder: images.Decoder) -> None:
        self._folder = folder
        self._decoder = decoder
        self._paths = paths
        self._version = object()  # No file that was opened for another source is read again.
        size = len(paths) * math.prod(decoder.size) * 3 * np.float32().nbytes
        self._kept: dict[int, np.ndarray] | None = {} if size <= _MAX_BYTES_KEPT else None

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        # With a call for each image, the threads would spend half their time on Python's lock.
        return in_python(
            lambda ids: self._resized(ids.tolist()),
            inputs=[ids],
            dtype=tf.float32,
            shape=[*ids.shape, *self._decoder.size, 3],
        )

    def describe(self, id_: int) -> str:
        return self._paths[id_]

    def identities(self, ids: np.ndarray) -> Iterator[bytes]:
        return iter(self._names(ids))

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        names = b"/".join(self.identities(ids))
        return [names, *map(self._read, evenly_spaced(ids, _FILES_DIGESTED).tolist())]

    def choose_compared(self, ids: Ids) -> Iterable[np.ndarray]:
        return [as_array(ids)] if files.is_local(self._folder) else []

    def contents(self, ids: np.ndarray) -> Nest:
        names = self._names(ids)
        digests = file_digests.describe([self._paths[id_] for id_ in ids.tolist()])
        stand_ins = [name + digest.encode() for name, digest in zip(names, digests, strict=True)]
        return np.array(stand_ins, object)

    def _names(self, ids: np.ndarray) -> list[bytes]:
        """Returns the path of each image within the folder."""
        paths = (self._paths[id_].removeprefix(self._folder).lstrip("/") for id_ in ids.tolist())
        return [os.fsencode(unicodedata.normalize("NFC", path)) for path in paths]

    def _resized(self, ids: list[int]) -> np.ndarray:
        if self._kept is None or not ids:
            return self._decoder.resize_all(map(self._decode, ids))
        new_ids = list(dict.fromkeys(id_ for id_ in ids if id_ not in self._kept))
        new_images = self._decoder.resize_all(map(self._decode, new_ids))
        self._kept.update(zip(new_ids, new_images, strict=True))
        return np.stack([self._kept[id_] for id_ in ids])

    def _decode(self, id_: int) -> np.ndarray:
        encoded = self._read(id_)
        try:
            return images.as_shown(encoded)
        except ValueError as error:
            raise ConfigError(f"Cannot read {self._paths[id_]}: {error}") from error

    def _read(self, id_: int) -> bytes:
        with file_pool.borrowed(self._paths[id_], self._version) as file:
            file.seek(0)
            return bytes(file.read())


class _LabelledImageFiles(_ImageFiles):
    """Fetches each image together with its class id."""

    def __init__(
        self, folder: str, paths: list[str], decoder: images.Decoder, labels: np.ndarray
    ) -> None:
        super().__init__(folder, paths, decoder)
        self._labels = tf.constant(labels, tf.int64)

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        return super().fetch(ids, seeds), tf.gather(self._labels, ids)

    def identities(self, ids: np.ndarray) -> Iterator[bytes]:
        """Yields `<class id>/<path in the class's folder>`."""
        for label, name in zip(self._labels.numpy()[ids].tolist(), self._names(ids), strict=True):
            yield b"%d/%s" % (label, name)

    def contents(self, ids: np.ndarray) -> Nest:
        return super().contents(ids), self._labels.numpy()[ids]

    def editable_cells(self, ids: Ids) -> Iterable[Cells]:
        """Returns names and labels, since moving an image to another class edits its label."""
        ids = as_array(ids)
        return [([np.array(self._names(ids), object)], [self._labels.numpy()[ids]])]

    def _names(self, ids: np.ndarray) -> list[bytes]:
        """Returns the path of each image within its class's folder, which may be renamed."""
        return [name.partition(b"/")[2] for name in super()._names(ids)]


def _list_images(
    folder: str, class_names: Sequence[str] | None
) -> tuple[list[str], list[int], list[str]]:
    """Returns the path of each image, the class id of each, and the names of the classes.

    Loose images have neither ids nor classes.
    """
    entries = {name: os.path.join(folder, stored) for name, stored in _visible_names(folder)}
    # A link to the folder itself, or to one around it, is no class.
    enclosing = set(map(_real_path, _with_ancestors(folder)))
    class_folders = {
        name: path
        for name, path in entries.items()
        if files.is_directory(path) and _real_path(path) not in enclosing
    }
    if not class_folders:
        paths, left_out = _images_and_others(folder, enclosing)
        if not paths:
            raise ConfigError(f"{folder} has no images. Put each class's images in a folder.")
        _warn_of(left_out, "no image")
        return paths, [], []
    ids = {name: id_ for id_, name in enumerate(class_names or class_folders)}
    left_out = [path for name, path in entries.items() if name not in class_folders]
    # A link to one of these would bring in other classes' images, or the same ones again.
    seen = enclosing | set(map(_real_path, class_folders.values()))
    paths = []
    labels: list[int] = []
    for name, class_folder in class_folders.items():
        if name not in ids:
            raise ConfigError(f"{class_folder} is not among the {len(ids)} known classes.")
        image_paths, other_paths = _images_and_others(class_folder, seen)
        if not image_paths:
            raise ConfigError(f"The class {class_folder} has no images. Fill it, or remove it.")
        paths += image_paths
        labels += [ids[name]] * len(image_paths)
        left_out += other_paths
    _warn_of(left_out, "no class's image")
    return paths, labels, list(ids)


def _warn_of(left_out: Sequence[str], kind: str) -> None:
    if left_out:
        rest = f" and {len(left_out) - 1:,} more" if len(left_out) > 1 else ""
        _log.warning("Left out what is %s: %s%s.", kind, left_out[0], rest)


def _images_and_others(folder: str, seen: set[str]) -> tuple[list[str], list[str]]:
    """Returns the paths of a folder's images, and those of its other files."""
    image_paths = []
    other_paths = []
    for path in _walk(folder, seen):
        if path.lower().endswith(_UNDECODABLE):
            raise ConfigError(f"Pillow cannot decode {path}. Convert it to PNG or JPEG.")
        if path.lower().endswith(_DECODABLE):
            image_paths.append(path)
        else:
            other_paths.append(path)
    return image_paths, other_paths


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Yields the files at any depth. It enters no folder in `seen`, and adds those it enters."""
    for _, name in _visible_names(folder):
        path = os.path.join(folder, name)
        if name.lower().endswith(_DECODABLE) or not files.is_directory(path):
            yield path
            continue
        real_path = _real_path(path)
        if real_path in seen:
            _log.warning("Left out %s, which leads to a folder that is read already.", path)
        else:
            seen.add(real_path)
            yield from _walk(path, seen)


def _real_path(path: str) -> str:
    return os.path.realpath(path) if files.is_local(path) else path


def _with_ancestors(folder: str) -> list[str]:
    if not files.is_local(folder):
        return []
    return [folder, *map(str, Path(_real_path(folder)).parents)]


def _visible_names(folder: str) -> list[tuple[str, str]]:
    """Returns each name in a folder twice, with its accents composed and as it is stored.

    They are sorted by the first, because macOS decomposes accents, which would reorder classes.
    """
    names = files.list_names(folder)
    kept = (name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER)
    return sorted((unicodedata.normalize("NFC", name), name) for name in kept)
