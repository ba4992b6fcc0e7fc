"""Models from an image to a vector."""

from collections.abc import Sequence

import gin
import keras

_SMALL_SIDE = 8  # Pooling a map this small would lose where its strokes are.


@gin.configurable(denylist=["shape"])
def conv_embedding(
    shape: Sequence[int], filters: Sequence[int] = (32, 64), radius: float = 3.0
) -> keras.Model:
    """Returns a 3x3 convolution for each of `filters`, flattened to a vector of norm `radius`."""
    layers = [keras.Input(shape)]
    side = min(shape[:2])
    for count in filters:
        layers.append(keras.layers.Conv2D(count, 3, padding="same", activation="relu"))
        if side > _SMALL_SIDE:
            layers.append(keras.layers.MaxPooling2D(padding="same"))
            side //= 2
    layers += [
        keras.layers.Flatten(),
        keras.layers.UnitNormalization(),
        keras.layers.Rescaling(radius),
    ]
    return keras.Sequential(layers)


@gin.configurable(denylist=["shape"])
def raw_pixels(shape: Sequence[int]) -> keras.Model:
    """Returns a model that only flattens, as a yardstick for those that learn."""
    return keras.Sequential([keras.Input(shape), keras.layers.Flatten()])
