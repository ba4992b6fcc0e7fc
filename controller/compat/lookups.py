"""Checks the ids in a step's look-ups.

On a CPU, TensorFlow refuses one that is out of range. XLA takes the nearest row, and a GPU zeros.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from controller.compat import graphs
from controller.types import ConcreteFunction, Nest

_CHECKED = re.compile("ResourceGather$|GatherV2|GatherNd|ResourceScatter(?!Nd)|UnsortedSegment")
_LOOK_UP = re.compile("ResourceGather|^Gather|Scatter|Segment")
_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
_CHECKED_WITH_LABELS = re.compile(f"{_CHECKED.pattern}|{_CROSS_ENTROPY}")


class _Check(NamedTuple):
    """An op's ids, the number that they must be below, and which of them are in range."""

    ids: tf.Tensor
    limit: tf.Tensor
    is_valid: tf.Tensor


def ids_are_in_range(*results: tf.Tensor) -> tf.Tensor:
    """Returns whether all ids are valid, in the look-ups so far of the function being traced.

    It leaves out the functions that this one calls. It also leaves out a look-up that reaches
    neither `results` nor a variable, since TensorFlow does not run that.
    """
    look_ups = _ops_in_use(_CHECKED, results)
    if not look_ups:
        return tf.constant(True)
    in_range = [tf.reduce_all(_check(op).is_valid) for op in look_ups]
    return tf.reduce_all([True, *in_range])


def refuse_out_of_range(results: Nest) -> None:
    """Has the function being traced raise for a bad id or label on any device, as a CPU does.

    It covers the same ops as `ids_are_in_range`. A GPU waits for the host at each of them.
    """
    tensors = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(results)))
    for op in _ops_in_use(_CHECKED_WITH_LABELS, tensors):
        if op.inputs[1].op.type != "Const":
            _assert_in_range(op)


def unchecked_in(function: ConcreteFunction) -> set[str]:
    """Returns the types of look-up in a function whose bad ids could pass unnoticed."""
    own, called = graphs.own_and_called_ops(function)
    unchecked = {op for op in own if _LOOK_UP.search(op) and not _CHECKED.match(op)}
    if any(_LOOK_UP.search(op) for op in called):
        for nodes in graphs.nodes_by_function(function)[1:]:
            look_ups = (node for node in nodes.values() if _LOOK_UP.search(node.op))
            unchecked |= {node.op for node in look_ups if not _has_constant_ids(node, nodes)}
    return unchecked


def _has_constant_ids(node: graphs.Node, nodes: graphs.Nodes) -> bool:
    """Returns whether it gathers fixed ids, as when `tensordot` picks dimensions from a shape."""
    if node.op != "GatherV2":
        return False
    ids = nodes.get(graphs.source_of(node, 1))
    return ids is not None and ids.op == "Const"


def _ops_in_use(kinds: re.Pattern[str], results: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """Returns the ops of these kinds that will run, in the function being traced."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    found = [op for op in ops if kinds.match(op.type)]
    if not found:
        return []
    needed = graphs.ops_that_run(ops, results)
    return [op for op in found if op in needed]


def _check(op: tf.Operation) -> _Check:
    """Compares the ids of a look-up, or the labels of a cross-entropy, with their limit."""
    table = op.inputs[0]
    ids = tf.cast(op.inputs[1], tf.int64)
    if op.type.startswith("UnsortedSegment"):  # These leave out negative ids on purpose.
        size = tf.cast(op.inputs[2], tf.int64)
        return _Check(ids, size, is_valid=ids < size)
    if table.dtype == tf.resource:
        sizes = tf.raw_ops.VariableShape(input=table, out_type=tf.int64)
        axis = op.get_attr("batch_dims") if op.type == "ResourceGather" else 0
        size = sizes[axis]
    elif op.type == _CROSS_ENTROPY:
        size = tf.shape(table, tf.int64)[-1]
    else:
        sizes = tf.shape(table, tf.int64)
        size = sizes[op.inputs[2]] if op.type == "GatherV2" else sizes[: tf.shape(ids)[-1]]
    return _Check(ids, size, is_valid=(ids >= 0) & (ids < size))


def _assert_in_range(op: tf.Operation) -> None:
    ids, limit, is_valid = _check(op)
    worst = tf.reduce_max(tf.where(is_valid, tf.constant(tf.int64.min, tf.int64), ids))
    is_worst = ~is_valid & tf.equal(ids, worst)
    its_limit = tf.reduce_max(limit * tf.cast(is_worst, tf.int64))
    # `tf_errors` reads these words.
    words = "A label is out of range" if op.type == _CROSS_ENTROPY else "An id is out of range"
    tf.raw_ops.Assert(condition=tf.reduce_all(is_valid), data=[words, worst, its_limit])
