"""Gives a call, a condition or a loop one more output, in the graph that is being traced.

TensorFlow does the same when it takes their gradients. The op is given copies of its functions, so
whatever else calls those is not affected. tests/compat guards all of this.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function, attributes
from tensorflow.python.framework import function_def_to_graph, ops

from controller.compat import tf_private

# Takes a function's outputs and the value so far, and returns the new value, within that function.
Fold = Callable[[Sequence[tf.Tensor], tf.Tensor], tf.Tensor]

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_CONDITIONS = ("If", "StatelessIf")
_SWITCHES = ("Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")
# TensorFlow may swap a function that has one of these for another with the same outputs.
_SWAPPABLE = (attributes.API_IMPLEMENTS, attributes.IMPLEMENTS)


def callees_of(op: tf.Operation) -> list[tf.Graph]:
    """Returns the graphs of an op's functions, or none if `add_output` cannot extend it."""
    if op.type not in (*_CALLS, *_CONDITIONS, *_SWITCHES, *_LOOPS):
        return []
    functions = [op.graph._get_function(name) for name in tf_private.functions_named_by(op)]
    if any(key in each.cached_definition.attr for each in functions for key in _SWAPPABLE):
        return []
    return [function.graph for function in functions]


def add_output(op: tf.Operation, fold: Fold, initial: np.ndarray) -> tf.Tensor:
    """Returns what `fold` makes of `initial`, in each function that the op runs.

    A loop hands the value from one pass of its body to the next. The op's gradient must have been
    taken already.
    """
    dtype = tf.as_dtype(initial.dtype)
    shape = tf.TensorShape(initial.shape)
    if op.type in _LOOPS:
        _extend_loop(op, fold, initial)
    else:
        _extend_branches(op, fold, initial)
        op._set_type_list_attr("Tout", [*op.get_attr("Tout"), dtype])
    if op.type not in _CALLS and op.get_attr("output_shapes"):
        shapes = map(tf.TensorShape, op.get_attr("output_shapes"))
        op._set_shape_list_attr("output_shapes", [*shapes, shape])
    op._add_outputs([dtype], [shape])
    return op.outputs[-1]


def _extend_branches(op: tf.Operation, fold: Fold, initial: np.ndarray) -> None:
    """Adds the output to a call's one function, or to each branch of a condition."""

    def extend(graph: Any) -> None:
        graph.outputs.append(fold(graph.outputs, tf.constant(initial)))

    if op.type in _SWITCHES:
        names = [_changed_copy(op, branch.name, extend) for branch in op.get_attr("branches")]
        op._set_func_list_attr("branches", names)
        return
    for role in ("f",) if op.type in _CALLS else ("then_branch", "else_branch"):
        op._set_func_attr(role, _changed_copy(op, op.get_attr(role).name, extend))


def _extend_loop(op: tf.Operation, fold: Fold, initial: np.ndarray) -> None:
    """Adds a loop variable, which the body updates and the condition ignores."""

    def add_input(graph: Any) -> None:
        graph.inputs.append(tf.compat.v1.placeholder(initial.dtype, initial.shape))

    def add_input_and_output(graph: Any) -> None:
        add_input(graph)
        graph.outputs.append(fold(graph.outputs, graph.inputs[-1]))

    op._set_func_attr("cond", _changed_copy(op, op.get_attr("cond").name, add_input))
    op._set_func_attr("body", _changed_copy(op, op.get_attr("body").name, add_input_and_output))
    op._set_type_list_attr("T", [*op.get_attr("T"), tf.as_dtype(initial.dtype)])
    op._add_while_inputs([tf.constant(initial)])


def _changed_copy(op: tf.Operation, name: str, change: Callable[[Any], None]) -> str:
    """Adds a changed copy of a function to the op's graph, and returns the copy's name."""
    original = op.graph._get_function(name)
    definition = original.cached_definition
    graph = function_def_to_graph.function_def_to_graph(definition)
    for callee in original.children:
        graph._add_function_recursive(callee)
    with graph.as_default():
        change(graph)
    known = attributes.MONOMORPHIC_FUNCTION_ALLOWLIST - {attributes.INPUT_SHAPES}
    kept = {key: value for key, value in definition.attr.items() if key in known}
    new_name = f"{name}_extended_{ops.uid()}"
    op.graph._add_function_recursive(atomic_function.from_func_graph(new_name, graph, kept))
    return new_name
