"""Holds the uses of either Keras's private API that exports alone need."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import keras
import tensorflow as tf
import tf_keras

from controller.types import Layer, Model, Nest

_Context = contextlib.AbstractContextManager[None]

_SHORT_FLOATS = (tf.float16, tf.bfloat16)


def is_mixed(layer: Layer) -> bool:
    """Returns whether a layer keeps its weights in float32, and computes in 16 bits."""
    return layer.dtype_policy.name.startswith("mixed_")


@contextlib.contextmanager
def computing_in_float32(layers: Iterable[Layer]) -> Iterator[None]:
    """Has the layers of mixed precision compute in float32, for a block."""
    with contextlib.ExitStack() as patches:
        for layer in filter(is_mixed, layers):
            patches.enter_context(_with_attributes(layer, _attributes_for_float32(layer)))
        yield


def calling_instead(model: Model, call: Callable[..., Nest]) -> _Context:
    """Returns a context in which `call` stands in for the `call` method of this one model."""
    return _with_attributes(model, {"call": call})


def without_cudnn(layer: Layer) -> _Context:
    """Returns a context in which a recurrent layer of Keras 3 uses ops that a CPU has too."""
    return _with_attributes(layer, {"use_cudnn": False})


def _attributes_for_float32(layer: Layer) -> dict[str, object]:
    # A Normalization, for one, has cast its statistics to the type that it computes in.
    attributes: dict[str, object] = {
        name: tf.cast(value, tf.float32)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor)
        and not tf.is_symbolic_tensor(value)
        and value.dtype in _SHORT_FLOATS
    }
    if isinstance(layer, keras.layers.Layer):
        return attributes | {"_dtype_policy": keras.DTypePolicy("float32")}
    policy = tf_keras.mixed_precision.Policy("float32")
    return attributes | {"_dtype_policy": policy, "_compute_dtype_object": tf.float32}


@contextlib.contextmanager
def _with_attributes(layer: Layer, values: dict[str, object]) -> Iterator[None]:
    """Sets attributes past Keras's tracking, and afterwards puts back those alone."""
    attributes = vars(layer)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
