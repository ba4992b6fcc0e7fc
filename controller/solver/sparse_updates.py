"""Quicker ways to the same result, where a stock optimizer is slow on an embedding's gradient."""

import functools
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_private
from controller.solver.gradients import Pairs


def apply_gradients(optimizer: Any, pairs: Pairs) -> None:
    is_alone = tf.distribute.get_strategy().num_replicas_in_sync == 1
    if is_alone and type(optimizer) is keras.optimizers.Adagrad:
        update = functools.partial(_adagrad_on_rows, optimizer, optimizer.update_step)
        vars(optimizer)["update_step"] = update
        try:
            optimizer.apply_gradients(pairs)
        finally:
            del vars(optimizer)["update_step"]
        return
    if is_alone and type(optimizer) is tf_keras.optimizers.legacy.Adam and not _clips(optimizer):
        # It moves every row anyway, and has a fused kernel only for a dense gradient.
        pairs = [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
    optimizer.apply_gradients(pairs)


def _clips(legacy: Any) -> bool:
    """Which it does before it adds up a row's repeats."""
    limits = legacy.clipvalue, legacy.clipnorm, legacy.global_clipnorm
    return any(limits) or bool(legacy.gradient_transformers)


def _adagrad_on_rows(
    optimizer: Any, usual_update: Any, gradient: Any, variable: tf.Variable, learning_rate: Any
) -> None:
    """Keras takes the root of the whole table's accumulator, and then uses a few rows of it."""
    if not (isinstance(gradient, tf.IndexedSlices) and optimizer.epsilon > 0):
        usual_update(gradient, variable, learning_rate)
        return
    accumulator, rows = keras_private.adagrad_slot(optimizer, variable), gradient.indices
    values = tf.cast(gradient.values, variable.dtype)
    accumulator.scatter_add(tf.IndexedSlices(tf.square(values), rows))
    root = tf.sqrt(tf.gather(accumulator, rows) + optimizer.epsilon)
    variable.scatter_sub(tf.IndexedSlices(tf.cast(learning_rate, root.dtype) * values / root, rows))
