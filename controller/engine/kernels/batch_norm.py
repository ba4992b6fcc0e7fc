"""Traces Keras 3's BatchNormalization as one fused op, in place of some fifty with its gradient.

tf_keras fuses its own.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import tensorflow as tf

from controller.compat import keras_private
from controller.types import Layer

_MIN_EPSILON = 1.001e-5  # oneDNN and cuDNN take no smaller one.


def fusing() -> contextlib.AbstractContextManager[object]:
    """Returns a context within which each layer that suits the fused op is traced as that."""
    return keras_private.wrapping_batch_norm(_fused_if_it_suits)


def _fused_if_it_suits(usual_call: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @functools.wraps(usual_call)
    def call(
        self: Layer,
        inputs: tf.Tensor,
        training: bool | None = None,
        mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        if mask is not None or tf.is_tensor(training) or not _suits(self, inputs):
            return usual_call(self, inputs, training=training, mask=mask)
        images = _as_images(tf.cast(inputs, tf.float32))
        is_training = bool(training and self.trainable)
        outputs = _normalize(self, images, is_training=is_training)
        if inputs.shape.rank == 3:
            outputs = tf.squeeze(outputs, axis=1)
        return tf.cast(outputs, self.compute_dtype)

    return call


def _suits(layer: Layer, inputs: object) -> bool:
    """Returns whether it is a plain layer, on a traced batch of sequences or of images."""
    if not tf.is_symbolic_tensor(inputs) or not keras_private.is_plain_batch_norm(layer):
        return False
    assert isinstance(inputs, tf.Tensor)
    rank = inputs.shape.rank
    if rank not in (3, 4) or layer.axis not in (-1, rank - 1) or inputs.shape[-1] is None:
        return False
    if not isinstance(layer.momentum, float):  # The op cannot follow a variable.
        return False
    is_float32 = layer.variable_dtype == "float32" and inputs.dtype != tf.float64
    # The op divides by one less than the number of values, so there must always be two.
    has_several_places = (inputs.shape[1:-1].num_elements() or 0) > 1
    return is_float32 and has_several_places and layer.epsilon >= _MIN_EPSILON


def _as_images(inputs: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(inputs, axis=1) if inputs.shape.rank == 3 else inputs


def _normalize(layer: Layer, images: tf.Tensor, *, is_training: bool) -> tf.Tensor:
    """Normalizes a batch as the layer would, and in training updates its moving statistics."""
    channels = images.shape[-1]
    fused_op = functools.partial(
        tf.raw_ops.FusedBatchNormV3,
        x=images,
        scale=layer.gamma.value if layer.scale else tf.ones([channels]),
        offset=layer.beta.value if layer.center else tf.zeros([channels]),
        mean=layer.moving_mean.value,
        epsilon=layer.epsilon,
        is_training=is_training,
    )
    if not is_training:
        return fused_op(variance=layer.moving_variance.value).y
    # The op averages the unbiased variance, and Keras the biased one. So the moving variance is
    # scaled up for the op, and its result is scaled down again.
    correction = _bessel_correction(images)
    result = fused_op(
        variance=layer.moving_variance.value * correction,
        exponential_avg_factor=1 - layer.momentum,
    )
    layer.moving_mean.value.assign(result.batch_mean, read_value=False)
    layer.moving_variance.value.assign(result.batch_variance / correction, read_value=False)
    return result.y


def _bessel_correction(images: tf.Tensor) -> tf.Tensor:
    """Returns n / (n - 1), where each channel has n values."""
    if images.shape[0] is not None:
        count = math.prod(images.shape[:-1])
        return tf.constant(count / (count - 1))
    count = tf.cast(tf.size(images, tf.int64), tf.float32) / images.shape[-1]
    return count / (count - 1)
