"""Decodes images to one size."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.support import checks

Size = int | tuple[int, int]


def decoder(image_size: Any, channels: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function from an encoded image to float32 pixels in [0, 1]."""
    sides = [checks.integer("image_size", side) for side in checks.as_list(image_size)]
    if len(sides) not in (1, 2):
        raise checks.reject("image_size", image_size, "a number, or (height, width)")
    if channels not in (1, 3):
        raise checks.reject("channels", channels, "1 or 3")

    def decode(encoded: tf.Tensor) -> tf.Tensor:
        # Every format can give three channels, and only some can give one.
        pixels = tf.io.decode_image(encoded, channels=3, expand_animations=False)
        # Area resampling does not alias when it shrinks a photograph.
        image = tf.raw_ops.ResizeArea(images=pixels[None], size=[sides[0], sides[-1]])[0] / 255
        image = tf.ensure_shape(image, [sides[0], sides[-1], 3])
        return image if channels == 3 else tf.image.rgb_to_grayscale(image)

    return decode
