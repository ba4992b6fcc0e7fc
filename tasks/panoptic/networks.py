"""A small encoder and decoder, and heads that predict for each pixel."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

BatchNorm = Callable[[], keras.layers.Layer]

_WIDEST = 4  # The deepest levels have this many times the first level's channels.


def _convolution(filters: int, batch_norm: BatchNorm, stride: int = 1) -> list[Any]:
    layer = keras.layers.Conv2D(filters, 3, stride, padding="same", use_bias=False)
    return [layer, batch_norm(), keras.layers.ReLU()]


class EncoderDecoder(keras.layers.Layer):
    """Halves the resolution `depth` times and climbs back, adding each level's own features."""

    def __init__(self, width: int, depth: int, batch_norm: BatchNorm) -> None:
        super().__init__()
        widths = [width * min(2**level, _WIDEST) for level in range(depth + 1)]
        self.backbone = [keras.Sequential(_convolution(width, batch_norm))] + [
            keras.Sequential([*_convolution(each, batch_norm, 2), *_convolution(each, batch_norm)])
            for each in widths[1:]
        ]
        self.projections = [keras.layers.Dense(each) for each in [2 * width, *widths[1:-1]]]
        self.decoder = [keras.Sequential(_convolution(each, batch_norm)) for each in widths[1:-1]]
        self.detail = keras.layers.Dense(2 * width)

    def call(self, images: tf.Tensor, training: bool = False) -> list[tf.Tensor]:
        """Returns features for each level, from full resolution down."""
        levels = [2 * images - 1]
        for stage in self.backbone:
            levels.append(stage(levels[-1], training=training))
        levels = [self.detail(levels[1]), *levels[2:]]
        for level in reversed(range(len(levels) - 1)):
            coarse = self.projections[level](levels[level + 1])
            enlarged = tf.image.resize(coarse, tf.shape(levels[level])[1:3])
            merged = levels[level] + tf.cast(enlarged, coarse.dtype)
            # A convolution at full resolution would cost as much as all the others.
            refine = self.decoder[level - 1] if level else None
            levels[level] = refine(merged, training=training) if refine else tf.nn.relu(merged)
        return levels


class PixelHeads(keras.Model):
    """Predicts maps. `heads` gives each one's channels, and the size of its typical values."""

    def __init__(self, trunk: EncoderDecoder, heads: Mapping[str, tuple[int, float]]) -> None:
        super().__init__()
        self.trunk, self._heads = trunk, dict(sorted(heads.items()))
        self.output_layer = keras.layers.Dense(
            sum(channels for channels, _ in heads.values()), kernel_initializer="zeros"
        )

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        stacked = self.output_layer(self.trunk(images, training=training)[0])
        maps = tf.split(stacked, [channels for channels, _ in self._heads.values()], axis=-1)
        pairs = zip(self._heads.items(), maps, strict=True)
        return {name: values * scale for (name, (_, scale)), values in pairs}
