"""A small encoder and decoder, and heads that predict for each pixel."""

from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

BatchNorm = Callable[[], keras.layers.Layer]

_WIDEST = 4  # The deepest levels have this many times the first level's channels.


def _convolution(filters: int, batch_norm: BatchNorm, stride: int = 1) -> list[keras.Layer]:
    layer = keras.layers.Conv2D(filters, 3, stride, padding="same", use_bias=False)
    return [layer, batch_norm(), keras.layers.ReLU()]


class EncoderDecoder(keras.layers.Layer):
    """Halves the resolution `depth` times and climbs back, adding each level's own features."""

    def __init__(self, width: int, depth: int, batch_norm: BatchNorm) -> None:
        super().__init__()
        widths = [width * min(2**level, _WIDEST) for level in range(depth + 1)]
        stages = [keras.Sequential(_convolution(width, batch_norm))]
        for filters in widths[1:]:
            halving = _convolution(filters, batch_norm, stride=2)
            stages.append(keras.Sequential(halving + _convolution(filters, batch_norm)))
        self.backbone = stages
        inner_widths = widths[1:-1]
        self.projections = [keras.layers.Dense(units) for units in [2 * width, *inner_widths]]
        self.decoder = [
            keras.Sequential(_convolution(filters, batch_norm)) for filters in inner_widths
        ]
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
            if level == 0:  # A convolution at full resolution would cost as much as all the others.
                levels[level] = tf.nn.relu(merged)
            else:
                levels[level] = self.decoder[level - 1](merged, training=training)
        return levels


class PixelHeads(keras.Model):
    """Predicts maps. `heads` gives each one's channels, and the size of its typical values."""

    def __init__(self, trunk: EncoderDecoder, heads: Mapping[str, tuple[int, float]]) -> None:
        super().__init__()
        self.trunk = trunk
        self._heads = dict(sorted(heads.items()))
        self.output_layer = keras.layers.Dense(
            sum(channels for channels, _ in heads.values()), kernel_initializer="zeros"
        )

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        stacked = self.output_layer(self.trunk(images, training=training)[0])
        maps = tf.split(stacked, [channels for channels, _ in self._heads.values()], axis=-1)
        scales = [scale for _, scale in self._heads.values()]
        return {
            name: values * scale
            for name, values, scale in zip(self._heads, maps, scales, strict=True)
        }
