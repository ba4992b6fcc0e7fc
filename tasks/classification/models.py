"""Small image classifiers. Each takes pixels in [0, 1] and returns logits."""

from collections.abc import Sequence

import gin
import keras


@gin.configurable(denylist=["num_classes"])
def mlp(
    num_classes: int, hidden_units: Sequence[int] = (128,), dropout: float = 0.0
) -> keras.Model:
    """Returns a model with one dense layer for each of `hidden_units`."""
    layers = [keras.layers.Flatten()]
    for units in hidden_units:
        layers += [keras.layers.Dense(units, activation="relu"), *_dropout(dropout)]
    return keras.Sequential([*layers, keras.layers.Dense(num_classes)])


@gin.configurable(denylist=["num_classes"])
def cnn(
    num_classes: int,
    filters: Sequence[int] = (32, 64),
    hidden_units: int = 128,
    dropout: float = 0.0,
) -> keras.Model:
    """Returns a 3x3 convolution and a 2x2 max pool for each of `filters`, then a dense layer."""
    layers = []
    for count in filters:
        layers += [
            keras.layers.Conv2D(count, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(padding="same"),
        ]
    layers += [keras.layers.Flatten(), *_dropout(dropout)]
    layers += [keras.layers.Dense(hidden_units, activation="relu"), *_dropout(dropout)]
    return keras.Sequential([*layers, keras.layers.Dense(num_classes)])


def _dropout(rate: float) -> list[keras.layers.Layer]:
    return [keras.layers.Dropout(rate)] if rate else []
