"""A small decoder-only transformer."""

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.language_model.text import VOCABULARY_SIZE


@gin.configurable(denylist=["context"])
class Transformer(keras.Model):
    """Takes up to `context` tokens, and returns each position's logits for the next one."""

    def __init__(
        self, context: int, width: int = 96, depth: int = 3, heads: int = 4, dropout: float = 0.0
    ) -> None:
        super().__init__()
        sizes = {"width": width, "depth": depth, "heads": heads}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1 or (name == "heads" and width % (2 * size)):
                raise controller.ConfigError(
                    "The Transformer's sizes must be whole numbers of at least 1, and its width a "
                    "multiple of twice its heads.",
                    setting=f"Transformer.{name}",
                )
        self.context = context
        self.embedding = keras.layers.Embedding(VOCABULARY_SIZE, width)
        self.blocks = [Block(width, heads, dropout) for _ in range(depth)]
        self.norm = keras.layers.RMSNormalization()
        self.head = keras.layers.Dense(VOCABULARY_SIZE)

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        states = self.embedding(tf.cast(tokens, tf.int32))
        for block in self.blocks:
            states = block(states, training=training)
        return self.head(self.norm(states))


class Block(keras.layers.Layer):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        layers = keras.layers
        self._width, self._heads = width, heads
        self.attention_norm, self.mlp_norm = layers.RMSNormalization(), layers.RMSNormalization()
        self.projections = [layers.Dense(width, use_bias=False) for _ in range(3)]
        self.mix = layers.Dense(width, use_bias=False, kernel_initializer="zeros")
        self.widen = layers.Dense(3 * width, "relu")
        self.narrow = layers.Dense(width, kernel_initializer="zeros")
        self.dropout = layers.Dropout(dropout)

    def call(self, states: tf.Tensor, training: bool = False) -> tf.Tensor:
        states += self.dropout(self._attend(self.attention_norm(states)), training=training)
        return states + self.dropout(
            self.narrow(self.widen(self.mlp_norm(states))), training=training
        )

    def _attend(self, states: tf.Tensor) -> tf.Tensor:
        length, size = tf.shape(states)[1], self._width // self._heads
        queries, keys, values = (
            tf.transpose(tf.reshape(each(states), [-1, length, self._heads, size]), [0, 2, 1, 3])
            for each in self.projections
        )
        scores = tf.matmul(_rotated(queries) * size**-0.5, _rotated(keys), transpose_b=True)
        is_past = tf.range(length)[:, None] >= tf.range(length)
        weights = tf.nn.softmax(scores + tf.cast(tf.where(is_past, 0.0, -1e4), scores.dtype))
        mixed = tf.transpose(tf.matmul(weights, values), [0, 2, 1, 3])
        return self.mix(tf.reshape(mixed, [-1, length, self._width]))


def _rotated(vectors: tf.Tensor) -> tf.Tensor:
    """Rotary position embedding: a product of two then depends on how far apart they are."""
    half = vectors.shape[-1] // 2
    positions = tf.range(tf.shape(vectors)[-2], dtype=tf.float32)[:, None]
    angles = positions * (1000.0 ** -np.linspace(0, 1, half)).astype(np.float32)
    cosines, sines = (tf.cast(each(angles), vectors.dtype) for each in (tf.cos, tf.sin))
    first, second = tf.split(vectors, 2, axis=-1)
    return tf.concat([first * cosines - second * sines, first * sines + second * cosines], axis=-1)
