"""Holds the uses of either Keras's private API that exports alone need."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import adapted
from controller.compat.keras_private import with_attributes
from controller.types import Layer, Model, Nest

_Context = contextlib.AbstractContextManager[None]

_SHORT_FLOATS = (tf.float16, tf.bfloat16)
_NORMALIZATIONS = (keras.layers.Normalization, tf_keras.layers.Normalization)


def is_mixed(layer: Layer) -> bool:
    """Returns whether a layer keeps its weights in float32, and computes in 16 bits."""
    return layer.dtype_policy.name.startswith("mixed_")


@contextlib.contextmanager
def computing_in_float32(layers: Iterable[Layer]) -> Iterator[None]:
    """Has the layers of mixed precision compute in float32, for a block."""
    with contextlib.ExitStack() as patches:
        for layer in filter(is_mixed, layers):
            patches.enter_context(with_attributes(layer, _attributes_for_float32(layer)))
        yield


def calling_instead(model: Model, call: Callable[..., Nest]) -> _Context:
    """Returns a context in which `call` stands in for the `call` method of this one model."""
    return with_attributes(model, {"call": call})


def without_cudnn(layer: Layer) -> _Context:
    """Returns a context in which a recurrent layer of Keras 3 uses ops that a CPU has too."""
    return with_attributes(layer, {"use_cudnn": False})


def give_logits_like(original: Nest, probabilities: Nest) -> None:
    """Gives `probabilities` logits of their own, if `original` is a traced softmax of Keras's.

    A cross-entropy uses those. Without them it would clip each probability at Keras's epsilon.
    """
    if not (hasattr(original, "_keras_logits") and tf.is_symbolic_tensor(original)):
        return
    if original.op.type == "Softmax":
        epsilon = tf.constant(keras.config.epsilon(), probabilities.dtype)
        positive = tf.where(probabilities == 0, epsilon, probabilities)
        probabilities._keras_logits = tf.math.log(positive)


def _attributes_for_float32(layer: Layer) -> dict[str, object]:
    # A layer may have cast its constants to the type that it computes in.
    attributes: dict[str, object] = {
        name: tf.cast(value, tf.float32)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor)
        and not tf.is_symbolic_tensor(value)
        and value.dtype in _SHORT_FLOATS
    }
    if isinstance(layer, _NORMALIZATIONS) and layer.built:
        attributes |= _unrounded_statistics(layer)
    if isinstance(layer, keras.layers.Layer):
        return attributes | {"_dtype_policy": keras.DTypePolicy("float32")}
    policy = tf_keras.mixed_precision.Policy("float32")
    return attributes | {"_dtype_policy": policy, "_compute_dtype_object": tf.float32}


def _unrounded_statistics(layer: Layer) -> dict[str, tf.Tensor]:
    """Returns the `mean` and `variance` that a Normalization would have in float32."""
    shape = layer.mean.shape
    shape_of_kept_axes = [shape[axis] for axis in layer._keep_axis]
    statistics = {}
    for name, value in adapted.state_of(layer).items():
        array = np.asarray(value, np.float32)
        if array.size != shape.num_elements():
            array = array * np.ones(shape_of_kept_axes, np.float32)
        statistics[name] = tf.reshape(array, shape)
    return statistics
