"""Holds every use of tf.data's private API. tests/compat guards them."""

import dataclasses
import gc
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.data.util import nest as data_nest
from tensorflow.python.data.util import structure
from tensorflow.python.eager.polymorphic_function import concrete_function

from controller.compat import graphs
from controller.types import ConcreteFunction, Json, Nest

# Takes a traced function of a stage, its flat arguments and a key or None. Returns its results.
FunctionRunner: TypeAlias = Callable[
    [ConcreteFunction, Sequence[tf.Tensor], tf.Tensor | None], Sequence[tf.Tensor]
]

_IGNORE_EXTERNAL_STATE = 1
_STAGE_SETTINGS = (
    "batch_size",
    "drop_remainder",
    "count",
    "num_shards",
    "index",
    "block_length",
    "start",
    "stop",
    "step",
    "size",
    "shift",
    "stride",
)
_SHUFFLE_SETTINGS = ("buffer_size", "reshuffle_each_iteration")
_MAX_BYTES_SERIALIZED = 16 << 20
# These are the parameters in which a stage's class takes the datasets that it reads.
_INPUT_PARAMETERS = (
    "data_inputs",
    "dataset",
    "dataset_to_concatenate",
    "datasets",
    "input_dataset",
    "selector_input",
)
# A stage keeps each of its arguments under the parameter's name with an underscore, but for these.
_KEPT_AS = {
    "dataset": "_input_dataset",
    "options": "_options_attr",
    "rerandomize_each_iteration": "_rerandomize",
    "sloppy": "_deterministic",
}


# Iterators and stages.


def serialize_iterator(iterator: tf.data.Iterator) -> tf.Tensor:
    """Returns an iterator's position as a tensor. It holds no variable and no state of Python's."""
    return tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
    )


def restore_iterator(iterator: tf.data.Iterator, serialized: tf.Tensor) -> None:
    """Moves an iterator to a position from `serialize_iterator`."""
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource, serialized=serialized
    )


