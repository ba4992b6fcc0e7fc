"""Gives one interface to what differs between Keras 3 and tf_keras."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_private, optimizers_private, tf_private
from controller.compat.variables import LAYERS, VariableNamer, tf_variable
from controller.errors import ConfigError
from controller.types import Layer, Model, Optimizer, Variable

PRECISIONS = ("float32", "bfloat16", "float16")

SCHEDULES = (
    keras.optimizers.schedules.LearningRateSchedule,
    tf_keras.optimizers.schedules.LearningRateSchedule,
)
BATCH_NORMS = (keras.layers.BatchNormalization, tf_keras.layers.BatchNormalization)
PY_DATASETS = (keras.utils.PyDataset, tf_keras.utils.Sequence)
_RNNS = (keras.layers.RNN, tf_keras.layers.RNN)
_LOSS_SCALERS = (
    keras.optimizers.LossScaleOptimizer,
    tf_keras.mixed_precision.LossScaleOptimizer,
)
_CLIP_SETTINGS = ("clipnorm", "global_clipnorm", "clipvalue")

_JOBS_LOCK = threading.Lock()
# For each job that is under way, whether tf_keras's generators were on before the first began.
_generators_before_jobs: list[bool] = []


def is_keras3(model_or_optimizer: object) -> bool:
    return isinstance(model_or_optimizer, keras.layers.Layer | keras.optimizers.Optimizer)


def require_model(model: object) -> None:
    """Refuses a result of `build_model` that is a model or a layer of neither library."""
    if not isinstance(model, LAYERS):
        raise ConfigError(
            f"build_model must return a Keras 3 or tf_keras model, not {type(model).__name__}."
        )


def seed_everything(seed: int) -> None:
    """Seeds the global generators of Python, NumPy, TensorFlow and both Keras libraries."""
    # Without this, tf_keras dropout keeps its state inside an op, where it cannot be saved.
    tf_keras.backend.experimental.enable_tf_random_generator()
    tf_keras.utils.set_random_seed(seed)
    keras.utils.set_random_seed(seed)


@contextlib.contextmanager
def generator_setting_preserved() -> Iterator[None]:
    """Switches tf_keras's generators off after a job, if only `seed_everything` had them on.

    They stay on for the whole job, since a layer reads the setting whenever it is made. Of jobs on
    several threads, the last to end switches them off.
    """
    backend = tf_keras.backend.experimental
    with _JOBS_LOCK:
        is_on = backend.is_tf_random_generator_enabled()
        _generators_before_jobs.append(next(iter(_generators_before_jobs), is_on))
    try:
        yield
    finally:
        with _JOBS_LOCK:
            was_on = _generators_before_jobs.pop()
            if not (was_on or _generators_before_jobs):
                backend.disable_tf_random_generator()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds everything for a block.

    Afterwards TensorFlow's and Keras's global generators go on from where they were.
    """
    with keras_private.global_seeds_preserved(), tf_private.global_seed_preserved():
        seed_everything(seed)
        yield


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Sets the precision of the layers that are made in the block.

    "float32" leaves alone any policy that the user's code has set.
    """
    with contextlib.ExitStack() as cleanup:
        if precision != "float32":
            for module in (keras.mixed_precision, tf_keras.mixed_precision):
                cleanup.callback(module.set_global_policy, module.global_policy())
                module.set_global_policy(f"mixed_{precision}")
        yield


@contextlib.contextmanager
def noting_calls() -> Iterator[dict[int, Layer]]:
    """Yields a dict that gains each layer that is called in the block, under its id."""
    called: dict[int, Layer] = {}

    def note(layer: Layer, *_args: object, **_kwargs: object) -> None:
        called[id(layer)] = layer

    with keras_private.reporting_layer_calls(LAYERS, note):
        yield called


@contextlib.contextmanager
def variables_restored(variables: Iterable[tf.Variable]) -> Iterator[contextlib.ExitStack]:
    """Puts back the variables' values after the block, unless it calls `pop_all` on the stack."""
    with contextlib.ExitStack() as cleanup:
        for variable in variables:
            cleanup.callback(variable.assign, variable.read_value())
        yield cleanup


def computes_in_float16(model: Model) -> bool:
    return model.compute_dtype == "float16"


def recurrent_states(model: Model) -> list[tf.Variable]:
    """Returns the variables that stateful RNNs carry from one batch to the next."""
    namer = VariableNamer()
    namer.name("model", model)
    states: list[object] = []
    for layer in namer.layers.values():
        if getattr(layer, "stateful", False) and isinstance(layer, _RNNS):
            states.extend(tf_variable(state) for state in keras.tree.flatten(layer.states))
    return [state for state in states if isinstance(state, tf.Variable)]


