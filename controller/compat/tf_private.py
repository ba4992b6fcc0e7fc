"""Every use of TensorFlow's and Keras's private API. tests/test_private_apis.py guards them."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable

_FAIL_ON_EXTERNAL_STATE, _IGNORE_EXTERNAL_STATE = 2, 1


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

    def flush(self) -> None:
        if self._is_open:
            tf.raw_ops.FlushSummaryWriter(writer=self._resource)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            tf.raw_ops.CloseSummaryWriter(writer=self._resource)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts the user's code within a function of ours, whose conversion would waste a second."""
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


def shuffles_in(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [stage for stage in _stages(dataset) if type(stage).__name__ == "_ShuffleDataset"]


def functions_in(dataset: tf.data.Dataset) -> list[Any]:
    """The concrete functions of a pipeline's `map`, `flat_map` and the like."""
    return [wrapper.function for stage in _stages(dataset) for wrapper in stage._functions()]


def cache_files(dataset: tf.data.Dataset) -> list[str]:
    caches = (stage for stage in _stages(dataset) if type(stage).__name__ == "CacheDataset")
    return [name for cache in caches if (name := cache._filename.numpy().decode())]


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


def build_legacy_optimizer(optimizer: Any, variables: Sequence[tf.Variable]) -> None:
    optimizer._create_all_weights(variables)


def legacy_optimizer_state(optimizer: Any) -> dict[str, Any]:
    """The slots and hyperparameters of a `tf_keras.optimizers.legacy` optimizer, by name."""
    slots = {
        name: [of_variable.get(name) for of_variable in optimizer._slots.values()]
        for name in optimizer.get_slot_names()
    }
    return {"iterations": optimizer.iterations, **optimizer._hyper, **slots}


def adam_slots(optimizer: Any, variable: tf.Variable) -> tuple[tf.Variable, tf.Variable]:
    """The momentum and the velocity that Keras 3's Adam keeps for a variable."""
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index].value, optimizer._velocities[index].value


def tf_keras_generator(layer: Any) -> tf.random.Generator | None:
    """The generator behind a tf_keras layer's randomness, which `layer.variables` leaves out."""
    return getattr(vars(layer).get("_random_generator"), "_generator", None)


def without_autocast(variable: Any) -> Any:
    """Under mixed precision, tf_keras wraps each variable in one that casts as it is read."""
    return variable._variable if isinstance(variable, AutoCastVariable) else variable


def is_keras_bookkeeping(attribute: str) -> bool:
    """Whether Keras itself keeps this attribute on a layer, a metric or an optimizer."""
    return attribute.startswith("_self_") or attribute in _BOOKKEEPING


_BOOKKEEPING = frozenset(
    {
        "_functional",
        "_input_coordinates",
        "_input_layers",
        "_layers",
        "_metrics",
        "_non_trainable_variables",
        "_non_trainable_weights",
        "_operations",
        "_output_coordinates",
        "_output_layers",
        "_predict_counter",
        "_seed_generators",
        "_test_counter",
        "_train_counter",
        "_trainable_variables",
        "_trainable_weights",
        "_variables",
    }
)


def configured_learning_rate(optimizer: Any) -> Any:
    """A variable, a schedule or a function. tf_keras's public property lags a step behind."""
    hyperparameters = getattr(optimizer, "_hyper", None)
    return hyperparameters["learning_rate"] if hyperparameters else optimizer._learning_rate


def optimizer_variables(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables if isinstance(variables, list) else variables())


def is_optimizer_setting(key: str, variable: tf.Variable) -> bool:
    """Whether an optimizer keeps a constructor argument in this variable."""
    return variable.shape.rank == 0 and key.rpartition("/")[2] in _OPTIMIZER_SETTINGS


_OPTIMIZER_SETTINGS = ("learning_rate", "beta_1", "beta_2", "decay", "momentum", "rho")
