"""Looks inside traced functions."""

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
