"""Decodes images as a viewer shows them, to one size."""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Iterable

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
    """Turns encoded images into float32 pixels in [0, 1], all of one size.

    Args:
      image_size: A side, or (height, width).
      channels: 3 for colour, or 1 for grey.
    """

    def __init__(self, image_size: Size, channels: int) -> None:
        sides = [checks.integer("image_size", side) for side in checks.as_list(image_size)]
        if len(sides) not in (1, 2):
            raise checks.reject("image_size", image_size, "a number, or (height, width)")
        if channels not in (1, 3):
            raise checks.reject("channels", channels, "1 or 3")
        self.size = (sides[0], sides[-1])
        self._channels = channels

    def __call__(self, encoded: tf.Tensor) -> tf.Tensor:
        """Decodes, resizes and scales one image, as TensorFlow ops."""
        pixels = tf.numpy_function(as_shown, [encoded], tf.uint8, stateful=False)
        batch_of_one = tf.ensure_shape(pixels, [None, None, 3])[None]
        return self.scaled(self._resized(batch_of_one)[0])

    def resize_all(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Returns decoded images as one resized batch, which is not yet `scaled`.

        Small images of one shape are resized together. Large ones are never all in memory at once.
        """
        parts = [np.empty((0, *self.size, 3), np.float32)]  # A mix may ask for none.
        for shape, alike in itertools.groupby(images, np.shape):
            at_once = max(_MAX_BYTES_RESIZED // math.prod(shape), 1)
            while chunk := list(itertools.islice(alike, at_once)):
                parts.append(self._resized(np.stack(chunk)))
        return np.concatenate(parts)

    def scaled(self, resized: tf.Tensor) -> tf.Tensor:
        """Returns one resized image in [0, 1], with the wanted channels."""
        image = tf.ensure_shape(resized / 255, [*self.size, 3])
        return image if self._channels == 3 else tf.image.rgb_to_grayscale(image)

    def _resized(self, images: tf.Tensor | np.ndarray) -> tf.Tensor:
        """Resizes a batch by area, which does not alias when it shrinks a photograph."""
        with tf.device("cpu:0"):
            return tf.raw_ops.ResizeArea(images=images, size=self.size)


def as_shown(encoded: bytes) -> np.ndarray:
    """Returns the RGB pixels of the first frame, upright and over white.

    Raises:
      ValueError: If it cannot be decoded. The message follows "Cannot read <file>:".
    """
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
    """Scales a grey image of 16 bits down to 8, and makes its transparent pixels white."""
    values = np.asarray(image)
    grey = np.clip(np.rint(values / 257), 0, 255)
    is_clear = values == image.info.get("transparency", np.nan)
    return Image.fromarray(np.where(is_clear, 255, grey).astype(np.uint8))
