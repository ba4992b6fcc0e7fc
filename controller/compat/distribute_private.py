"""Holds the uses of tf.distribute's private API that let the engine train a script's own model."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.distribute import values


@contextlib.contextmanager
def outside_any_scope() -> Iterator[None]:
    """Leaves any `strategy.scope()` that this thread is in, for a while."""
    graph = tf.compat.v1.get_default_graph()
    strategies = graph._distribution_strategy_stack
    creators = graph._variable_creator_stack
    if not strategies:
        yield
        return
    graph._distribution_strategy_stack = []
    graph._variable_creator_stack = []
    try:
        with tf.device(None):
            yield
    finally:
        graph._distribution_strategy_stack = strategies
        graph._variable_creator_stack = creators


def dataset_behind(distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset | None:
    """Returns the dataset of global batches that was distributed, or None if a function made it."""
    return getattr(distributed, "_original_dataset", None)


def pools_on_read(variable: tf.Variable) -> bool:
    """Returns whether each replica writes to its own copy, and a read pools them."""
    return type(variable) is values.SyncOnReadVariable


def pool_on_write(variable: tf.Variable) -> None:
    """Turns a variable that `pools_on_read` into a mirrored one. Its copies must be equal."""
    variable.__class__ = values.MirroredVariable


def pool_on_read(variable: tf.Variable) -> None:
    """Undoes `pool_on_write`. A TPU's variables are of another kind, and stay as they are."""
    if type(variable) is values.MirroredVariable:
        variable.__class__ = values.SyncOnReadVariable


def set_aggregation(variable: tf.Variable, aggregation: tf.VariableAggregation) -> None:
    """Changes how a mirrored variable pools the values that its replicas assign."""
    variable._aggregation = aggregation
