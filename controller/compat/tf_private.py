"""Holds every use of TensorFlow's private API, apart from tf.data's. tests/compat guards them."""

import collections
import contextlib
import copy
import inspect
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import execute
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import auto_control_deps_utils, config, ops, random_seed
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    handle_data_util,
    resource_variable_ops,
    script_ops,
)
from tensorflow.python.saved_model import function_deserialization, nested_structure_coder

from controller.types import ConcreteFunction, Nest

# The time to make a kernel grows with the square of its inputs, and one serves all reads like it.
_MAX_VARIABLES_PER_READ = 64
# The second kind is what a variable becomes if it is made while a function is traced.
_PLAIN_VARIABLES = (
    resource_variable_ops.ResourceVariable,
    polymorphic_function.UnliftedInitializerVariable,
)


class DeferredSummaryWriter(tf.summary.SummaryWriter):
    """A writer that steps can be traced against before its directory exists."""

    def __init__(self) -> None:
        with tf.device("cpu:0"):
            self._resource = tf.raw_ops.SummaryWriter(shared_name=uuid.uuid4().hex)
        self._is_open = False

    def open(self, directory: str) -> None:
        """Creates an event file in `directory`, to which all summaries then go."""
        tf.raw_ops.CreateSummaryFileWriter(
            writer=self._resource,
            logdir=directory,
            max_queue=100,
            flush_millis=120_000,
            filename_suffix=".v2",
        )
        self._is_open = True

    def write_event(self, serialized: bytes) -> None:
        """Writes a serialized `Event` proto as it is."""
        tf.raw_ops.ImportEvent(writer=self._resource, event=serialized)

    def flush(self) -> None:
        if self._is_open:
            tf.raw_ops.FlushSummaryWriter(writer=self._resource)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            tf.raw_ops.CloseSummaryWriter(writer=self._resource)


# The runtime.


def has_started() -> bool:
    """Returns whether TensorFlow has started, after which its devices and cluster are fixed."""
    return eager_context.context()._context_handle is not None


def multi_worker_strategy_that_does_not_wait(
    options: tf.distribute.experimental.CommunicationOptions,
) -> tf.distribute.Strategy:
    """Returns a MultiWorkerMirroredStrategy without the coordination service or health checks.

    The service takes over SIGTERM, and holds the GIL as it waits. The health checks that would
    replace it wait too, with no limit.
    """
    eager_context.context().configure_coordination_service(service_type="")
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def expand_slurm_lists(nodes: str, tasks: str) -> tuple[list[str], list[int]]:
    """Returns the hosts in a list such as "n[08-10]", and the counts in one such as "2(x2),1".

    The public resolver mistakes the order of such nodes.
    """
    hosts = slurm_cluster_resolver.expand_hostlist(nodes)
    task_counts = slurm_cluster_resolver.expand_tasks_per_node(tasks)
    return hosts, task_counts


def is_deterministic() -> bool:
    return config.is_op_determinism_enabled()


def disable_determinism() -> None:
    config.disable_op_determinism()


def timestamp() -> tf.Tensor:
    """Returns the time, also after `enable_op_determinism`, which makes `tf.timestamp` fail.

    That is safe because no result of ours depends on the time.
    """
    if is_deterministic():
        return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
    return tf.timestamp()


def is_traced_for_xla() -> bool:
    """Returns whether the op that is traced next will be in a function that XLA compiles."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the user's function with AutoGraph on, to be called from a trace that has it off.

    To convert our own function around it would waste a second.
    """
    if isinstance(function, tf.types.experimental.PolymorphicFunction):  # Ours is one already.
        function = function.python_function
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted = autograph.convert(True, user_requested=False, conversion_ctx=enabled)(function)

    def call(*args: object, **kwargs: object) -> Any:
        try:
            return converted(*args, **kwargs)
        except Exception as error:
            # It now names the user's line. Rewritten again further out, it would lose its type.
            if vars(error).pop("ag_error_metadata", None):
                vars(error)["ag_pass_through"] = True
            raise

    return call


