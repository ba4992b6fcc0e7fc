"""A source over a folder of images, with one folder a class."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import file_pool, images
from controller.data.source import Source, Storage, in_python
from controller.errors import ConfigError
from controller.support import files

_log = logging.getLogger("epicycle")

_DECODABLE = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".webp")
_UNDECODABLE = (".avif", ".heic", ".heif", ".pgm", ".ppm", ".tif", ".tiff")
_CLUTTER = ("__macosx", "@eadir", "desktop.ini", "thumbs.db")


def from_image_folder(
    folder: str | os.PathLike[str],
    image_size: images.Size,
    channels: int = 3,
    class_names: Sequence[str] | None = None,
) -> Source:
    """Returns a source of (image, class id). An image is float32 in [0, 1].

    Args:
      folder: Holds a folder for each class, with images at any depth.
      image_size: Every image is resized to this: a side, or (height, width).
      channels: 3 for colour, or 1 for grey.
      class_names: Gives the ids, so that splits agree. By default the folders, in sorted order.
    """
    decode = images.decoder(image_size, channels)
    folder = files.resolve(folder)
    if not files.is_directory(folder):
        raise ConfigError(f"There is no folder {folder}.")
    entries = {name: os.path.join(folder, raw) for name, raw in _visible(folder)}
    classes = {name: path for name, path in entries.items() if files.is_directory(path)}
    if not classes:
        raise ConfigError(f"{folder} has no class folders. Put each class's images in a folder.")
    ids = {name: number for number, name in enumerate(class_names or classes)}
    paths, labels = [], []
    others = [path for name, path in entries.items() if name not in classes]
    for name, class_folder in classes.items():
        if name not in ids:
            raise ConfigError(f"{class_folder} is not among the {len(ids)} known classes.")
        own = _images_in(class_folder, others)
        paths += own
        labels += [ids[name]] * len(own)
    if others:
        rest = f" and {len(others) - 1:,} more" * (len(others) > 1)
        _log.warning("Left out what is no class's image: %s%s.", others[0], rest)
    source = Source(_ImageFiles(paths, np.array(labels)), len(paths), np.array(labels), list(ids))
    return source.map(lambda encoded, label, _seed: (decode(encoded), label))


class _ImageFiles(Storage):
    def __init__(self, paths: list[str], labels: np.ndarray) -> None:
        self._paths, self._labels = paths, tf.constant(labels, tf.int64)
        self._version = object()

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        return in_python(self._read, [ids], tf.string, ids.shape), tf.gather(self._labels, ids)

    def describe(self, id_: int) -> str:
        return self._paths[id_]

    def _read(self, ids: np.ndarray) -> np.ndarray:
        contents = np.empty(len(ids), object)
        for row, id_ in enumerate(ids.tolist()):
            with file_pool.borrowed(self._paths[id_], self._version) as file:
                file.seek(0)
                contents[row] = file.read()
        return contents


def _images_in(class_folder: str, others: list[str]) -> list[str]:
    found: list[str] = []
    for path in _walk(class_folder):
        if path.lower().endswith(_UNDECODABLE):
            raise ConfigError(f"TensorFlow cannot decode {path}. Convert it to PNG or JPEG.")
        (found if path.lower().endswith(_DECODABLE) else others).append(path)
    if not found:
        raise ConfigError(f"The class {class_folder} has no images. Fill it, or remove it.")
    return found


def _walk(folder: str) -> Iterator[str]:
    for _, name in _visible(folder):
        path = os.path.join(folder, name)
        if not name.lower().endswith(_DECODABLE) and files.is_directory(path):
            yield from _walk(path)
        else:
            yield path


def _visible(folder: str) -> list[tuple[str, str]]:
    """Each name, composed and as stored. macOS decomposes accents, which would reorder classes."""
    names = files.list_names(folder)
    kept = (name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER)
    return sorted((unicodedata.normalize("NFC", name), name) for name in kept)
