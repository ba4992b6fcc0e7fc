"""The usual augmentation for fine-tuning on photographs."""

import math

import gin
import tensorflow as tf

from tasks.finetune import settings

_MAX_STRETCH = 4 / 3  # Of a crop's width against its height, or the other way round.


@gin.configurable
class Augmentation:
    """Takes a random crop of an image, resizes it to the image's size, and may mirror it.

    Args:
      min_crop_area: The smallest share of the image that a crop covers. 1 takes no crop.
      flip: Whether half of the images are mirrored, left to right.
    """

    def __init__(self, min_crop_area: float = 0.5, flip: bool = True) -> None:
        self._min_crop_area = settings.share("Augmentation.min_crop_area", min_crop_area)
        self._flip = settings.switch("Augmentation.flip", flip)

    def __call__(
        self, image: tf.Tensor, label: tf.Tensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Augments one example. It is a function for `Source.map`."""
        crop_seed, flip_seed = tf.unstack(tf.random.split(seed))
        if self._min_crop_area < 1:
            box = self._random_box(crop_seed)
            image = tf.image.crop_and_resize(image[None], [box], [0], image.shape[:2])[0]
        if self._flip:
            image = tf.image.stateless_random_flip_left_right(image, flip_seed)
        return image, label

    def _random_box(self, seed: tf.Tensor) -> tf.Tensor:
        """Returns a crop's top, left, bottom and right, as shares of the image's sides."""
        draws = tf.random.stateless_uniform([4], seed)
        area = self._min_crop_area + draws[0] * (1 - self._min_crop_area)
        stretch = tf.exp((2 * draws[1] - 1) * math.log(_MAX_STRETCH))
        sides = tf.minimum(tf.sqrt([area / stretch, area * stretch]), 1.0)
        corner = draws[2:] * (1 - sides)
        return tf.concat([corner, corner + sides], axis=0)
