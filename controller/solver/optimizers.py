"""Optimizers from the same Keras as the model."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
import tf_keras

NAMES = ("adam", "sgd")
_MOMENTUM = 0.9


def build(name: str, schedule: Callable[[tf.Tensor], tf.Tensor], model: Any) -> Any:
    is_keras3 = isinstance(model, keras.layers.Layer)
    # tf_keras's legacy optimizers use fused kernels, and its newer ones compile with XLA unasked.
    library = keras.optimizers if is_keras3 else tf_keras.optimizers.legacy
    rate = (_Keras3Schedule if is_keras3 else _TfKerasSchedule)(schedule)
    return library.Adam(rate) if name == "adam" else library.SGD(rate, momentum=_MOMENTUM)


class _Delegating:
    def __init__(self, schedule: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self._schedule = schedule

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule(step)


class _Keras3Schedule(_Delegating, keras.optimizers.schedules.LearningRateSchedule):
    pass


class _TfKerasSchedule(_Delegating, tf_keras.optimizers.schedules.LearningRateSchedule):
    pass