def fixed_batch_size(model: Model) -> int | None:
    """Returns the batch size that the model was made for, if any."""
    inputs = getattr(model, "inputs", None) or ()
    batched = [*recurrent_states(model), *keras.tree.flatten(inputs)]
    shapes = [tensor.shape for tensor in batched]
    return next((shape[0] for shape in shapes if len(shape) and shape[0]), None)


def is_stock(instance: object) -> bool:
    """Returns whether an object's class comes with Keras, and is not the user's."""
    return is_stock_class(type(instance))


def is_stock_class(kind: type) -> bool:
    """Returns whether a class comes with Keras, and is not the user's."""
    return kind.__module__.startswith(("keras.", "tf_keras."))


def clips_each_replica(optimizer: Optimizer) -> bool:
    """Returns whether it clips each replica's gradients before it sums them, as Keras 3 does."""
    if not is_keras3(optimizer):
        return False
    parts = [optimizer, *getattr(optimizer, "optimizers", ())]
    return any(getattr(part, setting) for part in parts for setting in _CLIP_SETTINGS)


def is_shared_seed(variable: tf.Variable) -> bool:
    """Returns whether it is a Keras 3 seed, which is the same on each replica.

    tf_keras's generators differ from one replica to the next.
    """
    return "seed_generator_state" in variable.name


def checked_optimizer(optimizer: Optimizer, model: Model) -> Optimizer:
    """Checks a result of `build_optimizer`, and returns it without any loss scaling of its own.

    The Updater scales the loss instead.
    """
    if not hasattr(optimizer, "apply_gradients") or is_keras3(optimizer) != is_keras3(model):
        library = "keras" if is_keras3(model) else "tf_keras"
        raise ConfigError(
            f"build_optimizer must return an optimizer from {library}, as the model is, or a dict "
            f"of them, not {optimizer!r}."
        )
    inner = _without_loss_scaling(optimizer)
    if getattr(inner, "gradient_accumulation_steps", None):
        raise ConfigError(
            "The optimizer's gradient_accumulation_steps would make a step differ from an update. "
            "Use Solver.accumulation_steps."
        )
    return inner


def build_optimizer(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Creates the optimizer's slots for `variables`. A second call does nothing."""
    with tf.init_scope():
        if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
            optimizers_private.build_legacy_optimizer(optimizer, variables)
        elif not getattr(optimizer, "built", False):
            optimizer.build(variables)


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """Returns a MultiOptimizer's parts, or else the optimizer itself, without any loss scaling."""
    inner = _without_loss_scaling(optimizer)
    return list(getattr(inner, "optimizers", None) or [inner])


def distinct_parts(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Returns the `parts_of` all these optimizers, each only once."""
    parts = (part for optimizer in optimizers for part in parts_of(optimizer))
    return list({id(part): part for part in parts}.values())


def _without_loss_scaling(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, _LOSS_SCALERS) else optimizer


def iterations(optimizer: Optimizer) -> tf.Variable:
    """Returns the variable that counts the optimizer's updates."""
    return tf_variable(optimizer.iterations)


def learning_rate(optimizer: Optimizer) -> tf.Tensor:
    """Returns the rate at the current iteration. For a MultiOptimizer, it is its first part's."""
    parts = getattr(optimizer, "optimizers", ())
    first = next(iter(parts), optimizer)
    rate = optimizers_private.configured_learning_rate(first)
    if isinstance(rate, SCHEDULES):
        rate = rate(iterations(first))
    elif callable(rate):
        rate = rate()
    return tf.cast(rate, tf.float32)


def export_archive(model: Model) -> "keras.export.ExportArchive | tf_keras.export.ExportArchive":
    """Returns an empty ExportArchive from the model's own library."""
    library = keras if is_keras3(model) else tf_keras
    return library.export.ExportArchive()


def has_stock_train_step(model: Model) -> bool:
    """Returns whether neither the model's class nor the model itself overrides `train_step`."""
    function = getattr(model.train_step, "__func__", None)
    return function in (keras.Model.train_step, tf_keras.Model.train_step)


def has_stock_test_step(model: Model) -> bool:
    """Returns whether the model's class leaves `test_step` as Keras has it."""
    return type(model).test_step in (keras.Model.test_step, tf_keras.Model.test_step)


def has_stock_compile(model: Model) -> bool:
    """Returns whether the model's class leaves `compile` as Keras has it."""
    return type(model).compile in (keras.Model.compile, tf_keras.Model.compile)
