"""Names the layer that an op of a traced model comes from."""

import re
from collections.abc import Collection

from controller.compat import graphs
from controller.engine.model.loader import ScoredModel
from controller.types import ConcreteFunction, Layer


def describe(op_types: Collection[str], function: ConcreteFunction, scored: ScoredModel) -> str:
    """Names one op of these types, as in "the op Lgamma in the layer 'gamma' (Lambda)"."""
    parts = scored.built.parts()
    layers = {layer.name: layer for layer in parts.layers.values() if layer is not scored.model}
    for nodes in graphs.nodes_by_function(function):
        for name, node in nodes.items():
            if node.op in op_types and (layer := _innermost(name, layers)):
                return f"the op {node.op} in the layer {layer.name!r} ({type(layer).__name__})"
    return f"the op {min(op_types)} in the model {scored.model.name!r}"


def _innermost(node_name: str, layers: dict[str, Layer]) -> Layer | None:
    """Returns the last layer among the scopes of a node's name."""
    *scopes, _ = node_name.split("/")
    for scope in reversed(scopes):
        # TensorFlow numbers a scope that is opened again.
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            if name in layers:
                return layers[name]
    return None
