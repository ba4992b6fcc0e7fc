"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), from its IDX files."""

import dataclasses
import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import gin
import numpy as np

import controller
from tasks.datasets.base import Images

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
_CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_UNSIGNED_BYTES = b"\0\0\x08"  # An IDX file of bytes begins so, and then gives its rank.
_GZIP_SIGNATURE = b"\x1f\x8b"


@gin.configurable
class FashionMnist(Images):
    """Greyscale images of ten kinds of clothing.

    Validation is 5% of the training file, so that the test set chooses nothing.

    Args:
      data_dir: The folder of the four IDX files, gzipped or not.
    """

    shape = (28, 28, 1)
    own_splits = ("train", "test")
    validation_share = 0.05

    def __init__(self, data_dir: str = DEBIAN_FOLDER) -> None:
        if not isinstance(data_dir, str):
            raise _bad_data(f"FashionMnist.data_dir must be a quoted path, not {data_dir!r}.")
        self._folder = Path(os.path.expanduser(data_dir))

    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        images, labels = self.load("t10k" if split == "test" else "train")
        source = controller.data.from_arrays(images[..., None] / np.float32(255), labels)
        return dataclasses.replace(source, class_names=_CLASS_NAMES)

    def load(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images, as bytes, and the labels of "train" or "t10k"."""
        images = self._read(f"{part}-images-idx3-ubyte", rank=3)
        labels = self._read(f"{part}-labels-idx1-ubyte", rank=1)
        if len(images) != len(labels):
            raise _bad_data(
                f"{self._folder} has {len(images)} {part} images but {len(labels)} labels."
            )
        return images, labels.astype(np.int64)

    def _read(self, name: str, rank: int) -> np.ndarray:
        paths = [self._folder / f"{name}.gz", self._folder / name]
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            raise _bad_data(
                f"There is no {paths[0]}.\nOn Debian or Ubuntu: apt-get install "
                "dataset-fashion-mnist. Elsewhere, download the four files in data/fashion of "
                "github.com/zalandoresearch/fashion-mnist, and bind DATA_DIR = '<their folder>'."
            )
        content = path.read_bytes()
        try:
            # Browsers unzip downloads without always renaming them.
            if content.startswith(_GZIP_SIGNATURE):
                content = gzip.decompress(content)
            shape = struct.unpack_from(f">{rank}I", content, 4)
        except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
            raise _bad_data(f"{path} is damaged ({error}). Download it again.") from error
        pixels = content[4 + 4 * rank :]
        has_header = content[:4] == _UNSIGNED_BYTES + bytes([rank])
        if not has_header or len(pixels) != math.prod(shape):
            raise _bad_data(f"{path} is not a whole IDX file of bytes. Download it again.")
        return np.frombuffer(pixels, np.uint8).reshape(shape)


def _bad_data(message: str) -> controller.ConfigError:
    return controller.ConfigError(message, setting="FashionMnist.data_dir")
