"""A source over a folder of images, with one folder a class."""

import logging
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import file_pool, images
from controller.data.source import Cells, Source, Storage, in_python, spread
from controller.errors import ConfigError
from controller.support import file_digests, files

_log = logging.getLogger("epicycle")

_DECODABLE = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_UNDECODABLE = (".heic", ".heif")
_FILES_READ = 8
_MAX_BYTES_KEPT = 256 << 20  # A folder whose resized images fit in this is decoded only once.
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
    decoder = images.Decoder(image_size, channels)
    folder = files.resolve(folder)
    if not files.is_directory(folder):
        raise ConfigError(f"There is no folder {folder}.")
    entries = {name: os.path.join(folder, raw) for name, raw in _visible(folder)}
    classes = {name: path for name, path in entries.items() if files.is_directory(path)}
    # A link to the folder itself, or to one around it, is no class.
    around = set(map(_real, _with_ancestors(folder)))
    classes = {name: path for name, path in classes.items() if _real(path) not in around}
    if not classes:
        raise ConfigError(f"{folder} has no class folders. Put each class's images in a folder.")
    ids = {name: number for number, name in enumerate(class_names or classes)}
    paths, labels = [], []
    others = [path for name, path in entries.items() if name not in classes]
    # A link to one of these would bring in other classes' images, or the same ones again.
    seen = around | set(map(_real, classes.values()))
    for name, class_folder in classes.items():
        if name not in ids:
            raise ConfigError(f"{class_folder} is not among the {len(ids)} known classes.")
        own = _images_in(class_folder, others, seen)
        paths += own
        labels += [ids[name]] * len(own)
    if others:
        rest = f" and {len(others) - 1:,} more" * (len(others) > 1)
        _log.warning("Left out what is no class's image: %s%s.", others[0], rest)
    storage = _ImageFiles(folder, paths, np.array(labels), decoder)
    source = Source(storage, len(paths), np.array(labels), list(ids))
    # A map's seed depends on its place. Without this one, a saved run's draws would change.
    return source.map(lambda resized, label, _seed: (decoder.scaled(resized), label))


class _ImageFiles(Storage):
    def __init__(
        self, folder: str, paths: list[str], labels: np.ndarray, decoder: images.Decoder
    ) -> None:
        self._folder, self._decoder = folder, decoder
        self._paths, self._labels = paths, tf.constant(labels, tf.int64)
        self._version = object()
        size = len(paths) * math.prod(decoder.size) * 3 * np.float32().nbytes
        self._kept: dict[int, np.ndarray] | None = {} if size <= _MAX_BYTES_KEPT else None

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        """With a call for each image, the threads would spend half their time on Python's lock."""
        resized = in_python(
            lambda ids: self._resized(ids.tolist()),
            [ids],
            tf.float32,
            [*ids.shape, *self._decoder.size, 3],
        )
        return resized, tf.gather(self._labels, ids)

    def describe(self, id_: int) -> str:
        return self._paths[id_]

    def identities(self, ids: np.ndarray) -> Iterator[bytes]:
        """Without the class folder's name, which may change while its id stays."""
        for id_, label in zip(ids.tolist(), self._labels.numpy()[ids].tolist(), strict=True):
            name = unicodedata.normalize("NFC", self._paths[id_].removeprefix(self._folder))
            yield os.fsencode(f"{label}/{name.lstrip('/').partition('/')[2]}")

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        names = b"/".join(self.identities(ids))
        return [names, *map(self._read, spread(ids, _FILES_READ).tolist())]

    def choose_compared(self, ids: np.ndarray) -> Iterable[np.ndarray]:
        return [ids] if files.is_local(self._folder) else []

    def contents(self, ids: np.ndarray) -> Any:
        names = [name.partition(b"/")[2] for name in self.identities(ids)]
        described = file_digests.describe([self._paths[id_] for id_ in ids.tolist()])
        images = [name + each.encode() for name, each in zip(names, described, strict=True)]
        return np.array(images, object), self._labels.numpy()[ids]

    def editable_cells(self, ids: np.ndarray) -> Iterable[Cells]:
        """An image's label is edited by moving it to another class's folder."""
        names = [name.partition(b"/")[2] for name in self.identities(ids)]
        return [([np.array(names, object)], [self._labels.numpy()[ids]])]

    def _resized(self, ids: list[int]) -> np.ndarray:
        if self._kept is None or not ids:
            return self._decoder.resize_all(map(self._decode, ids))
        new = list({id_: None for id_ in ids if id_ not in self._kept})
        self._kept.update(zip(new, self._decoder.resize_all(map(self._decode, new)), strict=True))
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


def _images_in(class_folder: str, others: list[str], seen: set[str]) -> list[str]:
    found: list[str] = []
    for path in _walk(class_folder, seen):
        if path.lower().endswith(_UNDECODABLE):
            raise ConfigError(f"Pillow cannot decode {path}. Convert it to PNG or JPEG.")
        (found if path.lower().endswith(_DECODABLE) else others).append(path)
    if not found:
        raise ConfigError(f"The class {class_folder} has no images. Fill it, or remove it.")
    return found


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    for _, name in _visible(folder):
        path = os.path.join(folder, name)
        if name.lower().endswith(_DECODABLE) or not files.is_directory(path):
            yield path
        elif (real := _real(path)) in seen:
            _log.warning("Left out %s, which leads to a folder that is read already.", path)
        else:
            seen.add(real)
            yield from _walk(path, seen)


def _real(path: str) -> str:
    return os.path.realpath(path) if files.is_local(path) else path


def _with_ancestors(folder: str) -> list[str]:
    return [folder, *map(str, Path(_real(folder)).parents)] if files.is_local(folder) else []


def _visible(folder: str) -> list[tuple[str, str]]:
    """Each name, composed and as stored. macOS decomposes accents, which would reorder classes."""
    names = files.list_names(folder)
    kept = (name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER)
    return sorted((unicodedata.normalize("NFC", name), name) for name in kept)
