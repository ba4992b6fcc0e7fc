"""Runs a traced function with other kernels or optimisations, through TensorFlow's private API.

The function itself stays as it was traced, so its digest, its exports and XLA see the usual ops.
tests/compat guards all of this.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import execute
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import kernels, ops
from tensorflow.python.util import _pywrap_util_port

from controller.compat.graphs import Node
from controller.types import ConcreteFunction

_ONEDNN_LABEL = b"MklNameChangeOp"
# On an empty batch, oneDNN's kernels for these give the result the shape of the input.
_WRONG_IF_EMPTY = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# The types of op that select some rows, and perhaps none, begin with these.
_SELECTIONS = ("DynamicPartition", "NonMaxSuppression", "Where")


def is_onednn_on() -> bool:
    """Returns whether TensorFlow itself gives oneDNN's kernels to every graph in this process."""
    return bool(_pywrap_util_port.IsMklEnabled())


def has_onednn_kernel(op_type: str) -> bool:
    """Returns whether this build of TensorFlow has oneDNN's kernel for a type of op."""
    return bool(kernels.get_registered_kernels_for_op(_onednn_form(op_type)).kernel)


def has_gpu_kernel(op: tf.Operation) -> bool:
    """Returns whether this build of TensorFlow has a GPU kernel for an op with these dtypes."""

    def is_met(constraint: Any) -> bool:
        return op.node_def.attr[constraint.name].type in constraint.allowed_values.list.type

    registered = kernels.get_registered_kernels_for_op(op.type).kernel
    for_gpus = (kernel for kernel in registered if kernel.device_type == "GPU")
    return any(all(map(is_met, kernel.constraint)) for kernel in for_gpus)


def _onednn_form(op_type: str) -> str:
    return f"_MklNative{op_type}" if "Conv" in op_type else f"_Mkl{op_type}"


def variant(
    function: ConcreteFunction,
    *,
    passes: Sequence[str] | None = None,
    onednn_ops: Collection[str] = (),
) -> ConcreteFunction:
    """Returns a copy of a function that the runtime prepares in another way, when called eagerly.

    Args:
      passes: The passes that Grappler is to make, once each. None leaves that to TensorFlow.
      onednn_ops: The types of op that oneDNN is to run, where they suit it.
    """
    original = function._inference_function
    renamed = _register_with_onednn(original, onednn_ops) if onednn_ops else {}
    copied = copy.copy(function)
    num_given = len(function.inputs) - len(function.captured_inputs)
    copied._inference_function = _Variant(original, renamed, passes, num_given)
    return copied


class _Variant(atomic_function.AtomicFunction):
    """Calls a function, or its copy for oneDNN, with settings of its own for Grappler.

    Args:
      renamed: The copies of the function and of those that it calls, by the names of the originals.
      num_given: How many of its arguments the caller gives. The rest are captured.
    """

    def __init__(
        self,
        original: Any,
        renamed: Mapping[str, Any],
        passes: Sequence[str] | None,
        num_given: int,
    ) -> None:
        name = original.name.decode()
        super().__init__(
            renamed[name].name if name in renamed else name,
            eager_context.context(),
            original.function_type,
            children=[*original.children, *renamed.values()],
        )
        self._original = original
        self._num_given = num_given
        self._attributes = ("executor_type", "", "config_proto", _config_with(passes))

    @property
    def graph_debug_info(self) -> Any:
        """The lines of Python that made each op, for an error's message. A copy has none."""
        return self._original.graph_debug_info

    def call_flat(self, *arguments: tf.Tensor) -> Sequence[tf.Tensor]:
        if any(0 in given._shape_tuple() for given in arguments[: self._num_given]):
            return self._original.call_flat(*arguments)  # See `_WRONG_IF_EMPTY`.
        with atomic_function.InterpolateRuntimeError(self):
            return execute.execute(
                self.name.decode(),
                num_outputs=len(self.function_type.flat_outputs),
                inputs=list(arguments),
                attrs=self._attributes,
                ctx=self._bound_context,
            )


def _config_with(passes: Sequence[str] | None) -> bytes:
    """Returns the serialized settings under which Grappler makes these passes."""
    config = eager_context.context().config
    config.allow_soft_placement = True
    options = config.graph_options.rewrite_options
    if passes:
        options.optimizers.extend(passes)
        options.meta_optimizer_iterations = options.ONE
    elif passes is not None:
        options.disable_meta_optimizer = True
    return config.SerializeToString(deterministic=True)


def _register_with_onednn(top: Any, op_types: Collection[str]) -> dict[str, Any]:
    """Registers a copy for oneDNN of each function that needs one, among `top` and its callees.

    Returns:
      The copies, by the names of their originals. They leave the runtime when they are freed.
    """
    context = eager_context.context()
    copies: dict[str, Any] = {}
    visited: set[str] = set()

    def visit(name: str) -> None:
        if name in visited:
            return
        visited.add(name)
        definition = context.get_function_def(name)
        if "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b:
            return
        is_changed = False
        may_be_empty = _computed_from_selections(definition.node_def)
        for node in definition.node_def:
            if node.op in op_types and _suits_onednn(node, node.name in may_be_empty):
                node.op = _onednn_form(node.op)
                node.attr["_kernel"].s = _ONEDNN_LABEL
                is_changed = True
            for callee in _callees_of(node):
                visit(callee.name)
                if callee.name in copies:
                    callee.name = copies[callee.name].name
                    is_changed = True
        if is_changed:
            definition.signature.name = f"{name}_onednn_{ops.uid()}"
            copies[name] = atomic_function.from_function_def(definition, top.function_type)

    visit(top.name.decode())
    return copies


def _callees_of(node: Node) -> list[Any]:
    """Returns the attributes by which a call, a loop or a condition names its functions."""
    if node.op.endswith("PartitionedCall"):
        return [node.attr["f"].func]
    if node.op in ("While", "StatelessWhile"):
        return [node.attr["cond"].func, node.attr["body"].func]
    if node.op in ("If", "StatelessIf"):
        return [node.attr["then_branch"].func, node.attr["else_branch"].func]
    if node.op in ("Case", "StatelessCase"):
        return list(node.attr["branches"].list.func)
    return []


def _computed_from_selections(nodes: Iterable[Node]) -> set[str]:
    """Returns the names of the nodes that follow from a selection, as by `tf.boolean_mask`."""
    names: set[str] = set()
    for node in nodes:
        sources = (tensor.partition(":")[0] for tensor in node.input)
        if node.op.startswith(_SELECTIONS) or (names and not names.isdisjoint(sources)):
            names.add(node.name)
    return names


def _suits_onednn(node: Node, may_be_empty: bool) -> bool:
    """Returns whether an op is in float32, with a batch and a padding that oneDNN takes."""
    if may_be_empty and node.op in _WRONG_IF_EMPTY:
        return False
    is_float32 = node.attr["T"].type == tf.float32.as_datatype_enum
    has_explicit_padding = "padding" in node.attr and node.attr["padding"].s == b"EXPLICIT"
    return is_float32 and not has_explicit_padding
