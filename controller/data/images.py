"""Decodes images as a viewer shows them, to one size."""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps, PngImagePlugin

from controller.support import checks

Size = int | tuple[int, int]

# Pillow knows more, and would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_UNREADABLE = (OSError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError)
_MAX_BYTES_RESIZED = 4 << 20
# Editors put whole histories into a PNG's text, and Pillow would refuse it past 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class Decoder:
    """Gives float32 pixels in [0, 1]."""

    def __init__(self, image_size: Any, channels: Any) -> None:
        sides = [checks.integer("image_size", side) for side in checks.as_list(image_size)]
        if len(sides) not in (1, 2):
            raise checks.reject("image_size", image_size, "a number, or (height, width)")
        if channels not in (1, 3):
            raise checks.reject("channels", channels, "1 or 3")
        self.size, self._channels = (sides[0], sides[-1]), channels

    def __call__(self, encoded: tf.Tensor) -> tf.Tensor:
        pixels = tf.numpy_function(as_shown, [encoded], tf.uint8, stateful=False)
        return self.scaled(self._resized(tf.ensure_shape(pixels, [None, None, 3])[None])[0])

    def resize_all(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Small ones of one shape go together. Large ones are never all in memory at once."""
        parts = [np.empty((0, *self.size, 3), np.float32)]  # A mix may ask for none.
        for shape, alike in itertools.groupby(images, np.shape):
            at_once = max(_MAX_BYTES_RESIZED // math.prod(shape), 1)
            while some := list(itertools.islice(alike, at_once)):
                parts.append(self._resized(np.stack(some)))
        return np.concatenate(parts)

    def scaled(self, resized: tf.Tensor) -> tf.Tensor:
        image = tf.ensure_shape(resized / 255, [*self.size, 3])
        return image if self._channels == 3 else tf.image.rgb_to_grayscale(image)

    def _resized(self, images: Any) -> tf.Tensor:
        """By area, which does not alias when it shrinks a photograph."""
        with tf.device("cpu:0"):
            return tf.raw_ops.ResizeArea(images=images, size=self.size)


decoder = Decoder  # Its released name.


def as_shown(encoded: bytes) -> np.ndarray:
    """The first frame, upright and over white."""
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        image.load()
        # A viewer passes over bad EXIF. Pillow turns the image before it trips on another tag.
        with contextlib.suppress(SyntaxError, TypeError, ValueError, AttributeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise ValueError(
                "its pixels are signed or of 32 bits, so white is not known. Convert it."
            )
        if image.mode.startswith("I"):  # Pillow's own conversion clips these at 255.
            image = _in_eight_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}.") from error
    except _UNREADABLE as error:  # The bytes are in memory, so no OSError is the disk's.
        raise ValueError(str(error)) from error


def _in_eight_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    grey = np.clip(np.rint(values / 257), 0, 255)
    is_clear = values == image.info.get("transparency", np.nan)
    return Image.fromarray(np.where(is_clear, 255, grey).astype(np.uint8))
