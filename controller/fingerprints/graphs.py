"""Digests what a traced function computes.

It runs the graph on digests in place of tensors: each op's result is a digest of its type, its
attributes and its operands. So names, the order of independent statements, and ops that reach no
output and no variable (a print, a summary, an assertion) make no difference.
"""

import dataclasses
import os
import re
from collections.abc import Container, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from controller.compat import graphs, tf_private
from controller.data import rows
from controller.fingerprints import digests, held_data, python_code
from controller.fingerprints.digests import of_parts
from controller.fingerprints.input_forms import InputForms
from controller.types import ConcreteFunction

_Node: TypeAlias = tf.compat.v1.NodeDef

_PASSING_ON = frozenset({"Identity", "IdentityN", "EnsureShape", "CheckNumerics", "Snapshot"})
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_CONDITIONS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_COMMUTATIVE = frozenset({"AddN", "Mul", "Maximum", "Minimum", "SquaredDifference"})
_READING = (*graphs.READING_OPS, "VarIsInitializedOp", "LookupTableFind", "LookupTableSize")
_LIMITING = re.compile("Relu6|Minimum|Maximum|ClipByValue|Greater(Equal)?|Less(Equal)?")
# TensorFlow derives a random op's seeds from how many ops came before it.
_IDLE_ATTRIBUTES = frozenset(
    {"seed", "seed2", "metadata", "shared_name", "output_shapes", "parallel_iterations"}
)
_GRADIENT = "a gradient"
_NEARLY_ZERO = 1e-5
_MAX_TERMS = 64  # A longer sum counts as one term of the next.


