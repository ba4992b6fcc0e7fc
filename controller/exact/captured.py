"""Turns a data set that a function captures into ops, which can be copied like any others.

The function holds only a tensor, and the Python objects of its stages may be gone.
"""

import weakref
from collections.abc import Collection, Iterable, MutableMapping
from typing import NamedTuple

import tensorflow as tf

from controller.compat import graphs, keras_compat, tf_data_private, tf_private
from controller.types import ConcreteFunction

_IGNORE_EXTERNAL_STATE = 1
_MAX_CONSTANT_BYTES = 1024
# Serializing takes a snapshot of these, which would not follow later changes.
_CHANGING = ("VarHandleOp", "MutableHashTable", "MutableDenseHashTable")
_CUTTING = frozenset({"ShardDataset", "SkipDataset", "TakeDataset", "WindowDataset"})
_SELECTING = frozenset({"FilterDataset", "TakeWhileDataset"})
_MAPPING = ("MapDataset", "ParallelMapDataset")


class Cache(NamedTuple):
    """A `cache` of draws, which all calls of the function share.

    Attributes:
      identity: Is the same wherever this cache is used.
      source: Makes the data set that fills it.
    """

    identity: bytes
    filename: bytes
    element_spec: tuple[tf.TensorSpec, ...]
    source: "Unpacked"


class Unpacked(NamedTuple):
    """A graph that makes a data set again, and the data, resources and caches that it is given."""

    graph: tf.Graph
    arguments: list[tf.Tensor | Cache]


class Drawing(NamedTuple):
    """A captured data set that draws.

    Attributes:
      variables: Those that its functions use.
      keeps_one_order: Whether all passes share a random order, by which splits may be cut.
      caches_draws: Whether all passes share random values, by which splits may be filtered.
    """

    unpacked: Unpacked
    variables: list[tf.Variable]
    keeps_one_order: bool
    caches_draws: bool


_by_function: MutableMapping[ConcreteFunction, dict[int, Drawing]] = weakref.WeakKeyDictionary()


def drawing_datasets(function: ConcreteFunction, drawing_ops: set[str]) -> dict[int, Drawing]:
    """Returns those captured data sets that draw and can be made again, by their places."""
    if function not in _by_function:
        with tf.init_scope():
            found = [_drawing(tensor, drawing_ops) for tensor in function.captured_inputs]
        _by_function[function] = {place: each for place, each in enumerate(found) if each}
    return _by_function[function]


def cuts_by_place(op_types: set[str]) -> bool:
    """Returns whether these ops may take a part of a data set by the places of its elements."""
    selects_by_place = "ZipDataset" in op_types and not _SELECTING.isdisjoint(op_types)
    return selects_by_place or not _CUTTING.isdisjoint(op_types)


def hides_unknown_draws(dataset: tf.data.Dataset) -> bool:
    """Returns whether a captured or element data set keeps an order or draws that have no key."""
    functions = tf_data_private.functions_in(dataset)
    holders = filter(tf_data_private.holds_datasets, tf_data_private.stages_in(dataset))
    tensors = [tensor for function in functions for tensor in function.captured_inputs]
    tensors += map(tf.data.experimental.to_variant, holders)
    for graph in filter(None, map(_serialized, tensors)):
        ops = _Ops(graph, drawing_ops=set())
        nodes = {node.name: node for node in graph.node}
        if any(
            _has_one_unknown_order(node, nodes) or ops.caches_draws(node) for node in graph.node
        ):
            return True
    return False


def _has_one_unknown_order(node: graphs.Node, nodes: graphs.Nodes) -> bool:
    """Returns whether it keeps one order of a shuffle with no seed, as a cache of one does too."""
    if _is_a_cache(node):
        return any(_is_an_unseeded_shuffle(each, nodes) for each in _needed_for([node.name], nodes))
    return _is_an_unseeded_shuffle(node, nodes) and not node.attr["reshuffle_each_iteration"].b


def _is_an_unseeded_shuffle(node: graphs.Node, nodes: graphs.Nodes) -> bool:
    if node.op != "ShuffleDatasetV3":
        return False
    seeds = [nodes[name].attr["value"].tensor for name in _sources(node)[2:4]]
    return not any(map(tf.make_ndarray, seeds))


