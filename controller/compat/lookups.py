"""Checks the ids in a step's look-ups. TensorFlow refuses a bad one, and XLA takes the nearest."""

import re
from collections.abc import Sequence

import tensorflow as tf

from controller.compat import graphs
from controller.types import ConcreteFunction

_CHECKED = re.compile("ResourceGather$|GatherV2|GatherNd|ResourceScatter(?!Nd)|UnsortedSegment")
_LOOK_UP = re.compile("ResourceGather|^Gather|Scatter|Segment")


def ids_are_in_range(*results: tf.Tensor) -> tf.Tensor:
    """Returns whether all ids are valid, in the look-ups so far of the function being traced.

    It leaves out the functions that this one calls. It also leaves out a look-up that reaches
    neither `results` nor a variable, since TensorFlow does not run that.
    """
    ops = tf.compat.v1.get_default_graph().get_operations()
    look_ups = [op for op in ops if _CHECKED.match(op.type)]
    if not look_ups:
        return tf.constant(True)
    needed = _ops_that_run(ops, results)
    in_range = [_is_in_range(op) for op in look_ups if op in needed]
    return tf.reduce_all([True, *in_range])


def unchecked_in(function: ConcreteFunction) -> set[str]:
    """Returns the types of look-up in a function whose bad ids could pass unnoticed."""
    own, called = graphs.own_and_called_ops(function)
    unchecked = {op for op in own if _LOOK_UP.search(op) and not _CHECKED.match(op)}
    if any(_LOOK_UP.search(op) for op in called):
        for nodes in graphs.nodes_by_function(function)[1:]:
            look_ups = (node for node in nodes.values() if _LOOK_UP.search(node.op))
            unchecked |= {node.op for node in look_ups if not _has_constant_ids(node, nodes)}
    return unchecked


def _ops_that_run(ops: Sequence[tf.Operation], results: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """Returns those of a graph's ops that `results` or a side effect depends on."""
    needed = {result.op for result in results}
    for op in reversed(ops):  # In the graph's order, each op comes after its inputs.
        if op in needed or _has_side_effect(op):
            needed.add(op)
            needed.update(op.control_inputs)
            needed.update(tensor.op for tensor in op.inputs)
    return needed


def _has_side_effect(op: tf.Operation) -> bool:
    return op.op_def.is_stateful and not op.type.startswith(graphs.READING_OPS)


def _has_constant_ids(node: graphs.Node, nodes: graphs.Nodes) -> bool:
    """Returns whether it gathers fixed ids, as when `tensordot` picks dimensions from a shape."""
    if node.op != "GatherV2":
        return False
    ids = nodes.get(graphs.source_of(node, 1))
    return ids is not None and ids.op == "Const"


def _is_in_range(op: tf.Operation) -> tf.Tensor:
    table = op.inputs[0]
    ids = tf.cast(op.inputs[1], tf.int64)
    if op.type.startswith("UnsortedSegment"):  # These leave out negative ids on purpose.
        return tf.reduce_all(ids < tf.cast(op.inputs[2], tf.int64))
    if table.dtype == tf.resource:
        sizes = tf.raw_ops.VariableShape(input=table, out_type=tf.int64)
        axis = op.get_attr("batch_dims") if op.type == "ResourceGather" else 0
        size = sizes[axis]
    else:
        sizes = tf.shape(table, tf.int64)
        size = sizes[op.inputs[2]] if op.type == "GatherV2" else sizes[: tf.shape(ids)[-1]]
    return tf.reduce_all((ids >= 0) & (ids < size))
