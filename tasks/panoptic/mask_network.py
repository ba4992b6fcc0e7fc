"""A mask transformer: slots cluster the pixels, and each then names its cluster's class."""

import keras
import tensorflow as tf

from tasks.panoptic.labels import flat_pixels
from tasks.panoptic.networks import EncoderDecoder

_HEADS = 4
_SHARPNESS = 4.0  # A pixel's features have length 1, which alone would make for soft masks.


class MaskTransformer(keras.Model):
    """Predicts a mask and a class for each slot, and a class and features for each pixel."""

    def __init__(
        self, trunk: EncoderDecoder, classes: int, slots: int, width: int, layers: int
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.slots = self.add_weight(
            shape=(slots, width), initializer=keras.initializers.RandomNormal(stddev=1)
        )
        self.tokens = keras.layers.Dense(width)
        self.blocks = [ClusterBlock(width) for _ in range(layers)]
        self.semantic_head = keras.layers.Dense(classes)
        self.pixel_head = keras.layers.Dense(width // 2)
        self.mask_head = keras.layers.Dense(width // 2)
        self.class_head = keras.Sequential(
            [keras.layers.Dense(width, "relu"), keras.layers.Dense(classes + 1)]
        )

    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        levels = self.trunk(images, training=training)
        fine = levels[0]
        coarse = levels[min(2, len(levels) - 1)]
        tokens = self.tokens(flat_pixels(coarse))
        slots = tf.repeat(tf.cast(self.slots, tokens.dtype)[None], tf.shape(images)[0], axis=0)
        for block in self.blocks:
            slots = block(slots, tokens)
        features = tf.math.l2_normalize(tf.cast(self.pixel_head(fine), tf.float32), axis=-1)
        keys = tf.cast(self.mask_head(slots), tf.float32)
        mask_logits = tf.einsum("bhwd,bnd->bhwn", features, keys * _SHARPNESS)
        contents = _cluster_means(tf.stop_gradient(flat_pixels(mask_logits)), flat_pixels(fine))
        return {
            "semantic": self.semantic_head(fine),
            "features": features,
            "mask_logits": mask_logits,
            "class_logits": self.class_head(tf.concat([slots, contents], axis=-1)),
        }


class ClusterBlock(keras.layers.Layer):
    """Cross-attention in which the slots compete for each token, then the usual two sublayers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = keras.layers.Dense(width)
        self.value = keras.layers.Dense(width)
        self.attention = keras.layers.MultiHeadAttention(_HEADS, width // _HEADS)
        self.mlp = keras.Sequential(
            [keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width)]
        )
        self.norms = [keras.layers.LayerNormalization() for _ in range(3)]

    def call(self, slots: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(tokens, self.query(slots), transpose_b=True) / slots.shape[-1] ** 0.5
        slots = self.norms[0](slots + self.value(_cluster_means(logits, tokens)))
        slots = self.norms[1](slots + self.attention(slots, slots))
        return self.norms[2](slots + self.mlp(slots))


def _cluster_means(logits: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns each slot's mean of `values`, which the slots share out by a softmax of `logits`."""
    shares = tf.cast(tf.nn.softmax(logits), values.dtype)
    sums = tf.matmul(shares, values, transpose_a=True)
    sizes = tf.reduce_sum(shares, axis=1)[..., None]
    return sums / (sizes + 1)