def forget_custom_gradients(function: ConcreteFunction) -> None:
    """Lets a function that nobody will differentiate be freed, with the variables that it uses.

    `tf.custom_gradient` registers each use for the life of the process, and the entry holds the
    whole graph. A Keras 3 optimizer has one such use in every update.
    """
    for op in function.graph.get_operations():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            ops.gradient_registry._registry.pop(op.get_attr("_gradient_op_type").decode(), None)


# Specs.


def serialize_specs(specs: Nest) -> bytes:
    """Serializes any nest of specs, ragged and sparse ones too."""
    return nested_structure_coder.encode_structure(specs).SerializeToString(deterministic=True)


def parse_specs(serialized: bytes) -> Nest:
    """Returns the nest of specs that `serialize_specs` was given."""
    return nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(serialized))


# What a traced function calls and holds.


def python_function(token: str) -> object:
    """Returns the function that a `py_function` or `numpy_function` op calls."""
    return script_ops._py_funcs.get(token)


def python_function_of(op: tf.Operation) -> Callable[..., Any]:
    """Returns a function with the inputs and outputs of a `py_function` or `numpy_function` op."""
    function = script_ops._py_funcs.get(op.get_attr("token").decode())
    return function._func if isinstance(function, script_ops.EagerFunc) else function


def graph_of_function(op: tf.Operation, name: str) -> tf.Graph:
    """Returns the graph of a function that one of an op's attributes names."""
    return op.graph._get_function(name).graph


def functions_named_by(op: tf.Operation) -> Iterator[str]:
    """Yields the functions that an op's attributes name, such as a condition's branches."""
    for value in op.node_def.attr.values():
        functions = [value.func] if value.HasField("func") else value.list.func
        yield from (function.name for function in functions)


def runs_any(op: tf.Operation, op_types: set[str]) -> bool:
    """Returns whether an op is of one of these types, or calls a function that runs one."""
    called = (graph_of_function(op, name) for name in functions_named_by(op))
    inner = (each for graph in called for each in graph.get_operations())
    return op.type in op_types or any(runs_any(each, op_types) for each in inner)


def imported(
    definition: tf.compat.v1.GraphDef, *, inputs: Sequence[str], outputs: Sequence[str]
) -> tf.Graph:
    """Returns a function's graph, whose callees can be looked into. It changes `definition`.

    Args:
      inputs, outputs: The names of tensors.
    """
    suffix = uuid.uuid4().hex
    callees = function_deserialization.load_function_def_library(definition.library)
    definition.ClearField("library")
    for node in definition.node:
        function_deserialization.fix_node_def(node, callees, suffix)
    graph = tf.__internal__.FuncGraph("imported")
    with graph.as_default():
        for callee in callees.values():
            callee.add_to_graph(graph)
        tf.import_graph_def(definition, name="")
    graph.inputs = list(map(graph.get_tensor_by_name, inputs))
    graph.outputs = list(map(graph.get_tensor_by_name, outputs))
    return graph


def declare_function(op: tf.Operation, name: str) -> None:
    """Adds a function that `op` calls to the graph that is being traced."""
    tf.compat.v1.get_default_graph()._add_function_recursive(op.graph._get_function(name))


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Adds an op like `op`, but with other inputs, to the graph that is being traced."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    dtypes = [output.dtype for output in op.outputs]
    graph = tf.compat.v1.get_default_graph()
    copied = graph._create_op_internal(op.type, list(inputs), dtypes, attrs=attributes)
    copied._gradient_function = op._gradient_function  # That of a call is not in the registry.
    return copied


def describe_alike(original: tf.Tensor, copied: tf.Tensor) -> None:
    """Gives a traced tensor what is known of another: its shape, and that of any list in it."""
    if tf.is_symbolic_tensor(copied):
        copied.set_shape(original.shape)
        handle_data_util.copy_handle_data(original, copied)


