"""A small decoder-only transformer."""

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.language_model.text import VOCABULARY_SIZE

_MASKED = -1e4  # Added to an attention score, it makes the weight 0.


@gin.configurable(denylist=["context"])
class Transformer(keras.Model):
    """Takes up to `context` tokens, and returns each position's logits for the next one."""

    def __init__(
        self, context: int, width: int = 96, depth: int = 3, heads: int = 4, dropout: float = 0.0
    ) -> None:
        super().__init__()
        _require_sizes(width=width, depth=depth, heads=heads)
        self.context = context
        self._arguments = {"width": width, "depth": depth, "heads": heads, "dropout": dropout}
        self.embedding = keras.layers.Embedding(VOCABULARY_SIZE, width)
        self.blocks = [Block(width, heads, dropout) for _ in range(depth)]
        self.norm = keras.layers.RMSNormalization()
        self.head = keras.layers.Dense(VOCABULARY_SIZE)

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        states = self.embedding(tf.cast(tokens, tf.int32))
        for block in self.blocks:
            states = block(states, training=training)
        return self.head(self.norm(states))

    def get_config(self) -> dict[str, float]:
        return {"context": self.context, **self._arguments}

    def build_from_config(self, config: object) -> None:
        """Makes the weights, for a `.keras` file to be loaded into."""
        self(tf.zeros([1, self.context], tf.int32))


class Block(keras.layers.Layer):
    """Causal self-attention and then an MLP, each of which adds to the states."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        layers = keras.layers
        self._width = width
        self._heads = heads
        self.attention_norm = layers.RMSNormalization()
        self.mlp_norm = layers.RMSNormalization()
        self.projections = [layers.Dense(width, use_bias=False) for _ in range(3)]
        self.mix = layers.Dense(width, use_bias=False, kernel_initializer="zeros")
        self.widen = layers.Dense(3 * width, "relu")
        self.narrow = layers.Dense(width, kernel_initializer="zeros")
        self.dropout = layers.Dropout(dropout)

    def call(self, states: tf.Tensor, training: bool = False) -> tf.Tensor:
        attended = self._attend(self.attention_norm(states))
        states += self.dropout(attended, training=training)
        transformed = self.narrow(self.widen(self.mlp_norm(states)))
        return states + self.dropout(transformed, training=training)

    def _attend(self, states: tf.Tensor) -> tf.Tensor:
        length = tf.shape(states)[1]
        head_size = self._width // self._heads

        def split_heads(vectors: tf.Tensor) -> tf.Tensor:
            """Turns [batch, length, width] into [batch, heads, length, head_size]."""
            by_head = tf.reshape(vectors, [-1, length, self._heads, head_size])
            return tf.transpose(by_head, [0, 2, 1, 3])

        queries, keys, values = (split_heads(project(states)) for project in self.projections)
        scores = tf.matmul(_rotated(queries) * head_size**-0.5, _rotated(keys), transpose_b=True)
        is_visible = tf.range(length)[:, None] >= tf.range(length)
        mask = tf.cast(tf.where(is_visible, 0.0, _MASKED), scores.dtype)
        weights = tf.nn.softmax(scores + mask)
        mixed = tf.transpose(tf.matmul(weights, values), [0, 2, 1, 3])
        return self.mix(tf.reshape(mixed, [-1, length, self._width]))


def _rotated(vectors: tf.Tensor) -> tf.Tensor:
    """Applies rotary position embedding, so that a product of two depends on their distance."""
    half = vectors.shape[-1] // 2
    positions = tf.range(tf.shape(vectors)[-2], dtype=tf.float32)[:, None]
    frequencies = (1000.0 ** -np.linspace(0, 1, half)).astype(np.float32)
    angles = positions * frequencies
    cosines = tf.cast(tf.cos(angles), vectors.dtype)
    sines = tf.cast(tf.sin(angles), vectors.dtype)
    first, second = tf.split(vectors, 2, axis=-1)
    return tf.concat([first * cosines - second * sines, first * sines + second * cosines], axis=-1)


def _require_sizes(*, width: int, depth: int, heads: int) -> None:
    for name, size in {"width": width, "depth": depth, "heads": heads}.items():
        is_valid = isinstance(size, int) and size >= 1
        if is_valid and name == "heads":
            is_valid = width % (2 * heads) == 0  # Each head's vector is rotated in pairs.
        if not is_valid:
            raise controller.ConfigError(
                "The Transformer's sizes must be whole numbers of at least 1, and its width a "
                "multiple of twice its heads.",
                setting=f"Transformer.{name}",
            )
