"""Names the layer that an op of a traced model comes from."""

import re
from collections.abc import Collection

import tensorflow as tf

from controller.compat import graphs
from controller.engine.model.loader import ScoredModel
from controller.types import ConcreteFunction, Layer


def describe(op_types: Collection[str], function: ConcreteFunction, scored: ScoredModel) -> str:
    """Names one op of these types, as in "the op Lgamma in the layer 'gamma' (Lambda)"."""
    parts = scored.built.parts()
    layers = {layer.name: layer for layer in parts.layers.values() if layer is not scored.model}
    bodies = graphs.nodes_by_function(function)
    found = [node for nodes in bodies for node in nodes.values() if node.op in op_types]
    # A converter may lack an op only for an unusual type, while other layers use it in float32.
    for node in sorted(found, key=lambda node: _unusual_float(node) is None):
        if layer := _innermost(node.name, layers):
            dtype = _unusual_float(node)
            op = f"{node.op} for {dtype}" if dtype else node.op
            return f"the op {op} in the layer {layer.name!r} ({type(layer).__name__})"
    return f"the op {min(op_types)} in the model {scored.model.name!r}"


def _unusual_float(node: graphs.Node) -> str | None:
    """Returns the name of the type that an op computes in, if that is a float but not float32."""
    if "T" not in node.attr or not node.attr["T"].type:
        return None
    dtype = tf.as_dtype(node.attr["T"].type)
    return dtype.name if dtype.is_floating and dtype != tf.float32 else None


def _innermost(node_name: str, layers: dict[str, Layer]) -> Layer | None:
    """Returns the last layer among the scopes of a node's name."""
    *scopes, _ = node_name.split("/")
    for scope in reversed(scopes):
        # TensorFlow numbers a scope that is opened again.
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            if name in layers:
                return layers[name]
    return None
