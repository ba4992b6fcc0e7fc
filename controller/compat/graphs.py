"""Looks inside traced functions."""

import functools
import math
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

STATEFUL_RANDOM_OPS = frozenset(
    {
        "Multinomial",
        "RandomGamma",
        "RandomPoissonV2",
        "RandomShuffle",
        "RandomStandardNormal",
        "RandomUniform",
        "RandomUniformInt",
        "TruncatedNormal",
    }
)
READING_OPS = ("ReadVariableOp", "ResourceGather", "VariableShape")
_ROW_WRITING_OPS = ("ResourceScatter", "ResourceSparseApply")
_ADDING_OPS = ("Add", "AddN", "AddV2", "Cast", "Identity")

Nodes = dict[str, Any]  # The NodeDefs of one function, by name.

_known_ops: MutableMapping[tf.Graph, tuple[set[str], set[str]]] = weakref.WeakKeyDictionary()


def traced_when_called(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """A plain tf.function would warn of retracing, once several experiments have each made one."""
    trace = tf.function(function, autograph=False).get_concrete_function
    concrete = functools.cache(lambda: trace(*specs))
    return lambda *arguments: concrete()(*arguments)


def ops_in(*concrete_functions: Any) -> set[str]:
    """The types of op that the functions run, including in the functions that they call."""
    return set().union(*(ops for each in concrete_functions for ops in own_and_called_ops(each)))


def own_and_called_ops(function: Any) -> tuple[set[str], set[str]]:
    if function.graph not in _known_ops:
        graph = function.graph.as_graph_def()
        called = {node.op for each in graph.library.function for node in each.node_def}
        _known_ops[function.graph] = {node.op for node in graph.node}, called
    return _known_ops[function.graph]


def nodes_by_function(function: Any) -> list[Nodes]:
    """Its own, and then those of each function that it calls."""
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(each.node_def for each in graph.library.function)]
    return [{node.name: node for node in body} for body in bodies]


def source_of(node: Any, place: int) -> str:
    """The name of the node or argument that gives an input. That of a control input names none."""
    return str(node.input[place]).partition(":")[0]


def has_recurrence(function: Any) -> bool:
    """Whether it keeps values from each turn of a loop, as a gradient through that loop does."""
    return any(op.startswith("TensorList") for op in ops_in(function))


def sources_of(tensor: Any, candidates: Sequence[Any]) -> list[int]:
    """The places of those `candidates` that a symbolic `tensor` is computed from."""
    places = {id(each): place for place, each in enumerate(candidates)}
    found, seen, pending = [], set(), tf.nest.flatten(tensor, expand_composites=True)
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            if id(each) in places:
                found.append(places[id(each)])
            elif tf.is_symbolic_tensor(each):
                pending += each.op.inputs
    return found


def without_identities(tensor: Any) -> Any:
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def terms_of(tensor: Any) -> list[Any]:
    """`tensor`, and all that went into it by addition alone."""
    is_sum = tf.is_symbolic_tensor(tensor) and tensor.op.type in _ADDING_OPS
    parts = tensor.op.inputs if is_sum else ()
    return [tensor, *(term for part in parts for term in terms_of(part))]


def multiplications_in(function: Any, batch_size: int) -> tuple[float, float]:
    """Roughly, for its own matrix products, and for a pass through each function that it calls."""
    graph = function.graph.as_graph_def(add_shapes=True)
    own = _multiplications(graph.node, {}, batch_size)
    called = 0.0
    for each in graph.library.function:
        names = [argument.name for argument in each.signature.input_arg]
        arguments = {names[place]: held for place, held in each.arg_attr.items()}
        called += _multiplications(each.node_def, arguments, batch_size)
    return own, called


def _multiplications(body: Any, arguments: Nodes, batch_size: int) -> float:
    """An unknown dimension is taken for the batch."""
    nodes, total = arguments | {node.name: node for node in body}, 0.0

    def size_of(tensor: str) -> int:
        name, _, rest = tensor.partition(":")
        shapes = nodes[name].attr["_output_shapes"].list.shape if name in nodes else ()
        dimensions = shapes[int(rest.rpartition(":")[2] or 0)].dim if shapes else ()
        return math.prod(each.size if each.size > 0 else batch_size for each in dimensions)

    for node in body:
        if "MatMul" in node.op or node.op == "Einsum":
            # The three sizes of an m x k by k x n product multiply to (m k n) squared.
            total += math.sqrt(math.prod(map(size_of, [*node.input, node.name])))
    return total


def variables_updated(function: Any) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Of its trainable variables: those that it writes whole, and those that it writes by row."""
    trainable = {id(getattr(each, "handle", None)): each for each in function.trainable_variables}
    whole, by_row = [], []
    for handle, placeholder in function.graph.captures:
        uses = [op.type for op in placeholder.consumers()] if id(handle) in trainable else []
        writes = [use for use in uses if not use.startswith(READING_OPS)]
        if any(not use.startswith(_ROW_WRITING_OPS) for use in writes):
            whole.append(trainable[id(handle)])
        elif writes:
            by_row.append(trainable[id(handle)])
    return whole, by_row


def count_elements(*variables: tf.Variable) -> int:
    return sum(each.shape.num_elements() or 0 for each in variables)


def is_being_traced(tensor: tf.Tensor) -> bool:
    """Whether it belongs to the function now being traced, and not to one that this calls."""
    return tensor.graph is tf.compat.v1.get_default_graph()
