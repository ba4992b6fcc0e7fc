"""Looks inside traced functions."""

import functools
import math
import re
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from controller.types import ConcreteFunction, Nest

# These ops draw anew in each call only if they have no seed. Such a one counts as of both types.
UNSEEDED_POOLINGS = {
    "FractionalAvgPool": "unseeded FractionalAvgPool",
    "FractionalMaxPool": "unseeded FractionalMaxPool",
}
STATEFUL_RANDOM_OPS = frozenset(
    {
        "FixedUnigramCandidateSampler",
        "LearnedUnigramCandidateSampler",
        "LogUniformCandidateSampler",
        "Multinomial",
        "ParameterizedTruncatedNormal",
        "RandomGamma",
        "RandomPoissonV2",
        "RandomShuffle",
        "RandomStandardNormal",
        "RandomUniform",
        "RandomUniformInt",
        "SampleDistortedBoundingBox",
        "SampleDistortedBoundingBoxV2",
        "TruncatedNormal",
        "UniformCandidateSampler",
        *UNSEEDED_POOLINGS.values(),
    }
)
READING_OPS = ("ReadVariableOp", "ResourceGather", "VariableShape")
_ROW_WRITING_OPS = ("ResourceScatter", "ResourceSparseApply")
_CONVOLUTION = re.compile(r"(Conv[23]D|DepthwiseConv2dNative)(Backprop\w+)?")
_ADDING_OPS = ("Add", "AddN", "AddV2", "Cast", "Identity")

Node: TypeAlias = tf.compat.v1.NodeDef
Nodes: TypeAlias = dict[str, Node]  # The nodes of one function, by name.


class OpTypes(NamedTuple):
    """The types of op in a function's own graph, and in the functions that it calls."""

    own: set[str]
    called: set[str]


_op_types_by_graph: MutableMapping[tf.Graph, OpTypes] = weakref.WeakKeyDictionary()


def traced_when_called(function: Callable[..., Nest], *specs: Nest) -> Callable[..., Nest]:
    """Returns `function` as one that is traced for `specs` on its first call.

    A plain tf.function would warn of retracing, once several experiments have each made one.
    """
    trace = tf.function(function, autograph=False).get_concrete_function
    get_concrete = functools.cache(lambda: trace(*specs))
    return lambda *arguments: get_concrete()(*arguments)


def ops_in(*concrete_functions: ConcreteFunction) -> set[str]:
    """Returns the types of op that the functions run, also in the functions that they call."""
    ops: set[str] = set()
    for function in concrete_functions:
        own, called = own_and_called_ops(function)
        ops.update(own, called)
    return ops


def own_and_called_ops(function: ConcreteFunction) -> OpTypes:
    """Returns the types of op that a function runs. Each graph is read only once."""
    if function.graph not in _op_types_by_graph:
        graph = function.graph.as_graph_def()
        _op_types_by_graph[function.graph] = OpTypes(
            own=_types_of(graph.node),
            called=_types_of(node for callee in graph.library.function for node in callee.node_def),
        )
    return _op_types_by_graph[function.graph]


def _types_of(nodes: Iterable[Node]) -> set[str]:
    types = set()
    for node in nodes:
        types.add(node.op)
        if node.op in UNSEEDED_POOLINGS and not (node.attr["seed"].i or node.attr["seed2"].i):
            types.add(UNSEEDED_POOLINGS[node.op])
    return types


def nodes_by_function(function: ConcreteFunction) -> list[Nodes]:
    """Returns a function's own nodes, and then those of each function that it calls."""
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(callee.node_def for callee in graph.library.function)]
    return [{node.name: node for node in body} for body in bodies]


def source_of(node: Node, index: int) -> str:
    """Returns the name of the node or argument that gives a node's input number `index`.

    For a control input, the result is the name of nothing.
    """
    return str(node.input[index]).partition(":")[0]


def has_recurrence(function: ConcreteFunction) -> bool:
    """Returns whether it keeps values from each iteration of a loop, as a loop's gradient does."""
    return any(op.startswith("TensorList") for op in ops_in(function))


def sources_of(tensor: Nest, candidates: Sequence[tf.Tensor]) -> list[int]:
    """Returns the indices of those `candidates` that a symbolic `tensor` is computed from."""
    index_by_id = {id(candidate): index for index, candidate in enumerate(candidates)}
    found = []
    seen = set()
    pending = tf.nest.flatten(tensor, expand_composites=True)
    while pending:
        ancestor = pending.pop()
        if id(ancestor) in seen:
            continue
        seen.add(id(ancestor))
        if id(ancestor) in index_by_id:
            found.append(index_by_id[id(ancestor)])
        elif tf.is_symbolic_tensor(ancestor):
            pending.extend(ancestor.op.inputs)
    return found


