"""Copies a pipeline's traced function op by op, so that all of its draws come from one key.

Tracing the user's Python again would miss a `tf.function` that has been traced already, and would
see closures as they are now. A copy of the graph has neither fault.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import graphs, keras_compat, tf_private
from controller.exact import python_calls, stateless
from controller.exact.identities import DrawNumbers
from controller.exact.stateless import Draw
from controller.types import ConcreteFunction

_Tensors = Sequence[tf.Tensor]

_SEEDED_STAGES = frozenset({"RandomDataset", "RandomDatasetV2", "ShuffleDatasetV3"})
_DRAWING_OPS = {*stateless.EQUIVALENTS, *python_calls.OPS, *_SEEDED_STAGES, "RngReadAndSkip"}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_MAPPING_STAGES = (
    "FlatMapDataset",
    "InterleaveDataset",
    "MapDataset",
    "ParallelInterleaveDatasetV4",
    "ParallelMapDatasetV2",
)
_SEED_RANGE = 2**31 - 1


def draws(function: ConcreteFunction) -> bool:
    """Returns whether a function draws random numbers, or calls Python code that may."""
    return not graphs.ops_in(function).isdisjoint(_DRAWING_OPS) or bool(_keras_seeds(function))


def run(
    function: ConcreteFunction, arguments: _Tensors, key: tf.Tensor | None, numbers: DrawNumbers
) -> list[tf.Tensor]:
    """Traces a copy of a function. With a `key`, which is an integer, it draws only from that."""
    copier = _Copier(
        key=None if key is None else stateless.as_key(key),
        numbers=numbers,
        keras_seeds=_keras_seeds(function),
    )
    return copier.copy(function.graph, [*arguments, *function.captured_inputs])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Copier:
    """Adds the ops of a graph to the one that is being traced.

    Attributes:
      keras_seeds: The ids of the handles of Keras 3's seed variables.
      is_a_generator: Whether the graph gives the next item of `from_generator`.
    """

    key: tf.Tensor | None
    numbers: DrawNumbers
    keras_seeds: frozenset[int]
    is_a_generator: bool = False

    def copy(self, graph: tf.Graph, arguments: _Tensors) -> list[tf.Tensor]:
        """Returns the copy's outputs. The `arguments` include what the graph captures."""
        values = {old.name: new for old, new in zip(graph.inputs, arguments, strict=True)}
        made: dict[str, list[tf.Operation]] = {}  # What each of the graph's ops has become.
        for op in graph.get_operations():
            if op.outputs and op.outputs[0].name in values:
                continue
            earlier = [new for old in op.control_inputs for new in made.get(old.name, ())]
            with tf.control_dependencies(earlier), tf.device(op.device or None):
                result = self._copy_op(op, [values[tensor.name] for tensor in op.inputs])
            outputs = result.outputs if isinstance(result, tf.Operation) else result
            for old, new in zip(op.outputs, outputs, strict=True):
                tf_private.describe_alike(old, new)
                values[old.name] = new
            made[op.name] = [result] if isinstance(result, tf.Operation) else _ops_behind(outputs)
        return [values[tensor.name] for tensor in graph.outputs]

    def _copy_op(self, op: tf.Operation, inputs: _Tensors) -> tf.Operation | _Tensors:
        if op.type == "Identity" and inputs[0].dtype == tf.resource:
            return inputs  # A seed's variable is known by its handle.
        replacement = None if self.key is None else self._replacement_for(op, inputs)
        if replacement is not None:
            return replacement
        for name in _function_names(op):
            tf_private.declare_function(op, name)
        return tf_private.copy_op(op, inputs)

    def _replacement_for(self, op: tf.Operation, inputs: _Tensors) -> _Tensors | None:
        """Returns the outputs of ops that do what `op` does by the key, or None to copy it."""
        if op.type in stateless.EQUIVALENTS:
            draw = Draw(self.key, self.numbers.of_op(op))
            return tf.nest.flatten(stateless.EQUIVALENTS[op.type](draw, **_arguments(op, inputs)))
        if op.type in python_calls.OPS:
            draw = Draw(self.key, self.numbers.independent())
            return python_calls.seeded_call(op, inputs, draw, is_a_generator=self.is_a_generator)
        if op.type == "RngReadAndSkip":  # It returns the state of a `tf.random.Generator`.
            return [Draw(self.key, self.numbers.of_generator(inputs[0])).integers(3)]
        if op.type in _SEEDED_STAGES:
            return self._seeded_stage(op, inputs)
        takes_a_keras_seed = any(id(tensor) in self.keras_seeds for tensor in inputs)
        if takes_a_keras_seed and op.type == "ReadVariableOp":
            return [self._keras_seed(inputs[0], op.outputs[0].dtype)]
        if takes_a_keras_seed and op.type.startswith("Assign"):
            return []
        if takes_a_keras_seed or _calls_a_drawing_function(op):
            return self._control_flow(op, inputs)
        return None

    def _keras_seed(self, handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        draw = Draw(self.key, self.numbers.of_keras_seed(handle, dtype))
        return tf.cast(draw.integers(2) % _SEED_RANGE, dtype)

    def _seeded_stage(self, op: tf.Operation, inputs: _Tensors) -> _Tensors | None:
        """Gives seeds to a shuffle or a `Dataset.random` within a function, if it has none."""
        arguments = _arguments(op, inputs)
        if any(tf.get_static_value(arguments[name]) != 0 for name in ("seed", "seed2")):
            return None
        seed, seed2 = tf.unstack(Draw(self.key, self.numbers.independent()).integers(2))
        return [_make(op, arguments | {"seed": seed, "seed2": seed2})]

    def _control_flow(self, op: tf.Operation, inputs: _Tensors) -> _Tensors | None:
        """Copies an op that calls functions, some of which draw."""
        kind = op.type.removeprefix("Stateless")
        if kind in _CALLS:
            return self.copy(_graph_of(op, "f"), inputs)
        if kind == "If":
            names = [op.get_attr(name).name for name in ("then_branch", "else_branch")]
            return tf.nest.flatten(tf.cond(inputs[0], *self._branches(op, names, inputs[1:])))
        if kind == "Case":
            names = [function.name for function in op.get_attr("branches")]
            return tf.nest.flatten(tf.switch_case(inputs[0], self._branches(op, names, inputs[1:])))
        if kind == "While":
            return self._loop(op, inputs)
        if kind == "GeneratorDataset":
            return [self._generator(op, inputs)]
        if kind in _MAPPING_STAGES:
            return [self._mapping_stage(op, inputs)]
        return None

    def _branches(
        self, op: tf.Operation, names: Sequence[str], arguments: _Tensors
    ) -> list[Callable[[], _Tensors]]:
        branches = [tf_private.graph_of_function(op, name) for name in names]
        return [functools.partial(self.copy, branch, arguments) for branch in branches]

    def _loop(self, op: tf.Operation, inputs: _Tensors) -> _Tensors:
        """Copies a loop, with another key for each pass."""
        condition = _graph_of(op, "cond")
        body = _graph_of(op, "body")
        # The resources stay outside the loop, so that a seed's variable is known in it.
        carried = [place for place, tensor in enumerate(inputs) if tensor.dtype != tf.resource]

        def with_resources(values: _Tensors) -> _Tensors:
            by_place = dict(zip(carried, values, strict=True))
            return [by_place.get(place, tensor) for place, tensor in enumerate(inputs)]

        def goes_on(index: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
            return self._for_index(-2 - index).copy(condition, with_resources(values))[0]

        def take_pass(index: tf.Tensor, *values: tf.Tensor) -> _Tensors:
            results = self._for_index(index).copy(body, with_resources(values))
            return [index + 1, *(results[place] for place in carried)]

        _, *results = tf.while_loop(
            goes_on,
            take_pass,
            [tf.constant(0, tf.int64), *(inputs[place] for place in carried)],
            shape_invariants=[tf.TensorShape([]), *(body.inputs[place].shape for place in carried)],
            parallel_iterations=op.get_attr("parallel_iterations"),
        )
        return with_resources(results)

    def _generator(self, op: tf.Operation, inputs: _Tensors) -> tf.Tensor:
        """Copies the op behind `from_generator`, with seeds for the calls of its `next`."""
        arguments = _arguments(op, inputs)
        graph = _graph_of(op, "next_func")
        captured = arguments["next_func_other_args"]
        copier = dataclasses.replace(self, is_a_generator=True)
        function = _traced(
            lambda *own: copier.copy(graph, [*own, *captured]), _own_specs(graph, captured)
        )
        for name in ("init_func", "finalize_func"):
            tf_private.declare_function(op, arguments[name].name)
        changes = {"next_func": function, "next_func_other_args": function.captured_inputs}
        return _make(op, arguments | changes)

    def _mapping_stage(self, op: tf.Operation, inputs: _Tensors) -> tf.Tensor:
        """Copies a `map` or its like within a function, with another key for each element."""
        arguments = _arguments(op, inputs)
        graph = _graph_of(op, "f")
        captured = arguments["other_arguments"]
        specs = _own_specs(graph, captured)
        elements = tf.data.experimental.from_variant(arguments["input_dataset"], tuple(specs))
        numbered = tf.data.Dataset.zip(self._indices(), elements)
        function = _traced(
            lambda index, *own: self._for_index(index).copy(graph, [*own, *captured]),
            [tf.TensorSpec([], tf.int64), *specs],
        )
        changes = {
            "input_dataset": tf.data.experimental.to_variant(numbered),
            "f": function,
            "other_arguments": function.captured_inputs,
        }
        if "deterministic" in arguments:
            changes["deterministic"] = "true"
        return _make(op, arguments | changes)

    def _indices(self) -> tf.data.Dataset:
        """Returns endless random indices, which differ in each pass of a `repeat` after them."""
        seed, seed2 = tf.unstack(Draw(self.key).integers(2))
        indices = tf.raw_ops.RandomDatasetV2(
            seed=seed,
            seed2=seed2,
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            rerandomize_each_iteration=True,
            output_types=[tf.int64],
            output_shapes=[[]],
        )
        return tf.data.experimental.from_variant(indices, tf.TensorSpec([], tf.int64))

    def _for_index(self, index: tf.Tensor) -> "_Copier":
        return dataclasses.replace(self, key=stateless.derived_key(self.key, index))


def _keras_seeds(function: ConcreteFunction) -> frozenset[int]:
    seeds = filter(keras_compat.is_shared_seed, tf_private.variables_used_by(function))
    return frozenset(id(seed.handle) for seed in seeds)


def _ops_behind(tensors: _Tensors) -> list[tf.Operation]:
    return [tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)]


def _function_names(op: tf.Operation) -> Iterator[str]:
    """Yields the functions that an op's attributes name, such as a condition's branches."""
    for value in op.node_def.attr.values():
        functions = [value.func] if value.HasField("func") else value.list.func
        yield from (function.name for function in functions)


def _calls_a_drawing_function(op: tf.Operation) -> bool:
    for name in _function_names(op):
        for inner in tf_private.graph_of_function(op, name).get_operations():
            if inner.type in _DRAWING_OPS or _calls_a_drawing_function(inner):
                return True
    return False


def _graph_of(op: tf.Operation, attribute: str) -> tf.Graph:
    return tf_private.graph_of_function(op, op.get_attr(attribute).name)


def _own_specs(graph: tf.Graph, captured: _Tensors) -> list[tf.TensorSpec]:
    """Returns the specs of a function's arguments, which come before what it captures."""
    own = graph.inputs[: len(graph.inputs) - len(captured)]
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in own]


def _traced(function: Callable[..., _Tensors], specs: Sequence[tf.TensorSpec]) -> ConcreteFunction:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _arguments(op: tf.Operation, inputs: _Tensors) -> dict[str, Any]:
    """Returns the new inputs and the attributes of an op, by their names in `tf.raw_ops`."""
    arguments = {}
    inferred = set()
    remaining = list(inputs)
    for argument in op.op_def.input_arg:
        inferred |= {argument.type_attr, argument.type_list_attr}
        if argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
            arguments[argument.name] = [remaining.pop(0) for _ in range(count)]
        else:
            arguments[argument.name] = remaining.pop(0)
    names = [attribute.name for attribute in op.op_def.attr if attribute.name not in inferred]
    return arguments | {name: op.get_attr(name) for name in names}


def _make(op: tf.Operation, arguments: dict[str, Any]) -> tf.Tensor:
    """Adds an op of the same type, with other arguments."""
    return getattr(tf.raw_ops, op.type)(**arguments)