@dataclasses.dataclass(frozen=True)
class Computation:
    """What a function computes, as digests.

    Attributes:
      outputs: One for each of its outputs.
      writes: The new value of each variable that it writes, by the id of the variable's handle.
      limits: The constants that it clips or compares values to, which few inputs may reach.
      readings: What was found in each Python function that it calls.
      captured_arrays: The arrays that it holds as tensors.
      folders: The folders that it, or a Python function of it, names.
      resources: The handles of the variables and tables that it captures.
    """

    outputs: list[str]
    writes: dict[int, str]
    limits: str
    readings: list[python_code.Reading]
    captured_arrays: list[np.ndarray]
    folders: list[str]
    resources: list[tf.Tensor]

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that it, or a Python function of it, uses."""
        handles = filter(tf_private.is_variable, self.resources)
        in_python = [variable for reading in self.readings for variable in reading.variables]
        return [*map(tf_private.variable_of, handles), *in_python]

    @property
    def whole(self) -> str:
        """One digest of the outputs and the writes."""
        return of_parts(self.outputs, sorted(self.writes.values()))


def describe(
    function: ConcreteFunction,
    variables: Mapping[str, tf.Variable],
    *,
    skips_gradients: bool = False,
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
    arguments = {
        tensor.op.name: interpreter.forms.add_input(f"input {place}", tensor.shape)
        for place, tensor in enumerate(graph.inputs)
    }
    for captured, placeholder in graph.captures:
        arguments[placeholder.op.name] = interpreter.capture(captured, keys.get(id(captured)))
    before = dict(interpreter.state)
    output_names = [tensor.name for tensor in graph.outputs]
    outputs = interpreter.run(interpreter.nodes, arguments, output_names)
    has_gradient_penalty = bool(outputs) and outputs[0].startswith(_GRADIENT)
    if skips_gradients and (has_gradient_penalty or interpreter.has_custom_gradient):
        return describe(function, variables)
    writes = {
        id(interpreter.resources[handle]): interpreter.state[handle]
        for handle in interpreter.variables_changed_since(before)
    }
    return Computation(
        outputs=outputs,
        writes=writes,
        limits=of_parts(sorted(interpreter.limits)),
        readings=interpreter.readings,
        captured_arrays=interpreter.captured_arrays,
        folders=interpreter.folders,
        resources=list(interpreter.resources.values()),
    )


class _Interpreter:
    """Runs GraphDef nodes on digests.

    Attributes:
      resources: The variables and tables that the function captures, each under a handle of ours.
      state: By handle, the digest of what each holds now.
      forms: Follows the function's inputs through casts and reshapes.
    """

    def __init__(self, graph: tf.Graph, skips_gradients: bool) -> None:
        definition = graph.as_graph_def()
        self.nodes = definition.node
        self.resources: dict[str, tf.Tensor] = {}
        self.state: dict[str, str] = {}
        self.forms = InputForms()
        self.limits: set[tuple[str, ...]] = set()
        self.readings: list[python_code.Reading] = []
        self.folders: list[str] = []
        self.captured_arrays: list[np.ndarray] = []
        self.has_custom_gradient = False
        self._graph = graph
        self._functions = {
            function.signature.name: function for function in definition.library.function
        }
        self._skips_gradients = skips_gradients
        self._scalars: dict[str, float] = {}  # The values of the digests that are constants.
        self._nearly_zero: set[str] = set()
        self._differences: dict[str, Sequence[str]] = {}  # The operands of each Sub.
        self._sums: dict[str, Sequence[str]] = {}  # The terms of each sum.
        self._tables: dict[str, str] = {}  # The digest of each lookup table's entries, by handle.
        bodies = [self.nodes, *(function.node_def for function in self._functions.values())]
        inserts = (node for body in bodies for node in body if node.op == "LookupTableInsertV2")
        # The types of the keys and values of the tables that the function fills as it runs.
        self._filled = {(node.attr["Tin"].type, node.attr["Tout"].type) for node in inserts}

    def capture(self, tensor: tf.Tensor, key: str | None) -> str:
        """Returns what stands for a captured tensor: a handle for a resource, or else a digest."""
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
        self, nodes: Sequence[_Node], arguments: Mapping[str, str], outputs: Sequence[str]
    ) -> list[str]:
        """Returns the digests of `outputs`. The nodes are in the order in which they were made."""
        results: dict[str, str | list[str]] = dict(arguments)
        by_name = {node.name: node for node in nodes}

        def compute(node: _Node) -> None:
            # An input that starts with "^" is a control dependency, which carries no value.
            operands = [value_of(reference) for reference in node.input if reference[0] != "^"]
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
        return [value_of(reference) for reference in outputs]

    def variables_changed_since(self, before: Mapping[str, str]) -> list[str]:
        """Returns the handles of the variables that have been written since that `state`."""
        changed = [handle for handle in before if self.state[handle] != before[handle]]
        return [handle for handle in changed if tf_private.is_variable(self.resources[handle])]

    def _place_of(self, op: str, output: str) -> int:
        """Returns which of an op's outputs is meant.

        A graph writes an op's second output as "1", and a function as "<its name>:0".
        """
        name, _, index = output.rpartition(":")
        if not name:
            return int(index or 0)
        names = [argument.name for argument in self._graph.op_def_for_type(op).output_arg]
        return names.index(name) + int(index)

    def _result_of(self, node: _Node, operands: list[str]) -> str | list[str]:
        """Returns one digest for all of a node's outputs, or a list with one for each."""
        op = node.op
        if op == "IdentityN" and "_gradient_op_type" in node.attr:
            # An optimizer's sum over the replicas has one too, but nothing differentiates that.
            self.has_custom_gradient |= not _any_from_gradient(operands)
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
        if reformed := self.forms.result_of(node, operands):
            return [reformed]

        self._note_limit(op, operands)
        op, operands = self._in_usual_form(op, operands)
        # A resource counts for what it holds now.
        values = [self.state.get(operand, operand) for operand in operands]
        if op == "LookupTableFindV2":
            values[0] = self._table(operands[0], node)
        if op in _CONDITIONS:
            return self._condition(node, operands)
        if _has_functions(node):
            return self._control_flow(node, operands, values)

        result = of_parts(op, [] if op == "AddN" else self._attributes(node), values)
        if _any_from_gradient(values):
            result = f"{_GRADIENT}, {result}"
        self.forms.note_result(result, op, operands)
        if op == "Sub":
            self._differences[result] = operands
        if op == "AddN" and len(operands) <= _MAX_TERMS:
            self._sums[result] = operands
        if not op.startswith(_READING):
            self._write(result, operands, handles=self.state)
        return result

    def _write(self, result: str, operands: Sequence[str], *, handles: Container[str]) -> None:
        """Records that the op with this `result` has changed those operands that are `handles`."""
        for place, operand in enumerate(operands):
            if operand in handles:
                self.state[operand] = f"{result} to {place}"

    def _in_usual_form(self, op: str, operands: list[str]) -> tuple[str, list[str]]:
        """Gives one form to the common ways to write a sum, a square, a distance or a division."""
        is_second_power = op == "Pow" and self._scalars.get(operands[1]) == 2
        is_times_itself = op == "Mul" and operands[0] == operands[1]
        if is_second_power or is_times_itself:
            op = "Square"
            operands = operands[:1]
        elif op == "RealDiv" and self._scalars.get(operands[1]):
            reciprocal = np.asarray(1 / self._scalars[operands[1]])
            op = "Mul"
            operands = [operands[0], self._constant(reciprocal)]
        elif op == "Sub" and operands[1] in self._nearly_zero:
            operands = [operands[0], "nearly zero"]  # The mean of centred data is only rounding.
        if op in ("Square", "Abs") and operands[0] in self._differences:
            op = "SquaredDifference" if op == "Square" else "AbsoluteDifference"
            return op, sorted(self._differences[operands[0]])
        if op == "AddV2":
            op = "AddN"
        if op == "AddN":  # Losses are added up in the order of their dict.
            operands = [term for each in operands for term in self._sums.get(each, [each])]
        if op in _COMMUTATIVE:
            operands = sorted(operands)
        return op, operands

    def _call(self, name: str, operands: Sequence[str]) -> list[str]:
        """Runs a function of the graph's library, and returns the digests of its outputs."""
        function = self._functions[name]
        names = [argument.name for argument in function.signature.input_arg]
        arguments = {name: f"argument {place}" for place, name in enumerate(names)}
        # What a function captures comes last, both among its arguments and among the operands.
        arguments.update(zip(reversed(names), reversed(operands), strict=False))
        outputs = [function.ret[output.name] for output in function.signature.output_arg]
        return self.run(function.node_def, arguments, outputs)

    def _condition(self, node: _Node, operands: list[str]) -> list[str]:
        """Digests each output of a condition by itself, so that it does not depend on the rest."""
        choice = operands[0]
        before = dict(self.state)
        outputs = []
        states = []
        for name in _function_names(node):
            outputs.append([before.get(each, each) for each in self._call(name, operands)])
            states.append(dict(self.state))
            self.state.update(before)  # Each branch starts from the same state.
        for handle, value in before.items():
            in_branches = [state[handle] for state in states]
            if set(in_branches) != {value}:
                self.state[handle] = of_parts(choice, in_branches)
        return [of_parts(choice, in_branches) for in_branches in zip(*outputs, strict=True)]

    def _control_flow(self, node: _Node, operands: list[str], values: list[str]) -> str | list[str]:
        """Digests a loop or a data set's stage by one pass through each function."""
        before = dict(self.state)
        passes = []
        written = set()
        for name in _function_names(node):
            outputs = self._call(name, operands)
            changed = self.variables_changed_since(before)
            results = [before.get(output, output) for output in outputs]
            passes.append((results, [self.state[handle] for handle in changed]))
            written.update(changed)
            self.state.update(before)  # Each function starts from the same state.
        result = of_parts(node.op.removeprefix("Stateless"), values, passes)
        self._write(result, operands, handles=written)
        if not node.op.endswith("While"):
            return result
        # A loop hands each resource back.
        return [
            operand if operand in before else f"{result}:{place}"
            for place, operand in enumerate(operands)
        ]

    def _constant(self, array: np.ndarray) -> str:
        """Returns a constant's digest, and notes what later ops need to know of its value."""
        if array.dtype.kind in "OS" and not array.ndim:
            text = os.fsdecode(array.item())
            if held_data.is_folder(text):
                self.folders.append(text)
            return of_parts(held_data.describe_path(text))
        digest = digests.of_constant(array)
        self.forms.note_constant(digest, array)
        if array.dtype.kind == "f":
            if np.abs(array).max(initial=0) < _NEARLY_ZERO:
                self._nearly_zero.add(digest)
            if not array.ndim:
                self._scalars[digest] = float(array)
        return digest

    def _note_limit(self, op: str, operands: Sequence[str]) -> None:
        """Notes an op that clips or compares values to a constant other than 0."""
        constants = [operand for operand in operands if self._scalars.get(operand)]
        if (constants or op == "Relu6") and _LIMITING.fullmatch(op):
            self.limits.add((op, *constants))

    def _table(self, handle: str, node: _Node) -> str:
        """Returns a digest of the entries of the table that `node` looks values up in."""
        if handle not in self.resources:
            return handle
        if (node.attr["Tin"].type, node.attr["Tout"].type) in self._filled:
            return "a table that it fills"  # Its entries are state, as in a tokenizer's cache.
        if handle not in self._tables:
            key_dtype = tf.as_dtype(node.attr["Tin"].type)
            value_dtype = tf.as_dtype(node.attr["Tout"].type)
            entries = tf_private.table_entries(self.resources[handle], key_dtype, value_dtype)
            self._tables[handle] = rows.digest_in_any_order([column.numpy() for column in entries])
        return self._tables[handle]

    def _attributes(self, node: _Node) -> list[tuple[str, str | bytes]]:
        """Returns those of a node's attributes that bear on its result."""
        found: list[tuple[str, str | bytes]] = []
        for name in sorted(node.attr):
            if name == "token":  # It stands for a Python function.
                function = tf_private.python_function(node.attr[name].s.decode())
                reading = python_code.read(function, reads_files=True)
                self.readings.append(reading)
                self.folders += reading.folders
                found.append((name, _describe_reading(reading)))
            elif name[0] != "_" and name not in _IDLE_ATTRIBUTES:
                found.append((name, node.attr[name].SerializeToString(deterministic=True)))
        return found