def functions_wrapped_by(wrapper: Any) -> list[object]:
    """Returns what one of TensorFlow's wrappers calls. For any other value it returns nothing."""
    if isinstance(wrapper, script_ops.EagerFunc):
        return [wrapper._func]
    if _is_generator_state(wrapper):
        return [wrapper._generator]
    if isinstance(wrapper, tf.types.experimental.PolymorphicFunction):
        return [wrapper.python_function]
    is_from_tf = inspect.isfunction(wrapper) and str(wrapper.__module__).startswith("tensorflow.")
    if not is_from_tf or not wrapper.__closure__:
        return []
    held = inspect.getclosurevars(wrapper).nonlocals.values()
    return [value for value in held if callable(value) or _is_generator_state(value)]


def _is_generator_state(value: object) -> bool:
    """Returns whether it is the object in which `Dataset.from_generator` keeps its generator."""
    return type(value).__name__ == "_GeneratorState"


def table_entries(handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> list[tf.Tensor]:
    """Returns the keys and the values of the lookup table behind a handle."""
    return list(tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values))


# Variables.


def is_variable(handle: tf.Tensor) -> bool:
    """Returns whether a resource is a variable, and not a table or a summary writer."""
    return _shape_and_type(handle) is not None


def variables_used_by(function: ConcreteFunction, *, written: bool = False) -> list[tf.Variable]:
    """Returns a function's variables in order of first use, each replica's copy by itself.

    Its own `variables` come in no fixed order, and leave out a `tf.random.Generator`'s state.

    Args:
      written: Whether to leave out those that it only reads.
    """
    graph = function.graph
    known = {id(part.handle): part for variable in graph.variables for part in copies_of(variable)}
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    skipped = {id(graph.inputs[index]) for index in read_only} if written else set()
    used = []
    for handle, placeholder in graph.captures:
        if handle.dtype == tf.resource and id(placeholder) not in skipped:
            variable = known[id(handle)] if id(handle) in known else _variable_behind(handle)
            if variable is not None:
                used.append(variable)
    return used


class _GroupedRead(NamedTuple):
    """Variables of one device and dtype that one op reads, and their indices in a longer list."""

    device: str
    dtype: tf.DType
    indices: list[int]
    handles: list[tf.Tensor]

    def run(self) -> list[tf.Tensor]:
        count = len(self.handles)
        attrs = ("N", count, "dtypes", [self.dtype.as_datatype_enum] * count)
        with tf.device(self.device):
            context = eager_context.context()
            return execute.execute(b"_ReadVariablesOp", count, self.handles, attrs, context)


def reader_of(variables: Iterable[tf.Variable]) -> Callable[[], list[tf.Tensor]]:
    """Returns a function that reads the variables eagerly, many to an op.

    Each value shares its variable's buffer until the next write.
    """
    listed = list(variables)
    groups = _group_reads(listed)

    def read() -> list[tf.Tensor]:
        values: dict[int, tf.Tensor] = {}
        for group in groups:
            values.update(zip(group.indices, group.run(), strict=True))
        return [
            values[index] if index in values else variable.read_value()
            for index, variable in enumerate(listed)
        ]

    return read


def _group_reads(variables: Sequence[tf.Variable]) -> list[_GroupedRead]:
    """Groups the plain variables. Any other kind has to be read by itself."""
    indices_by_kind = collections.defaultdict(list)
    for index, variable in enumerate(variables):
        if type(variable) in _PLAIN_VARIABLES:
            indices_by_kind[variable.device, variable.dtype].append(index)
    groups = []
    for (device, dtype), alike in indices_by_kind.items():
        for start in range(0, len(alike), _MAX_VARIABLES_PER_READ):
            indices = alike[start : start + _MAX_VARIABLES_PER_READ]
            handles = [variables[index].handle for index in indices]
            groups.append(_GroupedRead(device, dtype, indices, handles))
    return groups


def read_to_host(variable: tf.Variable) -> tf.Tensor:
    """Reads a variable into the host's memory.

    It makes no second copy on the device, as a plain read of one that is updated by row would.
    """
    with tf.device("cpu:0"):
        return copies_of(variable)[0].read_value_no_copy()