def ops_that_run(ops: Sequence[tf.Operation], results: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """Returns those of a graph's ops that `results` or a side effect depends on."""
    needed = {result.op for result in results}
    for op in reversed(ops):  # In the graph's order, each op comes after its inputs.
        if op in needed or _has_side_effect(op):
            needed.add(op)
            needed.update(op.control_inputs)
            needed.update(tensor.op for tensor in op.inputs)
    return needed


def _has_side_effect(op: tf.Operation) -> bool:
    return op.op_def.is_stateful and not op.type.startswith(READING_OPS)


def without_identities(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor that `tensor` is a copy of, through any number of Identity ops."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def terms_of(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns `tensor`, and all that went into it by addition alone."""
    terms = [tensor]
    if tf.is_symbolic_tensor(tensor) and tensor.op.type in _ADDING_OPS:
        for operand in tensor.op.inputs:
            terms.extend(terms_of(operand))
    return terms


def multiplications_in(function: ConcreteFunction, batch_size: int) -> tuple[float, float]:
    """Estimates the multiplications in a function's matrix products and convolutions.

    Returns:
      Those of its own graph, and those of one pass through each function that it calls.
    """
    graph = function.graph.as_graph_def(add_shapes=True)
    own = _multiplications(graph.node, {}, batch_size)
    called = 0.0
    for callee in graph.library.function:
        names = [argument.name for argument in callee.signature.input_arg]
        arguments = {names[index]: attributes for index, attributes in callee.arg_attr.items()}
        called += _multiplications(callee.node_def, arguments, batch_size)
    return own, called


def _multiplications(body: Iterable[Node], arguments: Nodes, batch_size: int) -> float:
    nodes = arguments | {node.name: node for node in body}
    total = 0.0
    for node in body:
        if "MatMul" in node.op or node.op == "Einsum":
            shapes = [_shape_of(tensor, nodes, batch_size) for tensor in (*node.input, node.name)]
            # The three sizes of an m x k by k x n product multiply to (m k n) squared.
            total += math.sqrt(math.prod(map(math.prod, shapes)))
        elif _CONVOLUTION.fullmatch(node.op):
            total += _multiplications_in_convolution(node, nodes, batch_size)
    return total


def _multiplications_in_convolution(node: Node, nodes: Nodes, batch_size: int) -> int:
    """Returns the kernel's size times the places that it is applied at, for a gradient too."""
    kernel = node.name if "BackpropFilter" in node.op else node.input[1]
    outputs = node.input[2] if "Backprop" in node.op else node.name
    places = math.prod(_shape_of(outputs, nodes, batch_size)[:-1])
    return places * math.prod(_shape_of(kernel, nodes, batch_size))


def _shape_of(tensor_name: str, nodes: Nodes, batch_size: int) -> list[int]:
    """Returns a tensor's shape. An unknown dimension is taken for the batch."""
    node_name, _, output = tensor_name.partition(":")
    shapes = nodes[node_name].attr["_output_shapes"].list.shape if node_name in nodes else ()
    if not shapes:
        return []
    output_index = int(output.rpartition(":")[2] or 0)
    return [dim.size if dim.size > 0 else batch_size for dim in shapes[output_index].dim]


def variables_updated(function: ConcreteFunction) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Returns the trainable variables that a function writes whole, and those it writes by row."""
    trainable = {
        id(getattr(variable, "handle", None)): variable for variable in function.trainable_variables
    }
    whole = []
    by_row = []
    for handle, placeholder in function.graph.captures:
        if id(handle) not in trainable:
            continue
        writes = [op.type for op in placeholder.consumers() if not op.type.startswith(READING_OPS)]
        if any(not write.startswith(_ROW_WRITING_OPS) for write in writes):
            whole.append(trainable[id(handle)])
        elif writes:
            by_row.append(trainable[id(handle)])
    return whole, by_row


def count_elements(*variables: tf.Variable) -> int:
    """Returns the variables' total size. One whose shape is not fixed counts as empty."""
    return sum(variable.shape.num_elements() or 0 for variable in variables)


def is_being_traced(tensor: tf.Tensor) -> bool:
    """Returns whether it belongs to the function now being traced, not to one that this calls."""
    return tensor.graph is tf.compat.v1.get_default_graph()
