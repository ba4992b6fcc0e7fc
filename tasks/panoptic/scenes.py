"""Synthetic scenes: real handwritten digits as things, over drawn textures as stuff."""

import functools
import math
from collections.abc import Callable

import gin
import numpy as np
import tensorflow as tf

import controller
from tasks.datasets.digits import load_digits
from tasks.panoptic import settings
from tasks.panoptic.labels import VOID, Example, PanopticData, as_example

_DIGITS = 10
_TEXTURES = 3
_INK = 0.35  # A pixel belongs to a digit from this darkness on.
_HELD_OUT_EVERY = 5

# Takes low, high and then the shape, and draws with another seed each time.
Uniform = Callable[..., tf.Tensor]


@gin.configurable
class Scenes(PanopticData):
    """Composes scenes as they are read.

    Training never sees a scene twice. Validation's are made of digit images of their own.

    Args:
      size: The side of a scene, in pixels.
      max_things: A scene has from one to this many digits.
      max_motion: How far a digit may move between frames along each axis, in pixels.
      eval_scenes: How many scenes validation has.
    """

    num_classes = _DIGITS + _TEXTURES
    thing_classes = range(_DIGITS)

    def __init__(
        self, size: int = 40, max_things: int = 3, max_motion: float = 5.0, eval_scenes: int = 500
    ) -> None:
        self._size = settings.positive("Scenes.size", size)
        self._max_things = settings.positive("Scenes.max_things", max_things)
        self._max_motion = settings.positive("Scenes.max_motion", max_motion, whole=False)
        self._eval_scenes = settings.positive("Scenes.eval_scenes", eval_scenes)

    def source(self, split: str, frames: int) -> controller.data.Source:
        images, classes = load_digits()
        is_held_out = np.arange(len(classes)) % _HELD_OUT_EVERY == 0
        chosen = ~is_held_out if split == "train" else is_held_out
        compose = functools.partial(
            self._compose, images[chosen], classes[chosen].astype(np.int32), frames
        )
        # An example's seed alone decides its scene.
        return controller.data.from_arrays(np.zeros(self._eval_scenes)).map(compose)

    def _compose(
        self, digits: np.ndarray, classes: np.ndarray, frames: int, _: tf.Tensor, seed: tf.Tensor
    ) -> Example:
        """Draws the scene that `seed` picks: digits on a background, with one void patch."""
        seeds = iter(tf.unstack(tf.random.split(seed, 16)))

        def uniform(low: float, high: float, *shape: int) -> tf.Tensor:
            return tf.random.stateless_uniform(shape, next(seeds), low, high)

        picked = tf.cast(uniform(0, len(classes) - 1e-3, self._max_things), tf.int32)
        instance = self._place(tf.gather(digits, picked), frames, uniform)
        background, stuff = self._background(uniform)
        colours = uniform(0.45, 1, self._max_things + 1, 3)
        images = tf.where(instance[..., None] > 0, tf.gather(colours, instance), background)
        things = tf.gather(tf.pad(tf.gather(classes, picked), [[1, 0]]), instance)
        semantic = tf.where(instance > 0, things, stuff)

        corner = uniform(0, self._size, 2)
        is_void = tf.reduce_all(tf.abs(self._grid - corner) < self._size / 12, axis=-1)
        noise = uniform(0, 1, *images.shape)
        images = tf.where(is_void[..., None], noise, 0.9 * images + 0.1 * noise)
        return as_example(images, tf.where(is_void, VOID, semantic), tf.where(is_void, 0, instance))

    def _place(self, digits: tf.Tensor, frames: int, uniform: Uniform) -> tf.Tensor:
        """Returns each frame's instance map. A later digit covers an earlier one."""
        size = self._size
        count = self._max_things
        sides = uniform(0.4, 0.55, count, 1) * size
        corners = uniform(0, 1, count, 2) * (size - sides * [0.9, 0.6]) - sides * [0.05, 0.2]
        moves = uniform(-self._max_motion, self._max_motion, count, 2)
        corners = tf.stack([corners, corners + moves][:frames])
        # Each box is the whole scene in the digit's own coordinates.
        boxes = tf.concat([-corners, size - 1 - corners], axis=-1) / sides
        ink = tf.image.crop_and_resize(
            tf.pad(digits, [[0, 0], [1, 1], [1, 1], [0, 0]]),
            tf.reshape(boxes, [-1, 4]),
            tf.tile(tf.range(count), [frames]),
            [size, size],
        )
        numbers = tf.range(1, count + 1)
        shown = tf.where(numbers <= tf.cast(uniform(1, count + 1), tf.int32), numbers, 0)
        is_inked = tf.reshape(ink, [frames, count, size, size]) > _INK
        return tf.reduce_max(tf.where(is_inked, shown[:, None, None], 0), axis=1)

    def _background(self, uniform: Uniform) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns an image and its classes: two textures, on either side of a straight line.

        The textures are plain, stripes and checks.
        """
        angle = uniform(0, 2 * math.pi)
        from_point = self._grid - uniform(0.3, 0.7, 2) * self._size
        normal = [tf.sin(angle), tf.cos(angle)]
        side = tf.cast(tf.reduce_sum(from_point * normal, axis=-1) > 0, tf.int32)
        texture = (tf.cast(uniform(0, _TEXTURES), tf.int32) + side) % _TEXTURES
        rows, columns = np.moveaxis(self._grid // 2, -1, 0)
        patterns = np.stack([np.ones_like(rows), rows % 2, (rows + columns) % 2], axis=-1)
        pattern = tf.gather(patterns, texture[..., None], batch_dims=2)
        return pattern * tf.gather(uniform(0.15, 0.45, 2, 3), side), _DIGITS + texture

    @functools.cached_property
    def _grid(self) -> np.ndarray:
        """Returns each pixel's (row, column)."""
        return np.moveaxis(np.indices((self._size, self._size), np.float32), 0, -1)
