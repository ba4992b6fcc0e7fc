"""An MLP that takes raw columns, beside a linear model of the same."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tasks.tabular.columns import known_values

_EMBEDDING_WIDTH = 8
_MAX_DEVIATIONS = 5.0  # A number that is further from its column's mean is clipped.


class Scale(keras.layers.Layer):
    """Standardises each column by its mean and deviation.

    Those are weights, so a checkpoint that is loaded brings its own.
    """

    def __init__(self, columns: np.ndarray) -> None:
        super().__init__(dtype="float32")
        frame = pd.DataFrame(columns)
        self.mean = self._constant(frame.mean().fillna(0))
        self.deviation = self._constant(frame.std().fillna(0).replace(0, 1))
        self.built = True

    def call(self, numbers: tf.Tensor) -> tf.Tensor:
        return (numbers - self.mean) / self.deviation

    def _constant(self, values: pd.Series) -> keras.Variable:
        start = keras.initializers.Constant(values.to_numpy(np.float32))
        return self.add_weight(shape=(len(values),), initializer=start, trainable=False)


class Words(keras.layers.Layer):
    """Embeds a string column. Values that training has only once stand for all unknown ones."""

    def __init__(self, column: np.ndarray) -> None:
        super().__init__()
        known = known_values(column) or [""]
        self.lookup = keras.layers.StringLookup()
        self.lookup.adapt(tf.constant(known))
        self.embedding = keras.layers.Embedding(self.lookup.vocabulary_size(), _EMBEDDING_WIDTH)

    def call(self, words: tf.Tensor) -> tf.Tensor:
        return self.embedding(self.lookup(tf.strings.strip(words)))


class TabularModel(keras.Model):
    """Takes raw columns, and returns "prediction", and for classes "probabilities" and "logits".

    Args:
      features, labels: The training rows, for their statistics and vocabularies.
    """

    def __init__(
        self,
        features: Mapping[str, np.ndarray],
        labels: np.ndarray,
        class_names: Sequence[str] | None,
        hidden_units: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__(autocast=False)
        self._strings = tuple(name for name, column in features.items() if column.dtype == object)
        self._numbers = tuple(name for name in features if name not in self._strings)
        self._class_names = tuple(class_names or ())
        if self._numbers:
            self.scale = Scale(np.stack([features[name] for name in self._numbers], axis=1))
        if not class_names:
            self.target_scale = Scale(labels[:, None])
        self.words = [Words(features[name]) for name in self._strings]
        num_outputs = len(self._class_names) or 1
        layers = []
        for units in hidden_units:
            layers += [keras.layers.Dense(units, "gelu"), keras.layers.Dropout(dropout)]
        self.hidden = keras.Sequential([*layers, keras.layers.Dense(num_outputs)])
        self.linear = keras.layers.Dense(num_outputs, kernel_initializer="zeros")

    def call(
        self, columns: Mapping[str, tf.Tensor], training: bool = False
    ) -> dict[str, tf.Tensor]:
        parts = [
            embed(columns[name]) for embed, name in zip(self.words, self._strings, strict=True)
        ]
        if self._numbers:
            numbers = tf.stack([columns[name] for name in self._numbers], axis=1)
            is_missing = tf.math.is_nan(numbers)
            scaled = tf.clip_by_value(self.scale(numbers), -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
            parts += [tf.where(is_missing, 0.0, scaled), is_missing]
        inputs = tf.concat([tf.cast(part, self.compute_dtype) for part in parts], axis=1)
        logits = tf.cast(self.linear(inputs) + self.hidden(inputs, training=training), tf.float32)
        if not self._class_names:
            scale = self.target_scale
            return {"prediction": (logits * scale.deviation + scale.mean)[:, 0]}
        return {
            "prediction": tf.gather(self._class_names, tf.argmax(logits, axis=1)),
            "probabilities": tf.nn.softmax(logits),
            "logits": logits,
        }
