"""Checks the ids in a step's look-ups.

On a CPU, TensorFlow refuses one that is out of range. XLA takes the nearest row, and a GPU zeros.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from controller.compat import calls_private, graphs
from controller.types import ConcreteFunction, Nest

_CHECKED = re.compile("ResourceGather$|GatherV2|GatherNd|ResourceScatter(?!Nd)|UnsortedSegment")
_LOOK_UP = re.compile("ResourceGather|^Gather|Scatter|Segment")
_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
# A CPU runs a step that has one of these without XLA, so only a GPU needs them checked.
_CHECKED_ON_GPU = re.compile(
    r"ResourceGatherNd|ScatterNd|ResourceScatterNd\w+|TensorScatter\w+"
    r"|SparseSegment(Sum|Mean|SqrtN)(WithNumSegments)?"
)
_BY_COORDINATES = re.compile("GatherNd|ScatterNd|TensorScatter")

# A fault is three numbers: its kind, the id or the label, and the limit that this must be below.
_NO_FAULT = np.zeros(3, np.int64)
_BAD_ID = 1
_BAD_LABEL = 2
# `tf_errors` reads these words.
_WORDS = {_BAD_ID: "An id is out of range", _BAD_LABEL: "A label is out of range"}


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
    look_ups = _ops_in_use(lambda op: _CHECKED.match(op.type), results)
    if not look_ups:
        return tf.constant(True)
    in_range = [tf.reduce_all(_check(op).is_valid) for op in look_ups]
    return tf.reduce_all([True, *in_range])


def all_ids_are_in_range(*results: tf.Tensor) -> tf.Tensor:
    """Works like `ids_are_in_range`, but for more kinds of op, and also in called functions.

    That is for a GPU, whose own kernels check nothing. Any gradients must have been taken already.
    """
    return _and_in_range(results, tf.constant(True))


def refuse_out_of_range(results: Nest) -> None:
    """Has the function being traced raise for a bad id or label on any device, as a CPU does.

    It covers the look-ups of `all_ids_are_in_range`. A GPU then waits for the host in each call.
    """
    tensors = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(results)))
    none = tf.constant(_NO_FAULT)
    fault = _first_fault(tensors, none)
    if fault is none:
        return
    kind, value, limit = tf.unstack(fault)
    for refused, words in _WORDS.items():
        tf.raw_ops.Assert(condition=tf.not_equal(kind, refused), data=[words, value, limit])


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


def _ops_in_use(
    is_wanted: Callable[[tf.Operation], object], results: Sequence[tf.Tensor]
) -> list[tf.Operation]:
    """Returns the wanted ops that will run, in the function being traced."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    found = list(filter(is_wanted, ops))
    if not found:
        return []
    needed = graphs.ops_that_run(ops, results)
    return [op for op in found if op in needed]


def _takes_ids(op: tf.Operation, *, or_labels: bool = False) -> bool:
    """Returns whether a CPU would check the ids of an op, or of one in a function that it calls."""
    if op.type == _CROSS_ENTROPY:
        return or_labels
    if _CHECKED.match(op.type) or _CHECKED_ON_GPU.fullmatch(op.type):
        return not _picks_dimensions(op) and not _ignores_bad_ids(op)
    inner = (each for graph in calls_private.callees_of(op) for each in graph.get_operations())
    return any(_takes_ids(each, or_labels=or_labels) for each in inner)


def _picks_dimensions(op: tf.Operation) -> bool:
    """Returns whether it gathers fixed places from a shape, as `tensordot` does."""
    is_of_a_shape = op.type == "GatherV2" and op.inputs[0].dtype == tf.int32
    return is_of_a_shape and op.inputs[1].op.type == "Const"


def _ignores_bad_ids(op: tf.Operation) -> bool:
    policy = op.node_def.attr.get("bad_indices_policy")
    return policy is not None and policy.s == b"IGNORE"


def _and_in_range(results: Sequence[tf.Tensor], so_far: tf.Tensor) -> tf.Tensor:
    """Returns whether `so_far` holds, and the ids of the function being traced are in range."""
    for op in _ops_in_use(_takes_ids, results):
        if calls_private.callees_of(op):
            so_far &= calls_private.add_output(op, _and_in_range, np.array(True))
        else:
            so_far &= tf.reduce_all(_check(op).is_valid)
    return so_far


def _first_fault(results: Sequence[tf.Tensor], so_far: tf.Tensor) -> tf.Tensor:
    """Returns the fault `so_far`, or else the first in the function being traced."""
    for op in _ops_in_use(functools.partial(_takes_ids, or_labels=True), results):
        if calls_private.callees_of(op):
            fault = calls_private.add_output(op, _first_fault, _NO_FAULT)
        else:
            fault = _fault_of(op)
        so_far = tf.where(tf.equal(so_far[0], _NO_FAULT[0]), fault, so_far)
    return so_far


def _fault_of(op: tf.Operation) -> tf.Tensor:
    """Returns the fault of the op's largest id or label that is out of range, or `_NO_FAULT`."""
    ids, limit, is_valid = _check(op)
    worst = tf.reduce_max(tf.where(is_valid, tf.constant(tf.int64.min, tf.int64), ids))
    is_worst = ~is_valid & tf.equal(ids, worst)
    its_limit = tf.reduce_max(limit * tf.cast(is_worst, tf.int64))
    kind = tf.constant(_BAD_LABEL if op.type == _CROSS_ENTROPY else _BAD_ID, tf.int64)
    return tf.where(tf.reduce_all(is_valid), _NO_FAULT, tf.stack([kind, worst, its_limit]))


def _check(op: tf.Operation) -> _Check:
    """Compares the ids of a look-up, or the labels of a cross-entropy, with their limit."""
    ids = tf.cast(op.inputs[0 if op.type == "ScatterNd" else 1], tf.int64)
    if op.type.startswith("UnsortedSegment"):  # These leave out negative ids on purpose.
        size = tf.cast(op.inputs[2], tf.int64)
        return _Check(ids, size, is_valid=ids < size)
    sizes = _shape_of_table(op)
    if op.type == "GatherV2":
        size = sizes[op.inputs[2]]
    elif op.type == "ResourceGather":
        size = sizes[op.get_attr("batch_dims")]
    elif op.type == _CROSS_ENTROPY:
        size = sizes[-1]
    elif _BY_COORDINATES.search(op.type):
        size = sizes[: tf.shape(ids)[-1]]
    else:
        size = sizes[0]
    return _Check(ids, size, is_valid=(ids >= 0) & (ids < size))


def _shape_of_table(op: tf.Operation) -> tf.Tensor:
    if op.type == "ScatterNd":
        return tf.cast(op.inputs[2], tf.int64)
    table = op.inputs[0]
    if table.dtype == tf.resource:
        return tf.raw_ops.VariableShape(input=table, out_type=tf.int64)
    return tf.shape(table, tf.int64)
