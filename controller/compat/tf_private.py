"""Every use of TensorFlow's private API. tests/compat guards them."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.util import nest as data_nest
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager import execute
from tensorflow.python.framework import auto_control_deps_utils, config
from tensorflow.python.ops import resource_variable_ops, script_ops
from tensorflow.python.saved_model import nested_structure_coder

_FAIL_ON_EXTERNAL_STATE, _IGNORE_EXTERNAL_STATE = 2, 1
_STAGE_SETTINGS = (
    *("batch_size", "drop_remainder", "count", "num_shards", "index", "block_length"),
    *("start", "stop", "step", "size", "shift", "stride"),
)
_SHUFFLE_SETTINGS = ("buffer_size", "reshuffle_each_iteration")
_MAX_READ = 64  # To make a kernel takes time by the square of its inputs. One serves all like it.


class DeferredSummaryWriter(tf.summary.SummaryWriter):
    """A writer that steps can be traced against before its directory exists."""

    def __init__(self) -> None:
        with tf.device("cpu:0"):
            self._resource = tf.raw_ops.SummaryWriter(shared_name=uuid.uuid4().hex)
        self._is_open = False

    def open(self, directory: str) -> None:
        tf.raw_ops.CreateSummaryFileWriter(
            writer=self._resource,
            logdir=directory,
            max_queue=100,
            flush_millis=120_000,
            filename_suffix=".v2",
        )
        self._is_open = True

    def write_event(self, serialized: bytes) -> None:
        tf.raw_ops.ImportEvent(writer=self._resource, event=serialized)

    def flush(self) -> None:
        if self._is_open:
            tf.raw_ops.FlushSummaryWriter(writer=self._resource)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            tf.raw_ops.CloseSummaryWriter(writer=self._resource)


def has_started() -> bool:
    """Then its devices and its cluster are fixed."""
    return eager_context.context()._context_handle is not None


def multi_worker_strategy_that_does_not_wait() -> tf.distribute.Strategy:
    """Without the coordination service, which takes over SIGTERM, and holds the GIL as it waits.

    The health checks that would replace it wait too, with no limit.
    """
    eager_context.context().configure_coordination_service(service_type="")
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
    return tf.distribute.MultiWorkerMirroredStrategy()


def expand_slurm_lists(nodes: str, tasks: str) -> tuple[list[str], list[int]]:
    """Such as "n[08-10]" and "2(x2),1". The public resolver mistakes the order of such nodes."""
    slurm = slurm_cluster_resolver
    return slurm.expand_hostlist(nodes), slurm.expand_tasks_per_node(tasks)


def is_deterministic() -> bool:
    return config.is_op_determinism_enabled()


def disable_determinism() -> None:
    config.disable_op_determinism()


def timestamp() -> tf.Tensor:
    """`tf.timestamp` fails after `enable_op_determinism`. No result of ours depends on the time."""
    if is_deterministic():
        return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
    return tf.timestamp()


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts the user's code within a function of ours, whose conversion would waste a second."""
    if isinstance(function, tf.types.experimental.PolymorphicFunction):  # Ours is one already.
        function = function.python_function
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted = autograph.convert(True, user_requested=False, conversion_ctx=enabled)(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return converted(*args, **kwargs)
        except Exception as error:
            # It now names the user's line. Rewritten again further out, it would lose its type.
            if vars(error).pop("ag_error_metadata", None):
                vars(error)["ag_pass_through"] = True
            raise

    return call


@contextlib.contextmanager
def unoptimized() -> Iterator[None]:
    """For a function that runs seldom. Grappler's time on a graph grows faster than its size."""
    current = eager_context.context()
    usual, settings = current.function_call_options, current.config
    settings.allow_soft_placement = True
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    current.function_call_options = eager_context.FunctionCallOptions(config_proto=settings)
    try:
        yield
    finally:
        current.function_call_options = usual


def serialize_iterator(iterator: tf.data.Iterator, *, exact: bool) -> tf.Tensor:
    """If `exact`, fails on state that the result would not hold, such as a random op's."""
    return tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=_FAIL_ON_EXTERNAL_STATE if exact else _IGNORE_EXTERNAL_STATE,
    )


def restore_iterator(iterator: tf.data.Iterator, serialized: tf.Tensor) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource, serialized=serialized
    )