def _has_functions(node: _Node) -> bool:
    return any(value.HasField("func") or value.list.func for value in node.attr.values())


def _function_names(node: _Node) -> list[str]:
    """Returns the functions that a node's attributes name, such as a condition's branches."""
    names = []
    for _, attribute in sorted(node.attr.items()):
        functions = [attribute.func] if attribute.func.name else attribute.list.func
        names += [function.name for function in functions]
    return names


def _any_from_gradient(operands: Sequence[str]) -> bool:
    """Returns whether any comes from a skipped gradient, as the start of its digest shows."""
    return any(operand.startswith(_GRADIENT) for operand in operands)


def _is_gradient(node: _Node, operands: Sequence[str]) -> bool:
    is_sum_of_gradients = node.op == "AddN" and set(operands) == {_GRADIENT}
    return is_sum_of_gradients or "gradient_tape/" in node.name


def _describe_reading(reading: python_code.Reading) -> str:
    """Digests Python code. Unless it lists a folder, the examples name the files that it reads."""
    if held_data.lists_files(reading.called):
        folders = [held_data.describe_data_folder(each, reading.called) for each in reading.folders]
    else:
        folders = list(map(held_data.describe_path, reading.folders))
    folders += held_data.describe_spelt_files(reading.texts, reading.called)
    return of_parts(reading.digest(), folders)