def _drawing(tensor: tf.Tensor, drawing_ops: set[str]) -> Drawing | None:
    """Returns None unless the tensor is a data set that draws, and a copy can stand for it."""
    graph = _serialized(tensor)
    if graph is None:
        return None
    ops = _Ops(graph, drawing_ops)
    resources = ops.live_resources()
    if resources is None:
        return None
    has_keras_seed = any(map(keras_compat.is_shared_seed, resources.variables))
    if not has_keras_seed and drawing_ops.isdisjoint(ops.types_run_by(graph.node)):
        return None
    # Other draws would deal the examples of the other splits into this one.
    if any(ops.cuts_one_order(node) or ops.filters_cached_draws(node) for node in graph.node):
        return None
    (result,) = (node.input[0] for node in graph.node if node.op == "_Retval")
    return Drawing(
        unpacked=ops.unpacked(result, resources.handles),
        variables=resources.variables,
        keeps_one_order=any(map(ops.keeps_one_order, graph.node)),
        caches_draws=any(map(ops.caches_draws, graph.node)),
    )


def _serialized(tensor: tf.Tensor) -> tf.compat.v1.GraphDef | None:
    if tensor.dtype != tf.variant or tf.is_symbolic_tensor(tensor):
        return None
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tensor, external_state_policy=_IGNORE_EXTERNAL_STATE
        )
    except tf.errors.OpError:
        return None
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


class _Resources(NamedTuple):
    """The resources that a data set really uses, by the names of their snapshots' nodes."""

    handles: dict[str, tf.Tensor]
    variables: list[tf.Variable]


class _Ops:
    """The ops of one serialized data set."""

    def __init__(self, graph: tf.compat.v1.GraphDef, drawing_ops: set[str]) -> None:
        self._nodes = {node.name: node for node in graph.node}
        self._library = graph.library
        self._bodies = {each.signature.name: each.node_def for each in graph.library.function}
        self._drawing_ops = drawing_ops | {"AssignVariableOp"}  # So a Keras seed moves on.

    def types_run_by(self, nodes: Iterable[graphs.Node]) -> set[str]:
        """Returns the types of these ops, and of those in the functions that they call."""
        types = set()
        for node in nodes:
            types.add(node.op)
            for name in _functions_of(node):
                types |= self.types_run_by(self._bodies[name])
        return types

    def keeps_one_order(self, node: graphs.Node) -> bool:
        """Returns whether an op gives its elements in one random order, in every pass."""
        if not _is_a_cache(node):
            return _has_one_unknown_order(node, self._nodes)
        return self._draws(each for each in self._up_to(node) if not each.op.startswith(_MAPPING))

    def cuts_one_order(self, node: graphs.Node) -> bool:
        """Returns whether an op may take a part of such an order, by place."""
        own_types = self.types_run_by([node])
        if own_types.isdisjoint(_CUTTING | _SELECTING):
            return False
        earlier = self._up_to(node)
        zips = {each.op for each in earlier if each.op == "ZipDataset"}
        return cuts_by_place(own_types | zips) and any(map(self.keeps_one_order, earlier))

    def caches_draws(self, node: graphs.Node) -> bool:
        """Returns whether an op is a cache of what TensorFlow's random ops have drawn."""
        if not _is_a_cache(node):
            return False
        return not self.types_run_by(self._up_to(node)).isdisjoint(graphs.STATEFUL_RANDOM_OPS)

    def filters_cached_draws(self, node: graphs.Node) -> bool:
        """Returns whether an op may take a part of such a cache, by value."""
        return node.op == "FilterDataset" and any(map(self.caches_draws, self._up_to(node)))

    def live_resources(self) -> _Resources | None:
        """Finds the variables and mutable tables, through the functions that have captured them.

        It returns None if Python has freed such a function. A snapshot cannot take its place, since
        it does not tell one layer that is used twice from two layers with one seed.
        """
        found = _Resources(handles={}, variables=[])
        users = [node for node in self._nodes.values() if self._takes_a_changing_resource(node)]
        names = {name for node in users for name in _functions_of(node)}
        live = tf_data_private.live_functions(names) if names else {}
        if live.keys() != names:
            return None
        for node in users:
            functions = [live[name] for name in _functions_of(node)]
            captures = (tensor for function in functions for tensor in function.captured_inputs)
            handles = [tensor for tensor in captures if tensor.dtype == tf.resource]
            found.handles.update(zip(self._resources_of(node), handles, strict=True))
            for function in functions:
                found.variables.extend(tf_private.variables_used_by(function))
        return found

    def unpacked(self, result: str, handles: dict[str, tf.Tensor]) -> Unpacked:
        """Imports the ops behind a node. Data, tables and caches are not made in each call."""
        needed = _needed_for([result], self._nodes)
        caches = {
            node.name for node in needed if _is_a_cache(node) and self._draws(self._up_to(node))
        }
        stages = [
            node for node in _needed_for([result], self._nodes, caches) if "Dataset" in node.op
        ]
        given: dict[str, tf.Tensor | Cache] = {}
        costly = []
        for node in stages:
            if node.name in caches:
                given[node.name] = self._cache(node, handles)
                continue
            given |= {name: handles[name] for name in _sources(node) if name in handles}
            costly += [name for name in _sources(node) if _is_costly(self._nodes[name])]
        given |= self._computed([name for name in costly if name not in handles])

        nodes = dict(self._nodes)
        for name, value in given.items():
            dtype = tf.variant if isinstance(value, Cache) else value.dtype
            nodes[name] = tf.compat.v1.NodeDef(name=name, op="Placeholder")
            nodes[name].attr["dtype"].type = dtype.as_datatype_enum
        graph = tf.compat.v1.GraphDef(node=_needed_for([result], nodes), library=self._library)
        imported = tf_private.imported(graph, inputs=_outputs(given), outputs=_outputs([result]))
        return Unpacked(imported, list(given.values()))

    def _cache(self, node: graphs.Node, handles: dict[str, tf.Tensor]) -> Cache:
        source, *settings = _sources(node)
        values = [self._nodes[name].attr["value"].tensor for name in settings]
        dtypes = node.attr["output_types"].list.type
        shapes = map(tf.TensorShape, node.attr["output_shapes"].list.shape)
        return Cache(
            identity=b"".join(value.SerializeToString() for value in values),
            filename=tf.make_ndarray(values[0]).item(),
            element_spec=tuple(map(tf.TensorSpec, shapes, dtypes)),
            source=self.unpacked(source, handles),
        )

    def _computed(self, names: list[str]) -> dict[str, tf.Tensor]:
        """Returns the values of these nodes."""
        making = tf.compat.v1.GraphDef(node=_needed_for(names, self._nodes), library=self._library)
        values = tf.compat.v1.wrap_function(
            lambda: tf.import_graph_def(making, return_elements=_outputs(names)), []
        )()
        return dict(zip(names, values, strict=True))

    def _draws(self, nodes: Iterable[graphs.Node]) -> bool:
        return not self._drawing_ops.isdisjoint(self.types_run_by(nodes))

    def _up_to(self, node: graphs.Node) -> list[graphs.Node]:
        return _needed_for([node.name], self._nodes)

    def _takes_a_changing_resource(self, node: graphs.Node) -> bool:
        if not _functions_of(node):
            return False
        snapshots = _needed_for(self._resources_of(node), self._nodes)
        return any(each.op.startswith(_CHANGING) for each in snapshots)

    def _resources_of(self, node: graphs.Node) -> list[str]:
        return [name for name in _sources(node) if _is_a_resource(self._nodes[name])]


