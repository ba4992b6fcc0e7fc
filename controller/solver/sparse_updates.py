"""Quicker ways to the same result, where a stock optimizer is slow on an embedding's gradient."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf
import tf_keras

from controller.cluster import determinism
from controller.compat import optimizers_private
from controller.solver.gradients import Gradient, GradsAndVars
from controller.types import Optimizer


def apply_gradients(optimizer: Optimizer, pairs: GradsAndVars) -> None:
    """Does what `optimizer.apply_gradients(pairs)` does, by a quicker way if there is one."""
    is_one_replica = tf.distribute.get_strategy().num_replicas_in_sync == 1
    if is_one_replica and type(optimizer) is keras.optimizers.Adagrad:
        _apply_adagrad(optimizer, pairs)
        return
    is_legacy_adam = type(optimizer) is tf_keras.optimizers.legacy.Adam
    if is_one_replica and is_legacy_adam and not _clips(optimizer):
        # It moves every row anyway, and has a fused kernel only for a dense gradient.
        pairs = [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
    optimizer.apply_gradients(pairs)


def _clips(optimizer: Optimizer) -> bool:
    """Returns whether a legacy optimizer clips, which it does before it sums a row's repeats."""
    limits = (optimizer.clipvalue, optimizer.clipnorm, optimizer.global_clipnorm)
    return any(limits) or bool(optimizer.gradient_transformers)


def _apply_adagrad(optimizer: Optimizer, pairs: GradsAndVars) -> None:
    update = functools.partial(_adagrad_on_rows, optimizer, optimizer.update_step)
    vars(optimizer)["update_step"] = update
    try:
        optimizer.apply_gradients(pairs)
    finally:
        del vars(optimizer)["update_step"]


def _adagrad_on_rows(
    optimizer: Optimizer,
    usual_update: Callable[..., None],
    gradient: Gradient,
    variable: tf.Variable,
    learning_rate: tf.Tensor,
) -> None:
    """Updates only the rows that were looked up.

    Keras takes the root of the whole table's accumulator, and then uses a few rows of it.
    """
    if not (isinstance(gradient, tf.IndexedSlices) and optimizer.epsilon > 0):
        usual_update(gradient, variable, learning_rate)
        return
    accumulator = optimizers_private.adagrad_slot(optimizer, variable)
    rows = gradient.indices
    values = tf.cast(gradient.values, variable.dtype)
    if determinism.scatters_on_host():  # A pass over the whole table is quicker than that.
        size = variable.shape[0]
        accumulator.assign_add(tf.math.unsorted_segment_sum(tf.square(values), rows, size))
        sums = tf.math.unsorted_segment_sum(values, rows, size)
        roots = tf.sqrt(accumulator + optimizer.epsilon)
        variable.assign_sub(tf.cast(learning_rate, roots.dtype) * sums / roots)
        return
    accumulator.scatter_add(tf.IndexedSlices(tf.square(values), rows))
    root = tf.sqrt(tf.gather(accumulator, rows) + optimizer.epsilon)
    change = tf.cast(learning_rate, root.dtype) * values / root
    variable.scatter_sub(tf.IndexedSlices(change, rows))
