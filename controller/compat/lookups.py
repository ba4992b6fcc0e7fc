"""Checks the ids in a step's look-ups. TensorFlow refuses a bad one, and XLA takes the nearest."""

import re
from typing import Any

import tensorflow as tf

from controller.compat import graphs

_CHECKED = re.compile("ResourceGather$|GatherV2|GatherNd|ResourceScatter(?!Nd)|UnsortedSegment")
_OF_TABLES = re.compile("ResourceGather|Scatter|Segment")


def ids_are_in_range() -> tf.Tensor:
    """For the look-ups so far in the function that is being traced, and none that it calls."""
    graph = tf.compat.v1.get_default_graph()
    checks = [_is_in_range(op) for op in graph.get_operations() if _CHECKED.match(op.type)]
    return tf.reduce_all(checks) if checks else tf.constant(True)


def unchecked_in(function: Any) -> set[str]:
    """The types of look-up in a concrete function whose bad ids could pass unnoticed."""
    own, called = graphs.own_and_called_ops(function)
    if not any(map(_OF_TABLES.search, own | called)):
        return set()
    unchecked = {op for op in own if not _CHECKED.match(op)} | called
    return {op for op in unchecked if _OF_TABLES.search(op) or _CHECKED.match(op)}


def _is_in_range(op: tf.Operation) -> tf.Tensor:
    table, ids = op.inputs[0], tf.cast(op.inputs[1], tf.int64)
    if op.type.startswith("UnsortedSegment"):  # Which leaves out negative ids on purpose.
        return tf.reduce_all(ids < tf.cast(op.inputs[2], tf.int64))
    if table.dtype == tf.resource:
        sizes = tf.raw_ops.VariableShape(input=table, out_type=tf.int64)
        size = sizes[op.get_attr("batch_dims") if op.type == "ResourceGather" else 0]
    else:
        sizes = tf.shape(table, tf.int64)
        size = sizes[op.inputs[2]] if op.type == "GatherV2" else sizes[: tf.shape(ids)[-1]]
    return tf.reduce_all((ids >= 0) & (ids < size))
