"""Looks inside traced functions."""

import functools
import math
from collections.abc import Callable, Sequence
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
_ADDING_OPS = ("Add", "AddN", "AddV2", "Cast", "Identity")


def traced_when_called(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """A plain tf.function would warn of retracing, once several experiments have each made one."""
    trace = tf.function(function, autograph=False).get_concrete_function
    concrete = functools.cache(lambda: trace(*specs))
    return lambda *arguments: concrete()(*arguments)


def ops_in(*concrete_functions: Any) -> set[str]:
    """The types of op that the functions run, including in the functions that they call."""
    ops: set[str] = set()
    for function in concrete_functions:
        graph = function.graph.as_graph_def()
        ops.update(node.op for node in graph.node)
        ops.update(node.op for called in graph.library.function for node in called.node_def)
    return ops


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


def multiplications_in(function: Any, batch_size: int) -> float:
    """Roughly, for its matrix products. An unknown dimension is taken for the batch."""
    total = 0.0
    for op in function.graph.get_operations():
        if "MatMul" in op.type or op.type == "Einsum":
            shapes = [each.shape for each in (*op.inputs, *op.outputs)]
            if any(shape.rank is None for shape in shapes):
                return math.inf
            # The three sizes of an m x k by k x n product multiply to (m k n) squared.
            total += math.sqrt(math.prod(n or batch_size for shape in shapes for n in shape))
    return total


def is_being_traced(tensor: tf.Tensor) -> bool:
    """Whether it belongs to the function now being traced, and not to one that this calls."""
    return tensor.graph is tf.compat.v1.get_default_graph()
