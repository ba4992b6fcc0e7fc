"""Has an op that draws from a key for each of TensorFlow's random ops that keeps a state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_PHILOX = tf.random.Algorithm.PHILOX.value
_BOX_SETTINGS = (
    "aspect_ratio_range",
    "area_range",
    "max_attempts",
    "use_image_if_no_bounding_boxes",
)


@dataclasses.dataclass(frozen=True)
class Draw:
    """Says which random numbers an op gets. Any two that differ are independent.

    Attributes:
      key: One unsigned 64-bit integer, in a vector.
      number: Tells apart the draws from one key.
    """

    key: tf.Tensor
    number: int = 0

    @property
    def arguments(self) -> dict[str, tf.Tensor | int]:
        """What most stateless ops take. They count up in the counter's first half."""
        counter = tf.constant([0, self.number], tf.uint64)
        return {"key": self.key, "counter": counter, "alg": _PHILOX}

    def integers(self, count: int, dtype: tf.DType = tf.int64) -> tf.Tensor:
        """Returns random integers of the whole range, as a seed or a generator's state."""
        shape = tf.constant([count])
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=shape, dtype=dtype, **self.arguments
        )


def as_key(number: tf.Tensor) -> tf.Tensor:
    """Returns the key that a random integer stands for."""
    return tf.cast(tf.reshape(number, [1]), tf.uint64)


def derived_key(key: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Returns a key for one pass of a loop, or for one element of a dataset in a function."""
    counter = tf.cast(tf.stack([tf.cast(index, tf.int64), -1]), tf.uint64)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[1], key=key, counter=counter, alg=_PHILOX, dtype=tf.uint64
    )


def _of_shape(op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda draw, shape, dtype, **_: op(shape=shape, dtype=dtype, **draw.arguments)


def _integers(
    draw: Draw, shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor, **_: object
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformIntV2(
        shape=shape, minval=minval, maxval=maxval, **draw.arguments
    )


def _shuffled(draw: Draw, value: tf.Tensor, **_: object) -> tf.Tensor:
    return tf.raw_ops.StatelessShuffle(value=value, **draw.arguments)


def _categorical(
    draw: Draw,
    logits: tf.Tensor,
    num_samples: tf.Tensor,
    output_dtype: tf.DType | None = None,
    **_: object,
) -> tf.Tensor:
    return tf.raw_ops.StatelessMultinomial(
        logits=logits,
        num_samples=num_samples,
        seed=draw.integers(2),
        output_dtype=output_dtype or tf.int64,
    )


def _gamma(draw: Draw, shape: tf.Tensor, alpha: tf.Tensor, **_: object) -> tf.Tensor:
    whole_shape = _samples_of(alpha, shape)
    return tf.raw_ops.StatelessRandomGammaV2(shape=whole_shape, seed=draw.integers(2), alpha=alpha)


def _poisson(
    draw: Draw, shape: tf.Tensor, rate: tf.Tensor, dtype: tf.DType = tf.int64, **_: object
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomPoisson(
        shape=_samples_of(rate, shape), seed=draw.integers(2), lam=rate, dtype=dtype
    )


def _samples_of(parameters: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns the shape of `shape` samples for each of a distribution's parameters."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameters)], axis=0)


def _box(
    draw: Draw,
    image_size: tf.Tensor,
    bounding_boxes: tf.Tensor,
    min_object_covered: tf.Tensor,
    **settings: object,
) -> Sequence[tf.Tensor]:
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=image_size,
        bounding_boxes=bounding_boxes,
        min_object_covered=min_object_covered,
        seed=draw.integers(2),
        **{name: settings[name] for name in _BOX_SETTINGS if name in settings},
    )


# Each takes a Draw, and then the stateful op's inputs and attributes by their names.
EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "Multinomial": _categorical,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _shuffled,
    "RandomStandardNormal": _of_shape(tf.raw_ops.StatelessRandomNormalV2),
    "RandomUniform": _of_shape(tf.raw_ops.StatelessRandomUniformV2),
    "RandomUniformInt": _integers,
    "SampleDistortedBoundingBoxV2": _box,
    "TruncatedNormal": _of_shape(tf.raw_ops.StatelessTruncatedNormalV2),
}
