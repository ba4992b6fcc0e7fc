"""Finds random numbers that are part of a model's function, such as a fixed random projection."""

import re
from collections.abc import Iterator

from controller.compat import graphs
from controller.types import ConcreteFunction

_DRAWING_OP = re.compile("Stateless(Random(?!Get)|Truncated|Parameterized|Multinomial|Shuffle)")
_ADVANCING_OP = re.compile("Assign.*VariableOp|RngReadAndSkip")


def has_fixed_draws(function: ConcreteFunction) -> bool:
    """Returns whether a function draws from a seed that it does not advance."""
    if not any(_DRAWING_OP.match(op) for op in graphs.ops_in(function)):
        return False
    return any(_has_fixed_draws(nodes) for nodes in graphs.nodes_by_function(function))


def _has_fixed_draws(nodes: graphs.Nodes) -> bool:
    advancing = [node for node in nodes.values() if _ADVANCING_OP.match(node.op)]
    advanced_variables = {graphs.source_of(node, 0) for node in advancing}
    seeds = (_seed_of(node) for node in nodes.values() if _DRAWING_OP.match(node.op))
    return any(advanced_variables.isdisjoint(_ancestors(seed, nodes)) for seed in seeds)


def _seed_of(draw: graphs.Node) -> str:
    return graphs.source_of(draw, 2 if draw.op == "StatelessMultinomial" else 1)


def _ancestors(start: str, nodes: graphs.Nodes) -> Iterator[str]:
    """Yields `start`, and the name of every node or argument whose values go into it."""
    seen = set()
    pending = [start]
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        yield name
        node = nodes.get(name)
        # A shape says nothing of the values that went into its tensor.
        if node and node.op != "Shape":
            pending.extend(graphs.source_of(node, index) for index in range(len(node.input)))
