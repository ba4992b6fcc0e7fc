"""Copies a pipeline's traced function op by op, so that all of its draws come from one key.

Tracing the user's Python again would miss a `tf.function` that has been traced already, and would
see closures as they are now. A copy of the graph has neither fault.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from controller.compat import graphs, keras_compat, tf_private
from controller.exact import captured, python_calls, stateless
from controller.exact.identities import DrawNumbers
from controller.exact.stateless import Draw
from controller.types import ConcreteFunction

_Tensors = Sequence[tf.Tensor]

_SEEDED_STAGES = frozenset({"RandomDataset", "RandomDatasetV2", "ShuffleDatasetV3"})
_DRAWING_OPS = {*stateless.EQUIVALENTS, *python_calls.OPS, *_SEEDED_STAGES, "RngReadAndSkip"}
_COUNTING_PASSES = ("rerandomize_each_iteration", "reshuffle_each_iteration")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# A stage gives each element to the functions of these names, as their last arguments.
_FUNCTIONS_OF_ELEMENTS = ("f", "key_func", "predicate")
_INDEX = tf.TensorSpec([], tf.int64)
_SEED_RANGE = 2**31 - 1


def draws(function: ConcreteFunction) -> bool:
    """Returns whether a function draws random numbers, or calls Python code that may."""
    if not graphs.ops_in(function).isdisjoint(_DRAWING_OPS):
        return True
    keras_seeds = _keras_seeds(tf_private.variables_used_by(function))
    return bool(keras_seeds or captured.drawing_datasets(function, _DRAWING_OPS))


def run(
    function: ConcreteFunction,
    arguments: _Tensors,
    key: tf.Tensor | None,
    numbers: DrawNumbers,
    *,
    is_called_once: bool = False,
    is_cut: bool = False,
    is_filtered: bool = False,
) -> list[tf.Tensor]:
    """Traces a copy of a function. With a `key`, which is an integer, it draws only from that.

    Args:
      is_called_once: Whether each launch calls it once, since a later stage caches its results.
      is_cut: Whether it or a later stage may take a split. Then a captured data set that keeps one
        random order is left as it is, since the other splits are taken from that order too.
      is_filtered: Whether it or a later stage filters. Then one that caches draws is left too.
    """
    copier = _Copier(
        key=None if key is None else stateless.as_key(key),
        numbers=numbers,
        keras_seeds=_keras_seeds(tf_private.variables_used_by(function)),
        is_called_once=is_called_once,
    )
    captures = list(function.captured_inputs)
    if key is None:  # The copy may be copied again, and a Keras seed is known by its variable.
        for variable in function.variables:
            tf.compat.v1.get_default_graph().watch_variable(variable)
    else:
        for place, dataset in captured.drawing_datasets(function, _DRAWING_OPS).items():
            is_split = (is_cut and dataset.keeps_one_order) or (
                is_filtered and dataset.caches_draws
            )
            if not is_split:
                inner = dataclasses.replace(copier, keras_seeds=_keras_seeds(dataset.variables))
                captures[place] = inner.copy_dataset(dataset.unpacked)
    return copier.copy(function.graph, [*arguments, *captures])


class KeyedCopy(NamedTuple):
    """A copy of a function in which the stateful random ops draw from a key.

    Attributes:
      function: It takes the key, the flat arguments, and what the original captures.
      seeds: Those that its ops were given.
    """

    function: ConcreteFunction
    seeds: list[str]


_keyed_copies: MutableMapping[ConcreteFunction, KeyedCopy | None] = weakref.WeakKeyDictionary()


def keyed_copy(function: ConcreteFunction) -> KeyedCopy | None:
    """Returns a copy of a function that has stateful random ops, and None for any other."""
    if function not in _keyed_copies:
        numbers = DrawNumbers()
        with tf.init_scope():  # It serves every later call.
            copy = _drawing_copy(function, numbers, new_key=None)
        seeds = sorted(map(repr, numbers.seeds_of_ops))
        _keyed_copies[function] = None if copy is None else KeyedCopy(copy, seeds)
    return _keyed_copies[function]


def copy_that_draws_its_key(
    function: ConcreteFunction, new_key: Callable[[], tf.Tensor]
) -> ConcreteFunction | None:
    """Returns what `keyed_copy` does, but as a function that calls `new_key` and takes no key."""
    return _drawing_copy(function, DrawNumbers(), new_key)


def _drawing_copy(
    function: ConcreteFunction, numbers: DrawNumbers, new_key: Callable[[], tf.Tensor] | None
) -> ConcreteFunction | None:
    if graphs.ops_in(function).isdisjoint(stateless.EQUIVALENTS):
        return None

    def copy(key: tf.Tensor, *arguments: tf.Tensor) -> _Tensors:
        for original, argument in zip(function.inputs, arguments, strict=True):
            tf_private.describe_alike(original, argument)
        copier = _Copier(key=key, numbers=numbers, keras_seeds=frozenset(), keeps_generators=True)
        return copier.copy(function.graph, arguments)

    specs = _own_specs(function.graph, captures=[])
    if new_key is None:
        return _traced(copy, [tf.TensorSpec([1], tf.uint64), *specs])
    return _traced(lambda *arguments: copy(new_key(), *arguments), specs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Copier:
    """Adds the ops of a graph to the one that is being traced.

    Attributes:
      keras_seeds: The ids of the handles of Keras 3's seed variables.
      is_a_generator: Whether the graph gives the next item of `from_generator`.
      is_called_once: Whether each launch runs the graph once, since a later stage caches it.
      keeps_generators: Whether a `tf.random.Generator` goes on drawing from its own state.
    """

    key: tf.Tensor | None
    numbers: DrawNumbers
    keras_seeds: frozenset[int]
    is_a_generator: bool = False
    is_called_once: bool = False
    keeps_generators: bool = False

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

    def copy_dataset(self, dataset: captured.Unpacked) -> tf.Tensor:
        """Returns a copy of a captured data set."""
        arguments = [
            self._shared_cache(each) if isinstance(each, captured.Cache) else each
            for each in dataset.arguments
        ]
        return self.copy(dataset.graph, arguments)[0]

    def _shared_cache(self, cache: captured.Cache) -> tf.Tensor:
        """Returns the one copy of a cache. It has the same draws, whichever pass fills it."""

        @tf.autograph.experimental.do_not_convert
        def fill(_: tf.Tensor) -> tf.data.Dataset:
            repeats = any(op.type == "RepeatDataset" for op in cache.source.graph.get_operations())
            copier = dataclasses.replace(self, key=self._lasting_key(), is_called_once=not repeats)
            source = copier.copy_dataset(cache.source)
            return tf.data.experimental.from_variant(source, cache.element_spec)

        caches = self.numbers.caches
        if cache.identity not in caches:
            with tf.init_scope():
                caches[cache.identity] = (
                    tf.data.Dataset.range(1).flat_map(fill).cache(cache.filename)
                )
        return tf.data.experimental.to_variant(caches[cache.identity])

    def _lasting_key(self) -> tf.Tensor:
        return stateless.as_key(tf.constant(self.numbers.lasting_key))

    def _copy_op(self, op: tf.Operation, inputs: _Tensors) -> tf.Operation | _Tensors:
        if op.type == "Identity" and inputs[0].dtype == tf.resource:
            return inputs  # A seed's variable is known by its handle.
        replacement = None if self.key is None else self._replacement_for(op, inputs)
        if replacement is not None:
            return replacement
        for name in tf_private.functions_named_by(op):
            tf_private.declare_function(op, name)
        return tf_private.copy_op(op, inputs)

    def _replacement_for(self, op: tf.Operation, inputs: _Tensors) -> _Tensors | None:
        """Returns the outputs of ops that do what `op` does by the key, or None to copy it."""
        if op.type in stateless.EQUIVALENTS:
            draw = Draw(self.key, self.numbers.of_op(op))
            return tf.nest.flatten(stateless.EQUIVALENTS[op.type](draw, **_arguments(op, inputs)))
        if op.type in python_calls.OPS:
            return python_calls.seeded_call(
                op,
                inputs,
                self.key,
                self.numbers,
                is_a_generator=self.is_a_generator,
                is_read_once=self.is_called_once,
            )
        if op.type == "RngReadAndSkip" and not self.keeps_generators:  # It returns a state.
            return [Draw(self.key, self.numbers.of_generator(inputs[0])).integers(3)]
        if op.type in _SEEDED_STAGES:
            return self._seeded_stage(op, inputs)
        takes_a_keras_seed = any(id(tensor) in self.keras_seeds for tensor in inputs)
        if takes_a_keras_seed and op.type == "ReadVariableOp":
            return [self._keras_seed(inputs[0], op.outputs[0].dtype)]
        if takes_a_keras_seed and op.type.startswith("Assign"):
            return []
        if takes_a_keras_seed or tf_private.runs_any(op, _DRAWING_OPS):
            return self._control_flow(op, inputs)
        return None

    def _keras_seed(self, handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        draw = Draw(self.key, self.numbers.of_keras_seed(handle, dtype))
        return tf.cast(draw.integers(2) % _SEED_RANGE, dtype)

    def _seeded_stage(self, op: tf.Operation, inputs: _Tensors) -> _Tensors | None:
        """Gives seeds to a shuffle or a `Dataset.random` within a function, if it needs them.

        One of a captured data set does if it counts its passes, since all calls share that count.
        """
        arguments = _arguments(op, inputs)
        seeds = [tf.get_static_value(arguments[name]) for name in ("seed", "seed2")]
        counter = arguments.get("seed_generator")
        is_captured = counter is not None and not tf.is_symbolic_tensor(counter)
        counts_passes = any(arguments.get(name) for name in _COUNTING_PASSES)
        has_one_order = op.type == "ShuffleDatasetV3" and is_captured and not counts_passes
        if seeds == [0, 0] and has_one_order:
            draw = Draw(self._lasting_key(), self.numbers.of_one_order(counter))
        elif seeds == [0, 0]:
            draw = Draw(self.key, self.numbers.independent())
        elif is_captured and counts_passes:
            draw = Draw(self.key, self.numbers.of_stage(int(seeds[1]), counter))
        else:
            return None
        arguments["seed"], arguments["seed2"] = tf.unstack(draw.integers(2))
        if is_captured:
            arguments["seed_generator"] = tf.raw_ops.DummySeedGenerator()
        return [_make(op, arguments)]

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
        if "Dataset" in kind and any(name in op.node_def.attr for name in _FUNCTIONS_OF_ELEMENTS):
            return self._stage(op, inputs)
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
        captures = arguments["next_func_other_args"]
        copier = dataclasses.replace(self, is_a_generator=True)
        function = _traced(
            lambda *own: copier.copy(graph, [*own, *captures]), _own_specs(graph, captures)
        )
        for name in ("init_func", "finalize_func"):
            tf_private.declare_function(op, arguments[name].name)
        changes = {"next_func": function, "next_func_other_args": function.captured_inputs}
        return _make(op, arguments | changes)

    def _stage(self, op: tf.Operation, inputs: _Tensors) -> _Tensors:
        """Copies a stage within a function. Each element gets an index, which gives it its key."""
        arguments = _arguments(op, inputs)
        names = [each.name for each in op.op_def.attr if each.type == "func"]
        # The first function takes an element. That of a `scan` or a `reduce` first takes a state.
        specs = _own_specs(_graph_of(op, names[0]), arguments[_captures_of(names[0])])
        element = specs[len(arguments.get("initial_state", ())) :]
        elements = tf.data.experimental.from_variant(arguments["input_dataset"], tuple(element))
        numbered = tf.data.Dataset.zip(elements, self._indices())
        arguments["input_dataset"] = tf.data.experimental.to_variant(numbered)
        for name in names:
            function = self._of_numbered(op, name, arguments[_captures_of(name)], element)
            arguments |= {name: function, _captures_of(name): function.captured_inputs}
        if "deterministic" in arguments:
            arguments["deterministic"] = "true"
        if names != ["predicate"]:
            return tf.nest.flatten(_make(op, arguments))
        arguments["output_types"] = [*arguments["output_types"], _INDEX.dtype]
        arguments["output_shapes"] = [*arguments["output_shapes"], _INDEX.shape]
        return [_without_indices(_make(op, arguments), element)]

    def _of_numbered(
        self, op: tf.Operation, name: str, captures: _Tensors, element: Sequence[tf.TensorSpec]
    ) -> ConcreteFunction:
        """Copies one of a stage's functions, for elements that end in an index.

        A `group_by_reducer` keeps the last index in its state, for the function that ends a group.
        """
        graph = _graph_of(op, name)
        specs = _own_specs(graph, captures)
        is_of_a_reducer = "GroupByReducer" in op.type

        def call(index: tf.Tensor, own: _Tensors) -> _Tensors:
            results = self._for_index(index).copy(graph, [*own, *captures])
            gives_a_state = is_of_a_reducer and name in ("init_func", "reduce_func")
            return [*results, index] if gives_a_state else results

        def of_a_window(group: tf.Tensor, window: tf.Tensor) -> _Tensors:
            numbered = tf.data.experimental.from_variant(window, (tuple(element), _INDEX))
            _, first_index = numbered.take(1).get_single_element()
            return call(~first_index, [group, _without_indices(window, element)])

        def of_a_state(*own: tf.Tensor) -> _Tensors:
            state_size = len(specs) - len(element)
            return call(own[-1], [*own[:state_size], *own[state_size + 1 : -1]])

        if name in ("init_func", "window_size_func"):  # They are called once for each group.
            return _traced(lambda group: call(group, [group]), specs)
        if name != "reduce_func":
            return _traced(lambda *own: call(own[-1], own[:-1]), [*specs, _INDEX])
        if is_of_a_reducer:
            return _traced(of_a_state, [*specs[: -len(element)], _INDEX, *element, _INDEX])
        return _traced(of_a_window, specs)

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
        return tf.data.experimental.from_variant(indices, _INDEX)

    def _for_index(self, index: tf.Tensor) -> "_Copier":
        return dataclasses.replace(self, key=stateless.derived_key(self.key, index))


def _keras_seeds(variables: Sequence[tf.Variable]) -> frozenset[int]:
    seeds = filter(keras_compat.is_shared_seed, variables)
    return frozenset(id(seed.handle) for seed in seeds)


def _ops_behind(tensors: _Tensors) -> list[tf.Operation]:
    return [tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)]


def _captures_of(function: str) -> str:
    """Returns the name of the input in which a stage takes what one of its functions captures."""
    return f"{function}_other_arguments" if function.endswith("_func") else "other_arguments"


def _without_indices(numbered: tf.Tensor, element: Sequence[tf.TensorSpec]) -> tf.Tensor:
    dataset = tf.data.experimental.from_variant(numbered, (tuple(element), _INDEX))
    return tf.data.experimental.to_variant(dataset.map(without_key))


@tf.autograph.experimental.do_not_convert
def without_key(element: object, key: tf.Tensor) -> object:
    """Returns the first of a pair of an element and its key."""
    return element


def _graph_of(op: tf.Operation, attribute: str) -> tf.Graph:
    return tf_private.graph_of_function(op, op.get_attr(attribute).name)


def _own_specs(graph: tf.Graph, captures: _Tensors) -> list[tf.TensorSpec]:
    """Returns the specs of a function's arguments, which come before what it captures."""
    own = graph.inputs[: len(graph.inputs) - len(captures)]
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