def with_variables_replaced(
    function: ConcreteFunction, replacements: Mapping[int, tf.Variable]
) -> ConcreteFunction:
    """Returns a copy of a function that runs on other variables.

    Args:
      replacements: The new variables, each under the id of the handle of the one that it replaces.
    """
    captures = [
        replacements[id(captured)].handle if id(captured) in replacements else captured
        for captured in function._captured_inputs
    ]
    replaced = copy.copy(function)
    replaced.set_external_captures(captures)
    return replaced


@contextlib.contextmanager
def updated_apart(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Makes each replica that is traced in the block write its own copy, and wait for no other."""
    aggregations = [variable.aggregation for variable in variables]
    for variable in variables:
        variable._aggregation = tf.VariableAggregation.NONE
    try:
        yield
    finally:
        for variable, aggregation in zip(variables, aggregations, strict=True):
            variable._aggregation = aggregation


def copies_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """Returns each replica's copy of a distributed variable, or else the variable itself."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def _variable_behind(handle: tf.Tensor) -> tf.Variable | None:
    """Returns a variable for a handle, or None for another kind of resource, such as a table."""
    content = _shape_and_type(handle)
    if content is None:
        return None
    if content.dtype == tf.float32 and not content.shape.dim:
        return None  # It is the token that orders collectives.
    return variable_of(handle)


def variable_of(handle: tf.Tensor) -> tf.Variable:
    """Returns a variable that reads a variable's handle, even if its Python object has gone."""
    content = _shape_and_type(handle)
    return resource_variable_ops.BaseResourceVariable(
        trainable=False, shape=content.shape, dtype=content.dtype, handle=handle
    )


def _shape_and_type(handle: tf.Tensor) -> Any:
    """Returns the proto that describes a resource's tensor, or None unless it holds exactly one."""
    contents = resource_variable_ops.get_eager_safe_handle_data(handle)
    is_one_tensor = contents is not None and len(contents.shape_and_type) == 1
    return contents.shape_and_type[0] if is_one_tensor else None


def wrapping_scatters(
    op_types: Iterable[str], wrap: Callable[[str, Callable[..., Any]], Callable[..., Any]]
) -> contextlib.ExitStack:
    """Patches the functions by which TensorFlow makes these ops, until the result is closed.

    Args:
      wrap: Takes an op's type and its function, and returns the function to use.
    """
    patches = contextlib.ExitStack()
    for op_type in op_types:
        places = [
            (gen_resource_variable_ops, re.sub("(?<=[a-z])(?=[A-Z])", "_", op_type).lower()),
            (tf.raw_ops, op_type),
            (tf.compat.v2.raw_ops, op_type),  # tf_keras uses this module.
        ]
        for module, name in places:
            wrapped = wrap(op_type, getattr(module, name))
            patches.enter_context(mock.patch.object(module, name, wrapped))
    return patches


# Random state.


def global_seed() -> int | None:
    """Returns what `tf.random.set_seed` was last given, which Keras's `set_random_seed` calls."""
    return eager_context.global_seed()


def count_automatic_seeds(graph: tf.Graph) -> int:
    """Returns how many of a function's random ops were numbered for want of a seed of their own."""
    return random_seed._graph_to_seed_dict.get(graph, 0)


@contextlib.contextmanager
def with_global_seed(seed: int | None) -> Iterator[None]:
    """Has the ops and datasets that are made in the block take this for the global seed."""
    with global_seed_preserved():
        eager_context.context()._seed = seed
        yield


@contextlib.contextmanager
def eager_draws_seeded(seed: int) -> Iterator[None]:
    """Keeps what eager `tf.random` ops draw in here apart from the program's other draws."""
    with global_seed_preserved():
        eager_context.context()._rng = random.Random(seed)
        yield


@contextlib.contextmanager
def global_seed_preserved() -> Iterator[None]:
    """Puts back TensorFlow's global seed after the block, and how far its draws had come.

    `tf.random.set_seed` could put back only the seed.
    """
    context = eager_context.context()
    seed = context._seed
    generator = getattr(context, "_rng", None)
    try:
        yield
    finally:
        context._seed = seed
        context._rng = generator