def close_iterator(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """As dropping it would, whoever still holds it. Afterwards it is at its end."""
    with tf.device("cpu:0"):
        nothing = dataset.take(0)._variant_tensor
        tf.raw_ops.MakeIterator(dataset=nothing, iterator=iterator._iterator_resource)


def shuffles_in(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [stage for stage in _stages(dataset) if type(stage).__name__ == "_ShuffleDataset"]


def has_unseeded_shuffle(dataset: tf.data.Dataset) -> bool:
    """One made with no seed and no global seed, which draws its own in each process."""
    return any(not (int(each._seed) or int(each._seed2)) for each in shuffles_in(dataset))


def functions_in(dataset: tf.data.Dataset) -> list[Any]:
    """The concrete functions of a pipeline's `map`, `flat_map` and the like."""
    return [wrapper.function for stage in _stages(dataset) for wrapper in stage._functions()]


def cache_files(dataset: tf.data.Dataset) -> list[str]:
    """An empty name is a cache in memory."""
    caches = (stage for stage in _stages(dataset) if type(stage).__name__ == "CacheDataset")
    return [cache._filename.numpy().decode() for cache in caches]


def outline(dataset: tf.data.Dataset) -> str:
    """What must stay the same for a saved position to fit."""
    kinds = [type(stage).__name__ for stage in _stages(dataset)]
    buffers = [int(shuffle._buffer_size) for shuffle in shuffles_in(dataset)]
    specs = [f"{spec.dtype.name}{spec.shape}" for spec in tf.nest.flatten(dataset.element_spec)]
    return repr([kinds, buffers, specs, int(dataset.cardinality())])


def _stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    stages, pending = {}, [dataset]
    while pending:
        stage = pending.pop()
        if id(stage) not in stages:
            stages[id(stage)] = stage
            pending += stage._inputs()
    return list(stages.values())


@dataclasses.dataclass(frozen=True)
class Stage:
    """One stage of a pipeline.

    Attributes:
      kind: Such as "Map", for a parallel one too.
      settings: The numbers that decide what it yields, by name.
      functions: Its concrete functions.
      slices: What `from_tensor_slices` was given.
      constants: Other tensors that it was given, such as a CSV reader's file names.
      path: The folder of a data set that was saved.
      seeds: Those of a shuffle. Both are 0 if it has none.
    """

    kind: str
    settings: dict[str, Any]
    functions: list[Any]
    slices: Any
    constants: list[tf.Tensor]
    path: str | None
    seeds: tuple[int, int] | None


def describe_stages(dataset: tf.data.Dataset) -> list[Stage]:
    """Returns a pipeline's stages, each before those that it reads from."""
    own = vars(dataset)
    if isinstance(own.get("_impl"), tf.data.Dataset):  # A reader of files wraps a pipeline.
        return describe_stages(own["_impl"])
    kind = type(dataset).__name__.strip("_").removeprefix("Parallel").partition("Dataset")[0]
    names = [*_STAGE_SETTINGS, *(_SHUFFLE_SETTINGS if kind == "Shuffle" else ())]
    numbers = {name: tf.get_static_value(own[f"_{name}"]) for name in names if f"_{name}" in own}
    slices, constants = None, [own.get(name) for name in ("_filenames", "_padding_values")]
    if kind == "TensorSlice":
        specs = data_nest.map_structure(lambda spec: spec._batch(None), dataset.element_spec)
        slices = structure.from_compatible_tensor_list(specs, own["_tensors"])
    else:
        constants.append(own.get("_tensors"))
    stage = Stage(
        kind=kind,
        settings={name: np.asarray(value).tolist() for name, value in numbers.items()},
        functions=[wrapper.function for wrapper in dataset._functions()],
        slices=slices,
        constants=[each for each in tf.nest.flatten(constants) if isinstance(each, tf.Tensor)],
        path=own.get("_path") if kind == "Load" else None,
        seeds=(int(own["_seed"]), int(own["_seed2"])) if kind == "Shuffle" else None,
    )
    return [stage, *(each for source in dataset._inputs() for each in describe_stages(source))]


def python_function(token: str) -> Any:
    """Returns the function that a `py_function` or `numpy_function` op calls."""
    return script_ops._py_funcs.get(token)


def functions_wrapped_by(wrapper: Any) -> list[Any]:
    """Returns what one of TensorFlow's wrappers calls. For any other value it returns nothing."""
    if isinstance(wrapper, script_ops.EagerFunc):
        return [wrapper._func]
    if type(wrapper).__name__ == "_GeneratorState":
        return [wrapper._generator]
    if isinstance(wrapper, tf.types.experimental.PolymorphicFunction):
        return [wrapper.python_function]
    if not (inspect.isfunction(wrapper) and str(wrapper.__module__).startswith("tensorflow.")):
        return []
    held = inspect.getclosurevars(wrapper).nonlocals.values() if wrapper.__closure__ else ()
    return [each for each in held if callable(each) or type(each).__name__ == "_GeneratorState"]


def table_entries(handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> list[tf.Tensor]:
    return list(tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values))


def is_variable(handle: tf.Tensor) -> bool:
    """Returns whether a resource is a variable, and not a table or a summary writer."""
    return _content_of(handle) is not None


def global_seed() -> int | None:
    """Returns what `tf.random.set_seed` was last given, which Keras's `set_random_seed` calls."""
    return eager_context.global_seed()


def variables_used_by(function: Any, *, written: bool = False) -> list[tf.Variable]:
    """A concrete function's variables in order of first use, each replica's copy by itself.

    Its own `variables` come in no fixed order, and leave out a `tf.random.Generator`'s state.
    """
    graph = function.graph
    known = {id(one.handle): one for each in graph.variables for one in copies_of(each)}
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    skipped = {id(graph.inputs[index]) for index in read_only} if written else set()
    found = (
        known[id(handle)] if id(handle) in known else _variable_behind(handle)
        for handle, placeholder in graph.captures
        if handle.dtype == tf.resource and id(placeholder) not in skipped
    )
    return [variable for variable in found if variable is not None]


def reader_of(variables: Iterable[tf.Variable]) -> Callable[[], list[tf.Tensor]]:
    """Reads them eagerly, many to an op. Each value shares its buffer until the next write."""
    listed, alike = list(variables), collections.defaultdict(list)
    for place, variable in enumerate(listed):
        if type(variable) is resource_variable_ops.ResourceVariable:
            alike[variable.device, variable.dtype].append(place)
    calls = [
        (device, dtype, places, [listed[n].handle for n in places])
        for (device, dtype), every in alike.items()
        for places in (every[n : n + _MAX_READ] for n in range(0, len(every), _MAX_READ))
    ]

    def read() -> list[tf.Tensor]:
        values: dict[int, tf.Tensor] = {}
        for device, dtype, places, handles in calls:
            attrs = ("N", len(places), "dtypes", [dtype.as_datatype_enum] * len(places))
            with tf.device(device):
                found = execute.execute(
                    b"_ReadVariablesOp", len(places), handles, attrs, eager_context.context()
                )
            values.update(zip(places, found, strict=True))
        return [values[n] if n in values else each.read_value() for n, each in enumerate(listed)]

    return read


def read_to_host(variable: tf.Variable) -> tf.Tensor:
    """Makes no second copy on its device, as a plain read of one that is updated by row would."""
    with tf.device("cpu:0"):
        return copies_of(variable)[0].read_value_no_copy()


def with_variables_replaced(function: Any, replacements: Mapping[int, tf.Variable]) -> Any:
    """The concrete function, on other variables. `replacements` are by the id of each's handle."""
    other = copy.copy(function)
    other.set_external_captures(
        [
            replacements[id(each)].handle if id(each) in replacements else each
            for each in function._captured_inputs
        ]
    )
    return other


@contextlib.contextmanager
def updated_apart(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """A replica that is traced within it writes its own copy, and waits for no other."""
    aggregations = [each.aggregation for each in variables]
    for each in variables:
        each._aggregation = tf.VariableAggregation.NONE
    try:
        yield
    finally:
        for each, aggregation in zip(variables, aggregations, strict=True):
            each._aggregation = aggregation


def copies_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def _variable_behind(handle: tf.Tensor) -> tf.Variable | None:
    """None for another kind of resource, such as a table."""
    if (content := _content_of(handle)) is None:
        return None
    if content.dtype == tf.float32 and not content.shape.dim:  # The token that orders collectives.
        return None
    return resource_variable_ops.BaseResourceVariable(
        trainable=False, shape=content.shape, dtype=content.dtype, handle=handle
    )


def _content_of(handle: tf.Tensor) -> Any:
    contents = resource_variable_ops.get_eager_safe_handle_data(handle)
    is_one_tensor = contents is not None and len(contents.shape_and_type) == 1
    return contents.shape_and_type[0] if is_one_tensor else None


def serialize_specs(specs: Any) -> bytes:
    """Takes any nest of specs, ragged and sparse ones too."""
    return nested_structure_coder.encode_structure(specs).SerializeToString(deterministic=True)


def parse_specs(serialized: bytes) -> Any:
    return nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(serialized))


@contextlib.contextmanager
def eager_draws_seeded(seed: int) -> Iterator[None]:
    """Keeps what eager `tf.random` ops draw in here apart from the program's other draws."""
    with global_seed_preserved():
        eager_context.context()._rng = random.Random(seed)
        yield


@contextlib.contextmanager
def global_seed_preserved() -> Iterator[None]:
    """`tf.random.set_seed` could put back the seed, but not how far its draws had come."""
    current = eager_context.context()
    seed, draws = current._seed, getattr(current, "_rng", None)
    try:
        yield
    finally:
        current._seed, current._rng = seed, draws
