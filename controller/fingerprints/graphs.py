"""Digests what a traced function computes.

It runs the graph on digests in place of tensors: each op's result is a digest of its type, its
attributes and its operands. So names, the order of independent statements, and ops that reach no
output and no variable (a print, a summary, an assertion) make no difference.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.data import rows
from controller.fingerprints import digests, held_data, python_code
from controller.fingerprints.digests import of_parts

_PASSING_ON = frozenset({"Identity", "IdentityN", "EnsureShape", "CheckNumerics", "Snapshot"})
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_COMMUTATIVE = frozenset({"AddN", "AddV2", "Mul", "Maximum", "Minimum", "SquaredDifference"})
_READING = (*graphs.READING_OPS, "VarIsInitializedOp", "LookupTableFind", "LookupTableSize")
_LIMITING = re.compile("Relu6|Minimum|Maximum|ClipByValue|Greater(Equal)?|Less(Equal)?")
# TensorFlow derives a random op's seeds from how many ops came before it.
_IDLE_ATTRIBUTES = frozenset(
    {"seed", "seed2", "metadata", "shared_name", "output_shapes", "parallel_iterations"}
)
_GRADIENT = "a gradient"
_NEARLY_ZERO = 1e-5


@dataclasses.dataclass(frozen=True)
class Computation:
    """What a function computes, as digests.

    Attributes:
      outputs: One for each of its outputs.
      writes: The new value of each variable that it writes, by the id of the variable's handle.
      limits: The constants that it clips or compares values to, which few inputs may reach.
      readings: Of its Python functions.
      captured_arrays: Those that it holds as tensors.
      folders: Those that it, or a Python function of it, names.
    """

    outputs: list[str]
    writes: dict[int, str]
    limits: str
    readings: list[python_code.Reading]
    captured_arrays: list[np.ndarray]
    folders: list[str]

    @property
    def whole(self) -> str:
        return of_parts(self.outputs, sorted(self.writes.values()))


def describe(
    function: Any, variables: Mapping[str, tf.Variable], *, skips_gradients: bool = False
) -> Computation:
    """Digests a concrete function.

    Args:
      variables: Those that can be told apart by a key. Others are known only by how they are used.
      skips_gradients: For a step that is known to differentiate the loss that it returns. Two ways
        to write one loss then have one digest, although their gradients take other ops.
    """
    graph = function.graph
    interpreter = _Interpreter(graph, skips_gradients)
    keys = {
        id(copy.handle): key
        for key, variable in variables.items()
        for copy in tf_private.copies_of(variable)
    }
    values = {each.op.name: f"input {place}" for place, each in enumerate(graph.inputs)}
    for captured, placeholder in graph.captures:
        values[placeholder.op.name] = interpreter.capture(captured, keys.get(id(captured)))
    before = dict(interpreter.state)
    outputs = interpreter.run(interpreter.nodes, values, [each.name for each in graph.outputs])
    has_gradient_penalty = bool(outputs) and outputs[0].startswith(_GRADIENT)
    if skips_gradients and (has_gradient_penalty or interpreter.has_custom_gradient):
        return describe(function, variables)
    writes = {
        id(interpreter.resources[handle]): value
        for handle, value in interpreter.state.items()
        if value != before[handle] and tf_private.is_variable(interpreter.resources[handle])
    }
    limits = of_parts(sorted(interpreter.limits))
    return Computation(
        outputs,
        writes,
        limits,
        interpreter.readings,
        interpreter.captured_arrays,
        interpreter.folders,
    )


class _Interpreter:
    """Runs GraphDef nodes on digests.

    Attributes:
      resources: The variables and tables that the function captures, each under a handle of ours.
      state: By handle, the digest of what each holds now.
    """

    def __init__(self, graph: tf.Graph, skips_gradients: bool) -> None:
        definition = graph.as_graph_def()
        self.nodes = definition.node
        self.resources: dict[str, tf.Tensor] = {}
        self.state: dict[str, str] = {}
        self.limits: set[tuple[str, ...]] = set()
        self.readings: list[python_code.Reading] = []
        self.folders: list[str] = []
        self.captured_arrays: list[np.ndarray] = []
        self.has_custom_gradient = False
        self._graph = graph
        self._functions = {each.signature.name: each for each in definition.library.function}
        self._skips_gradients = skips_gradients
        self._scalars: dict[str, float] = {}  # The values of the digests that are constants.
        self._nearly_zero: set[str] = set()
        self._differences: dict[str, Sequence[str]] = {}  # The operands of each Sub.
        self._tables: dict[str, str] = {}

    def capture(self, tensor: Any, key: str | None) -> str:
        if tensor.dtype == tf.resource:
            handle = f"resource {len(self.resources)}"
            self.resources[handle] = tensor
            self.state[handle] = f"variable {key}"
            return handle
        if tensor.dtype == tf.variant or tf.is_symbolic_tensor(tensor):
            return "an opaque value"
        array = np.asarray(tensor)
        if array.ndim:
            self.captured_arrays.append(array)
        return self._constant(array)

    def run(
        self, nodes: Sequence[Any], arguments: Mapping[str, str], outputs: Sequence[str]
    ) -> list[str]:
        """Returns the digests of `outputs`. The nodes are in the order in which they were made."""
        results: dict[str, str | list[str]] = dict(arguments)
        by_name = {node.name: node for node in nodes}

        def compute(node: Any) -> None:
            operands = [value_of(each) for each in node.input if each[0] != "^"]
            results[node.name] = self._result_of(node, operands)

        def value_of(reference: str) -> str:
            name, _, output = reference.partition(":")
            if name not in results:  # A loop's gradient adds inputs to it afterwards.
                compute(by_name[name])
            result = results[name]
            if isinstance(result, list):
                return result[int(output.rpartition(":")[2] or 0)]
            if name in arguments or result == _GRADIENT:
                return result
            place = self._place_of(by_name[name].op, output)
            return f"{result}:{place}" if place else result

        for node in nodes:
            if node.name not in results:
                compute(node)
        return [value_of(each) for each in outputs]

    def _place_of(self, op: str, output: str) -> int:
        """A graph writes an op's second output as "1", and a function as "<its name>:0"."""
        name, _, index = output.rpartition(":")
        if not name:
            return int(index or 0)
        names = [each.name for each in self._graph.op_def_for_type(op).output_arg]
        return names.index(name) + int(index)

    def _result_of(self, node: Any, operands: list[str]) -> str | list[str]:
        op = node.op
        if op == "IdentityN" and "_gradient_op_type" in node.attr:
            # An optimizer's sum over the replicas has one too, but nothing differentiates that.
            self.has_custom_gradient |= not any(each.startswith(_GRADIENT) for each in operands)
        if op in _PASSING_ON:
            return operands
        if op in _CALLS:
            return self._call(node.attr["f"].func.name, operands)
        if self._skips_gradients and _is_gradient(node, operands):
            return _GRADIENT
        if op == "Const":
            return self._constant(tf.make_ndarray(node.attr["value"].tensor))
        if op == "ReadVariableOp":
            return self.state.get(operands[0], operands[0])
        if op == "Cast" and node.attr["SrcT"] == node.attr["DstT"]:
            return operands
        self._note_limit(op, operands)
        op, operands = self._in_usual_form(op, operands)
        values = [self.state.get(each, each) for each in operands]
        if op == "LookupTableFindV2":
            values[0] = self._table(operands[0], node)
        if any(each.HasField("func") or each.list.func for each in node.attr.values()):
            return self._control_flow(node, operands, values)
        result = _marked(of_parts(op, self._attributes(node), values), values)
        if op == "Sub":
            self._differences[result] = operands
        if not op.startswith(_READING):
            for place, operand in enumerate(operands):
                if operand in self.state:
                    self.state[operand] = f"{result} to {place}"
        return result

    def _in_usual_form(self, op: str, operands: list[str]) -> tuple[str, list[str]]:
        """Gives one form to the common ways of writing a square, a distance and a division."""
        if (op == "Pow" and self._scalars.get(operands[1]) == 2) or (
            op == "Mul" and operands[0] == operands[1]
        ):
            op, operands = "Square", operands[:1]
        elif op == "RealDiv" and self._scalars.get(operands[1]):
            reciprocal = np.asarray(1 / self._scalars[operands[1]])
            op, operands = "Mul", [operands[0], self._constant(reciprocal)]
        elif op == "Sub" and operands[1] in self._nearly_zero:
            operands = [operands[0], "nearly zero"]  # The mean of centred data is only rounding.
        if op in ("Square", "Abs") and operands[0] in self._differences:
            op = "SquaredDifference" if op == "Square" else "AbsoluteDifference"
            return op, sorted(self._differences[operands[0]])
        return op, sorted(operands) if op in _COMMUTATIVE else operands

    def _call(self, name: str, operands: Sequence[str]) -> list[str]:
        function = self._functions[name]
        names = [each.name for each in function.signature.input_arg]
        arguments = {name: f"argument {place}" for place, name in enumerate(names)}
        # What a function captures comes last, both among its arguments and among the operands.
        arguments.update(zip(reversed(names), reversed(operands), strict=False))
        outputs = [function.ret[each.name] for each in function.signature.output_arg]
        return self.run(function.node_def, arguments, outputs)

    def _control_flow(self, node: Any, operands: list[str], values: list[str]) -> str | list[str]:
        """Digests a condition, a loop or a data set's stage by one pass through each function."""
        before = dict(self.state)
        passes, written = [], set()
        for _, attribute in sorted(node.attr.items()):
            for function in [attribute.func] if attribute.func.name else attribute.list.func:
                outputs = self._call(function.name, operands)
                changed = [each for each in before if self.state[each] != before[each]]
                changed = [each for each in changed if tf_private.is_variable(self.resources[each])]
                results = [before.get(each, each) for each in outputs]
                passes.append((results, [self.state[each] for each in changed]))
                written.update(changed)
                self.state.update(before)
        result = of_parts(node.op.removeprefix("Stateless"), values, passes)
        for place, operand in enumerate(operands):
            if operand in written:
                self.state[operand] = f"{result} to {place}"
        if node.op.endswith("While"):  # It hands each resource back.
            return [each if each in before else f"{result}:{n}" for n, each in enumerate(operands)]
        return result

    def _constant(self, array: np.ndarray) -> str:
        if array.dtype.kind in "OS" and not array.ndim:
            text = os.fsdecode(array.item())
            if held_data.is_folder(text):
                self.folders.append(text)
            return of_parts(held_data.describe_path(text))
        digest = digests.of_constant(array)
        if array.dtype.kind == "f" and np.abs(array).max(initial=0) < _NEARLY_ZERO:
            self._nearly_zero.add(digest)
        if array.dtype.kind == "f" and not array.ndim:
            self._scalars[digest] = float(array)
        return digest

    def _note_limit(self, op: str, operands: Sequence[str]) -> None:
        constants = [each for each in operands if self._scalars.get(each)]
        if (constants or op == "Relu6") and _LIMITING.fullmatch(op):
            self.limits.add((op, *constants))

    def _table(self, handle: str, node: Any) -> str:
        if handle not in self.resources:
            return handle
        if handle not in self._tables:
            dtypes = tf.as_dtype(node.attr["Tin"].type), tf.as_dtype(node.attr["Tout"].type)
            entries = tf_private.table_entries(self.resources[handle], *dtypes)
            self._tables[handle] = rows.digest_in_any_order([each.numpy() for each in entries])
        return self._tables[handle]

    def _attributes(self, node: Any) -> list[tuple[str, str | bytes]]:
        found: list[tuple[str, str | bytes]] = []
        for name in sorted(node.attr):
            if name == "token":  # It stands for a Python function.
                function = tf_private.python_function(node.attr[name].s.decode())
                reading = python_code.read(function, reads_files=True)
                self.readings.append(reading)
                self.folders += reading.folders
                found.append((name, reading.digest()))
            elif name[0] != "_" and name not in _IDLE_ATTRIBUTES:
                found.append((name, node.attr[name].SerializeToString(deterministic=True)))
        return found


def _marked(result: str, operands: Sequence[str]) -> str:
    """Starts the digest of whatever is computed from a skipped gradient with that one's."""
    is_from_gradient = any(each.startswith(_GRADIENT) for each in operands)
    return f"{_GRADIENT}, {result}" if is_from_gradient else result


def _is_gradient(node: Any, operands: Sequence[str]) -> bool:
    is_sum_of_gradients = node.op == "AddN" and set(operands) == {_GRADIENT}
    return is_sum_of_gradients or "gradient_tape/" in node.name
