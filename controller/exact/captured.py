"""Turns a data set that a function captures into ops, which can be copied like any others.

The function holds only a tensor, and the Python objects of its stages may be gone.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import NamedTuple

import tensorflow as tf

from controller.compat import graphs, tf_data_private, tf_private
from controller.types import ConcreteFunction

_IGNORE_EXTERNAL_STATE = 1
_MAX_CONSTANT_BYTES = 1024
# Serializing takes a snapshot of these, which would not follow later changes.
_CHANGING = ("VarHandleOp", "MutableHashTable", "MutableDenseHashTable")


class Unpacked(NamedTuple):
    """A graph that makes a data set again, and the data and resources that it is given."""

    graph: tf.Graph
    arguments: list[tf.Tensor]


_by_function: MutableMapping[ConcreteFunction, dict[int, Unpacked]] = weakref.WeakKeyDictionary()


def drawing_datasets(function: ConcreteFunction, drawing_ops: set[str]) -> dict[int, Unpacked]:
    """Returns those captured data sets that have such ops, by their place among the captures."""
    if function not in _by_function:
        with tf.init_scope():
            held = dict(enumerate(map(_graph_of, function.captured_inputs)))
            drawing = [
                place for place, graph in held.items() if graph and _has_any(graph, drawing_ops)
            ]
            unpacked = {place: _unpacked(held[place]) for place in drawing}
        _by_function[function] = {
            place: each
            for place, each in unpacked.items()
            if not _keeps_one_draw(each.graph, drawing_ops)
        }
    return _by_function[function]


def hides_an_unknown_order(dataset: tf.data.Dataset) -> bool:
    """Returns whether a captured or element data set keeps one order of a shuffle with no seed."""
    functions = tf_data_private.functions_in(dataset)
    holders = filter(tf_data_private.holds_datasets, tf_data_private.stages_in(dataset))
    tensors = [tensor for function in functions for tensor in function.captured_inputs]
    tensors += map(tf.data.experimental.to_variant, holders)
    for graph in filter(None, map(_serialized, tensors)):
        nodes = {node.name: node for node in graph.node}
        if any(_has_one_unknown_order(node, nodes) for node in graph.node):
            return True
    return False


def _has_one_unknown_order(node: graphs.Node, nodes: graphs.Nodes) -> bool:
    if node.op != "ShuffleDatasetV3" or node.attr["reshuffle_each_iteration"].b:
        return False
    seeds = [nodes[name].attr["value"].tensor for name in _sources(node)[2:4]]
    return not any(map(tf.make_ndarray, seeds))


def _graph_of(tensor: tf.Tensor) -> tf.compat.v1.GraphDef | None:
    """Returns the ops behind a tensor, unless it is no data set or they cannot stand for it."""
    graph = _serialized(tensor)
    return None if not graph or any(node.op.startswith(_CHANGING) for node in graph.node) else graph


def _serialized(tensor: tf.Tensor) -> tf.compat.v1.GraphDef | None:
    if tensor.dtype != tf.variant or tf.is_symbolic_tensor(tensor):
        return None
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tensor, external_state_policy=_IGNORE_EXTERNAL_STATE
        )
    except tf.errors.OpError:
        return None
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def _has_any(graph: tf.compat.v1.GraphDef, op_types: set[str]) -> bool:
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return any(node.op in op_types for body in bodies for node in body)


def _unpacked(graph: tf.compat.v1.GraphDef) -> Unpacked:
    """Imports the ops. Data and tables are made only once, and not in each call."""
    nodes = {node.name: node for node in graph.node}
    (result,) = (node.input[0] for node in graph.node if node.op == "_Retval")
    read = (nodes[name] for node in graph.node if "Dataset" in node.op for name in _sources(node))
    given = list({node.name: None for node in read if _is_costly(node)})
    names = [f"{name}:0" for name in given]
    making = tf.compat.v1.GraphDef(node=_needed_for(given, nodes), library=graph.library)
    arguments = tf.compat.v1.wrap_function(
        lambda: tf.import_graph_def(making, return_elements=names), []
    )()
    for name, value in zip(given, arguments, strict=True):
        nodes[name] = tf.compat.v1.NodeDef(name=name, op="Placeholder")
        nodes[name].attr["dtype"].type = value.dtype.as_datatype_enum
    stages = tf.compat.v1.GraphDef(node=_needed_for([result], nodes), library=graph.library)
    return Unpacked(tf_private.imported(stages, inputs=names, outputs=[f"{result}:0"]), arguments)


def _is_costly(node: graphs.Node) -> bool:
    """Returns whether a stage's input is data or a resource. An Identity stands for a table."""
    if node.op != "Const":
        return bool(node.op == "Identity")
    return bool(node.attr["dtype"].type == tf.resource or node.ByteSize() > _MAX_CONSTANT_BYTES)


def _sources(node: graphs.Node) -> list[str]:
    return [graphs.source_of(node, index).removeprefix("^") for index in range(len(node.input))]


def _needed_for(names: list[str], nodes: graphs.Nodes) -> list[graphs.Node]:
    needed: graphs.Nodes = {}
    pending = list(names)
    while pending:
        node = nodes[pending.pop()]
        if node.name not in needed:
            needed[node.name] = node
            pending += _sources(node)
    return list(needed.values())


def _keeps_one_draw(graph: tf.Graph, drawing_ops: set[str]) -> bool:
    """Returns whether it has a cache of draws, or a shuffle with no seed that keeps one order.

    Each call of the function would have other draws there, where all calls had the same.
    """
    for op in graph.get_operations():
        cached = _ancestors(op) if op.type.startswith("CacheDataset") else ()
        if any(tf_private.runs_any(earlier, drawing_ops) for earlier in cached):
            return True
        has_one_order = op.type == "ShuffleDatasetV3" and not op.get_attr(
            "reshuffle_each_iteration"
        )
        if has_one_order and not any(map(tf.get_static_value, op.inputs[2:4])):
            return True
    return False


def _ancestors(op: tf.Operation) -> Iterator[tf.Operation]:
    pending = [op]
    while pending:
        earlier = [tensor.op for tensor in pending.pop().inputs]
        yield from earlier
        pending += earlier
