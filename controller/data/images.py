"""Decodes images as a viewer shows them, to one size."""

import contextlib
import io
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps, PngImagePlugin

from controller.support import checks

Size = int | tuple[int, int]

# Pillow knows more, and would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_UNREADABLE = (OSError, SyntaxError, EOFError, Image.DecompressionBombError)
# Editors put whole histories into a PNG's text, and Pillow would refuse it past 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def decoder(image_size: Any, channels: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function from an encoded image to float32 pixels in [0, 1]."""
    sides = [checks.integer("image_size", side) for side in checks.as_list(image_size)]
    if len(sides) not in (1, 2):
        raise checks.reject("image_size", image_size, "a number, or (height, width)")
    if channels not in (1, 3):
        raise checks.reject("channels", channels, "1 or 3")

    def decode(encoded: tf.Tensor) -> tf.Tensor:
        pixels = tf.numpy_function(_as_shown, [encoded], tf.uint8, stateful=False)
        pixels = tf.ensure_shape(pixels, [None, None, 3])
        # Area resampling does not alias when it shrinks a photograph.
        image = tf.raw_ops.ResizeArea(images=pixels[None], size=[sides[0], sides[-1]])[0] / 255
        image = tf.ensure_shape(image, [sides[0], sides[-1], 3])
        return image if channels == 3 else tf.image.rgb_to_grayscale(image)

    return decode


def _as_shown(encoded: bytes) -> np.ndarray:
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
