"""Finds random numbers that are part of a model's function, such as a fixed random projection."""

import re
from collections.abc import Iterable
from typing import Any

from controller.compat import graphs

_DRAWING = re.compile("Stateless(Random(?!Get)|Truncated|Parameterized|Multinomial|Shuffle)")
_ADVANCING = re.compile("Assign.*VariableOp|RngReadAndSkip")


def has_fixed_draws(function: Any) -> bool:
    """Whether a concrete function draws from a seed that it does not advance."""
    if not any(map(_DRAWING.match, graphs.ops_in(function))):
        return False
    return any(map(_has_fixed_draws, graphs.nodes_by_function(function)))


def _has_fixed_draws(nodes: graphs.Nodes) -> bool:
    advanced = {graphs.source_of(node, 0) for node in nodes.values() if _ADVANCING.match(node.op)}
    seeds = (
        graphs.source_of(node, 2 if node.op == "StatelessMultinomial" else 1)
        for node in nodes.values()
        if _DRAWING.match(node.op)
    )
    return any(advanced.isdisjoint(_made_from(seed, nodes)) for seed in seeds)


def _made_from(name: str, nodes: graphs.Nodes) -> Iterable[str]:
    seen, pending = set(), [name]
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            yield name
            # A shape says nothing of the values that went into its tensor.
            if (node := nodes.get(name)) and node.op != "Shape":
                pending += (graphs.source_of(node, place) for place in range(len(node.input)))
