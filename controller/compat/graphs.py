"""Looks inside traced functions."""

import math
from typing import Any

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


def ops_in(*concrete_functions: Any) -> set[str]:
    """The types of op that the functions run, including in the functions that they call."""
    ops: set[str] = set()
    for function in concrete_functions:
        graph = function.graph.as_graph_def()
        ops.update(node.op for node in graph.node)
        ops.update(node.op for called in graph.library.function for node in called.node_def)
    return ops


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