def _is_a_cache(node: graphs.Node) -> bool:
    return bool(node.op.startswith("CacheDataset"))


def _is_a_resource(node: graphs.Node) -> bool:
    """Returns whether a stage's input is a resource. An Identity stands for a snapshot of one."""
    if node.op != "Const":
        return bool(node.op == "Identity")
    return bool(node.attr["dtype"].type == tf.resource)


def _is_costly(node: graphs.Node) -> bool:
    """Returns whether a stage's input is data or a resource."""
    return _is_a_resource(node) or (node.op == "Const" and node.ByteSize() > _MAX_CONSTANT_BYTES)


def _functions_of(node: graphs.Node) -> list[str]:
    """Returns the functions that an op names. A stage takes their captures in this order."""
    names = []
    for attribute in sorted(node.attr, key=_in_order_of_captures):
        value = node.attr[attribute]
        functions = [value.func] if value.HasField("func") else value.list.func
        names += [function.name for function in functions]
    return names


def _in_order_of_captures(attribute: str) -> tuple[bool, bool, str]:
    return attribute != "key_func", attribute == "finalize_func", attribute


def _outputs(names: Iterable[str]) -> list[str]:
    return [f"{name}:0" for name in names]


def _sources(node: graphs.Node) -> list[str]:
    return [graphs.source_of(node, index).removeprefix("^") for index in range(len(node.input))]


def _needed_for(
    names: list[str], nodes: graphs.Nodes, given: Collection[str] = ()
) -> list[graphs.Node]:
    """Returns these nodes and all that go into them, but for what goes into the `given` ones."""
    needed = set()
    pending = list(names)
    while pending:
        node = nodes[pending.pop()]
        if node.name not in needed:
            needed.add(node.name)
            pending += [] if node.name in given else _sources(node)
    return [node for name, node in nodes.items() if name in needed]