def close_iterator(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Releases an iterator as dropping it would, whoever still holds it. It is then at its end."""
    with tf.device("cpu:0"):
        empty = dataset.take(0)._variant_tensor
        tf.raw_ops.MakeIterator(dataset=empty, iterator=iterator._iterator_resource)


def shuffles_in(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns a pipeline's `shuffle` stages."""
    return [stage for stage in stages_in(dataset) if type(stage).__name__ == "_ShuffleDataset"]


def epoch_counters_in(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the stages that count their passes: the shuffles, and then the random sources."""
    sources = [stage for stage in stages_in(dataset) if kind_of(stage) == "Random"]
    return [*shuffles_in(dataset), *filter(changes_each_epoch, sources)]


def has_unseeded_shuffle(dataset: tf.data.Dataset) -> bool:
    """Returns whether a shuffle was made with no seed and no global seed.

    Such a shuffle draws a seed of its own in each process.
    """
    return any(seeds_of(stage) == (0, 0) for stage in stages_in(dataset))


def hides_stages(dataset: tf.data.Dataset) -> bool:
    """Returns whether it has a data set that a function captures, or that is an element."""
    captured = (tensor for each in functions_in(dataset) for tensor in each.captured_inputs)
    captures_one = any(tensor.dtype == tf.variant for tensor in captured)
    return captures_one or any(map(holds_datasets, stages_in(dataset)))


def holds_datasets(stage: tf.data.Dataset) -> bool:
    """Returns whether it is a source whose elements are data sets."""
    specs = tf.nest.flatten(stage.element_spec)
    yields_datasets = any(isinstance(spec, tf.data.DatasetSpec) for spec in specs)
    return yields_datasets and kind_of(stage) in ("Tensor", "TensorSlice")


def mixes_until_all_end(dataset: tf.data.Dataset) -> bool:
    """Returns whether a `sample_from_datasets` or its like may outlast an input, and then end.

    Restored after one input has ended, such a stage counts that input as alive. It then never finds
    its own end, and spins for ever.
    """
    if "DirectedInterleaveDataset" in graphs.ops_in(*functions_in(dataset)):
        return True
    for stage in map(unwrapped, stages_in(dataset)):
        if kind_of(stage) == "DirectedInterleave" and not stage._stop_on_empty_dataset:
            lengths = [int(each.cardinality()) for each in stage._data_inputs]
            if tf.data.INFINITE_CARDINALITY not in lengths:
                return True
    return False


def functions_in(dataset: tf.data.Dataset) -> list[ConcreteFunction]:
    """Returns the functions of a pipeline's `map`, `flat_map` and the like."""
    return [function for stage in stages_in(dataset) for function in own_functions(stage)]


def live_functions(names: Collection[str]) -> dict[str, ConcreteFunction]:
    """Returns those of the traced functions with these names that Python still holds."""
    gc.collect()  # Or the answer would depend on when garbage was last collected.
    kind = concrete_function.ConcreteFunction
    functions = (each for each in gc.get_objects() if type(each) is kind)
    return {name: each for each in functions if (name := each.name.decode()) in names}


def cache_files(dataset: tf.data.Dataset) -> list[str]:
    """Returns the file name of each of a pipeline's caches. An empty name is a cache in memory."""
    caches = (stage for stage in stages_in(dataset) if type(stage).__name__ == "CacheDataset")
    return [cache._filename.numpy().decode() for cache in caches]


def outline(dataset: tf.data.Dataset) -> str:
    """Describes the parts of a pipeline that must stay the same for a saved position to fit."""
    kinds = [type(stage).__name__ for stage in stages_in(dataset)]
    buffer_sizes = [int(shuffle._buffer_size) for shuffle in shuffles_in(dataset)]
    leaves = tf.nest.flatten(dataset.element_spec)
    # An optional input that is None has no dtype.
    specs = [f"{spec.dtype.name}{spec.shape}" for spec in leaves if hasattr(spec, "dtype")]
    return repr([kinds, buffer_sizes, specs, int(dataset.cardinality())])


def stages_in(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns `dataset` and every stage that it reads from, each once."""
    stage_by_id = {}
    pending = [dataset]
    while pending:
        stage = pending.pop()
        if id(stage) not in stage_by_id:
            stage_by_id[id(stage)] = stage
            pending.extend(inputs_of(stage))
    return list(stage_by_id.values())


def kind_of(stage: tf.data.Dataset) -> str:
    """Returns a stage's name, such as "Map", which a parallel map has too."""
    return type(stage).__name__.strip("_").removeprefix("Parallel").partition("Dataset")[0]


@dataclasses.dataclass(frozen=True)
class Stage:
    """One stage of a pipeline.

    Attributes:
      kind: Its name, such as "Map", which a parallel map has too.
      settings: The numbers that decide what it yields, by name.
      functions: The functions that it calls.
      slices: What `from_tensor_slices` was given.
      constants: Other tensors that it was given, such as a CSV reader's file names.
      path: The folder of a data set that was saved.
      seeds: The seeds of a shuffle. Both are 0 if it has none.
    """

    kind: str
    settings: dict[str, Json]
    functions: list[ConcreteFunction]
    slices: Nest
    constants: list[tf.Tensor]
    path: str | None
    seeds: tuple[int, int] | None


def describe_stages(dataset: tf.data.Dataset) -> list[Stage]:
    """Returns a pipeline's stages, each before those that it reads from."""
    wrapped = vars(dataset).get("_impl")
    if isinstance(wrapped, tf.data.Dataset):  # A reader of files wraps a pipeline.
        return describe_stages(wrapped)
    stages = [_describe_stage(dataset)]
    for source in dataset._inputs():
        stages.extend(describe_stages(source))
    return stages


def _describe_stage(dataset: tf.data.Dataset) -> Stage:
    attributes = vars(dataset)
    kind = kind_of(dataset)
    names = _STAGE_SETTINGS + _SHUFFLE_SETTINGS if kind == "Shuffle" else _STAGE_SETTINGS
    settings = {
        name: np.asarray(tf.get_static_value(attributes[f"_{name}"])).tolist()
        for name in names
        if f"_{name}" in attributes
    }
    given = [attributes.get("_filenames"), attributes.get("_padding_values")]
    slices = None
    if kind == "TensorSlice" and not holds_datasets(dataset):
        specs = data_nest.map_structure(lambda spec: spec._batch(None), dataset.element_spec)
        slices = structure.from_compatible_tensor_list(specs, attributes["_tensors"])
    else:
        given.append(attributes.get("_tensors"))
    return Stage(
        kind=kind,
        settings=settings,
        functions=own_functions(dataset),
        slices=slices,
        constants=[value for value in tf.nest.flatten(given) if isinstance(value, tf.Tensor)],
        path=attributes.get("_path") if kind == "Load" else None,
        seeds=seeds_of(dataset) if kind == "Shuffle" else None,
    )


# Making a stage again.


class CannotRebuild(Exception):
    """A stage has not kept an argument that it was made with."""


def unwrapped(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the stage that does the work of one which only stands for it."""
    if isinstance(dataset, dataset_ops.DatasetV1Adapter):
        return unwrapped(dataset._dataset)
    for name in ("_impl", "_mapped_dataset"):  # Of a reader of files, and of `ragged_batch`.
        if name in vars(dataset):
            return unwrapped(vars(dataset)[name])
    return dataset


def with_spec(dataset: tf.data.Dataset, spec: Nest) -> tf.data.Dataset:
    """Returns a data set whose tensors are decoded by `spec`, as `ragged_batch` has them."""
    if dataset.element_spec == spec:
        return dataset
    return dataset_ops._RestructuredDataset(dataset, spec)


class _AlsoReadingDataset(dataset_ops.DatasetV2):
    def __init__(self, dataset: tf.data.Dataset, others: Sequence[tf.data.Dataset]) -> None:
        self._read = [dataset, *others]
        super().__init__(dataset._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return self._read

    @property
    def element_spec(self) -> Nest:
        return self._read[0].element_spec


def also_reading(dataset: tf.data.Dataset, captured: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    """Returns the data set with those that it captures among its inputs, so that they are found."""
    return _AlsoReadingDataset(dataset, captured)


def inputs_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the stages that a stage reads from."""
    reader = vars(stage).get("_impl", stage)  # A TextLineDataset itself claims to have none.
    return list(reader._inputs())


def own_functions(stage: tf.data.Dataset) -> list[ConcreteFunction]:
    """Returns the functions that a stage itself calls."""
    return [wrapper.function for wrapper in stage._functions()]


def seeds_of(stage: tf.data.Dataset) -> tuple[int, int] | None:
    """Returns the seeds of a shuffle or of `Dataset.random`. Both are 0 if it has none."""
    if kind_of(stage) not in ("Shuffle", "ShuffleAndRepeat", "Random"):
        return None
    return int(stage._seed), int(stage._seed2)


def changes_each_epoch(stage: tf.data.Dataset) -> bool:
    """Returns whether a shuffle or a `Dataset.random` counts its passes, to differ in each."""
    if kind_of(stage) == "Shuffle":
        return stage._reshuffle_each_iteration is not False
    if kind_of(stage) == "Random":
        return bool(stage._rerandomize)
    return kind_of(stage) == "ShuffleAndRepeat"


def is_unordered(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage was given `deterministic=False`, or may have been."""
    if type(stage).__name__ != "_ParallelInterleaveDataset":
        return vars(stage).get("_deterministic") == "false"
    nodes = _nodes_up_to(stage)  # Only its op has that argument.
    if nodes is None:
        return True
    interleaves = (node for node in nodes if node.op.startswith("ParallelInterleaveDataset"))
    return any(node.attr["deterministic"].s == b"false" for node in interleaves)


def _nodes_up_to(stage: tf.data.Dataset) -> Sequence[tf.compat.v1.NodeDef] | None:
    """Returns the ops of a stage and of those before it, unless that would copy much data."""
    given = (vars(earlier).get("_tensors", ()) for earlier in stages_in(stage))
    tensors = [tensor for held in given for tensor in held if tensor.dtype != tf.variant]
    size = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors)
    if size > _MAX_BYTES_SERIALIZED:
        return None
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        serialized = stage._as_serialized_graph(external_state_policy=policy)
    except tf.errors.UnimplementedError:
        return None
    return tf.compat.v1.GraphDef.FromString(serialized.numpy()).node


def rebuilt(
    stage: tf.data.Dataset,
    *,
    new_input: Callable[[tf.data.Dataset], tf.data.Dataset],
    run: FunctionRunner,
    is_keyed: bool,
    changes: Mapping[str, object],
) -> tf.data.Dataset:
    """Makes a stage again, from other inputs.

    Args:
      new_input: Returns what is to take the place of one of its inputs.
      run: Is called in place of each of its functions.
      is_keyed: Whether each element of the new input is a pair of the old one and a key.
      changes: Other values for those of these parameters that the stage has.

    Raises:
      CannotRebuild: If the stage has not kept all that it was made with.
    """
    arguments = _arguments_of(stage)
    for name, value in arguments.items():
        if name in _INPUT_PARAMETERS:
            arguments[name] = tf.nest.map_structure(new_input, value)
        elif isinstance(value, structured_function.StructuredFunctionWrapper):
            arguments[name] = _stand_in_for(value, run, is_keyed=is_keyed)
        elif name == "reducer":
            stand_ins = (_stand_in_for(each, run, is_keyed=False) for each in value)
            arguments[name] = tf.data.experimental.Reducer(*stand_ins)
    parameters = inspect.signature(type(stage)).parameters
    arguments |= {name: value for name, value in changes.items() if name in parameters}
    if kind_of(stage) == "ShuffleAndRepeat":  # No one can save the fused stage's count of epochs.
        shuffled = arguments["input_dataset"].shuffle(arguments["buffer_size"], arguments["seed"])
        return shuffled.repeat(arguments["count"])
    return type(stage)(**arguments)


def _arguments_of(stage: tf.data.Dataset) -> dict[str, Any]:
    """Returns what a stage was made with, by the names of its class's parameters."""
    attributes = vars(stage)
    arguments = {}
    for name, parameter in inspect.signature(type(stage)).parameters.items():
        places = (_KEPT_AS.get(name, f"_{name}"), f"_{name}_t")
        kept = [attributes[place] for place in places if place in attributes]
        if kept:
            arguments[name] = _as_given(name, kept[0])
        elif name == "reducer":
            arguments[name] = stage._functions()[1:]
        elif name == "log_warning":  # Only the op of `ignore_errors` has it.
            nodes = _nodes_up_to(stage) or ()
            ignoring = (node for node in nodes if node.op == "IgnoreErrorsDataset")
            arguments[name] = any(node.attr[name].b for node in ignoring)
        elif parameter.default is parameter.empty:
            raise CannotRebuild(kind_of(stage))
    return arguments


def _as_given(name: str, kept: Any) -> object:
    """Undoes what a stage did to an argument before it kept it."""
    if name == "buffer_size":
        return int(kept)
    if name == "deterministic":
        return {"true": True, "false": False}.get(kept)
    if name == "sloppy":
        return {"true": False, "false": True}.get(kept)
    if name == "source_device":
        return kept.numpy().decode()
    if name == "features":
        return {key: _feature_as_given(feature) for key, feature in kept.items()}
    return kept


def _feature_as_given(feature: object) -> object:
    """Removes the dimension that a parsing stage adds to a sequence's shape."""
    if isinstance(feature, tf.io.FixedLenSequenceFeature):
        return feature._replace(shape=feature.shape[1:])
    return feature


def _stand_in_for(wrapper: Any, run: FunctionRunner, *, is_keyed: bool) -> Callable[..., Nest]:
    """Returns a function that a stage can trace, and that has the signature of `wrapper`'s."""
    takes_a_tuple = type(wrapper._input_structure) is tuple

    @tf.autograph.experimental.do_not_convert
    def function(*arguments: Nest) -> Nest:
        key = None
        if not is_keyed:
            element = arguments if takes_a_tuple else arguments[0]
        elif isinstance(arguments[1], tuple):  # A scan's function first gets its state.
            state, (item, key) = arguments
            element = (state, item)
        else:
            element, key = arguments
        flat = structure.to_tensor_list(wrapper._input_structure, element)
        results = run(wrapper.function, flat, key)
        return structure.from_tensor_list(wrapper.output_structure, list(results))

    return function
