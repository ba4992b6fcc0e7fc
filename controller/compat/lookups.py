"""Checks the ids in a step's look-ups. TensorFlow refuses a bad one, and XLA takes the nearest."""

import re
from typing import Any

import tensorflow as tf

from controller.compat import graphs

_CHECKED = re.compile("ResourceGather$|GatherV2|GatherNd|ResourceScatter(?!Nd)|UnsortedSegment")
_LOOK_UP = re.compile("ResourceGather|^Gather|Scatter|Segment")


def ids_are_in_range(*results: tf.Tensor) -> tf.Tensor:
    """For the look-ups so far in the function that is being traced, and none that it calls.

    TensorFlow does not run one that reaches neither `results` nor a variable, so that is left out.
    """
    ops = tf.compat.v1.get_default_graph().get_operations()
    if not (look_ups := [op for op in ops if _CHECKED.match(op.type)]):
        return tf.constant(True)
    needed = {each.op for each in results}
    for op in reversed(ops):  # Each comes after its inputs.
        if op in needed or (op.op_def.is_stateful and not op.type.startswith(graphs.READING_OPS)):
            needed.update([op, *op.control_inputs, *(each.op for each in op.inputs)])
    return tf.reduce_all([True, *(_is_in_range(op) for op in look_ups if op in needed)])


def unchecked_in(function: Any) -> set[str]:
    """The types of look-up in a concrete function whose bad ids could pass unnoticed."""
    own, called = graphs.own_and_called_ops(function)
    unchecked = {op for op in own if _LOOK_UP.search(op) and not _CHECKED.match(op)}
    if any(map(_LOOK_UP.search, called)):
        for nodes in graphs.nodes_by_function(function)[1:]:
            look_ups = (node for node in nodes.values() if _LOOK_UP.search(node.op))
            unchecked |= {node.op for node in look_ups if not _has_constant_ids(node, nodes)}
    return unchecked


def _has_constant_ids(node: Any, nodes: graphs.Nodes) -> bool:
    """As where `tensordot` picks dimensions from a shape."""
    ids = nodes.get(graphs.source_of(node, 1)) if node.op == "GatherV2" else None
    return ids is not None and ids.op == "Const"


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
