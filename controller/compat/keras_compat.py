"""What differs between Keras 3 and tf_keras."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
import tf_keras

from controller.compat import keras_private, tf_private
from controller.compat.variables import LAYERS, VariableNamer, tf_variable
from controller.errors import ConfigError

PRECISIONS = ("float32", "bfloat16", "float16")

_LOSS_SCALERS = (
    keras.optimizers.LossScaleOptimizer,
    tf_keras.mixed_precision.LossScaleOptimizer,
)
SCHEDULES = (
    keras.optimizers.schedules.LearningRateSchedule,
    tf_keras.optimizers.schedules.LearningRateSchedule,
)
BATCH_NORMS = (keras.layers.BatchNormalization, tf_keras.layers.BatchNormalization)
PY_DATASETS = (keras.utils.PyDataset, tf_keras.utils.Sequence)
_CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")


def is_keras3(model_or_optimizer: Any) -> bool:
    return isinstance(model_or_optimizer, keras.layers.Layer | keras.optimizers.Optimizer)


def require_model(model: Any) -> None:
    if not isinstance(model, keras.layers.Layer | tf_keras.layers.Layer):
        raise ConfigError(
            f"build_model must return a Keras 3 or tf_keras model, not {type(model).__name__}."
        )


def seed_everything(seed: int) -> None:
    # Without this, tf_keras dropout keeps its state inside an op, where it cannot be saved.
    tf_keras.backend.experimental.enable_tf_random_generator()
    tf_keras.utils.set_random_seed(seed)
    keras.utils.set_random_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Afterwards TensorFlow's and Keras's global generators go on from where they were."""
    with (
        keras_private.global_seeds_preserved(),
        tf_private.global_seed_preserved(),
    ):
        seed_everything(seed)
        yield


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """For layers made in here. float32 leaves alone any policy that the user's code has set."""
    with contextlib.ExitStack() as cleanup:
        for module in (keras.mixed_precision, tf_keras.mixed_precision):
            if precision != "float32":
                cleanup.callback(module.set_global_policy, module.global_policy())
                module.set_global_policy(f"mixed_{precision}")
        yield


@contextlib.contextmanager
def noting_calls() -> Iterator[dict[int, Any]]:
    """Yields a dict that gains each layer that is called in here."""
    called: dict[int, Any] = {}

    def noting(method: Any) -> Any:
        @functools.wraps(method)
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            called[id(layer)] = layer
            return method(layer, *args, **kwargs)

        return call

    with contextlib.ExitStack() as cleanup:
        for kind in LAYERS:
            cleanup.enter_context(patch.object(kind, "__call__", noting(kind.__call__)))
        yield called


@contextlib.contextmanager
def variables_restored(variables: Iterable[Any]) -> Iterator[contextlib.ExitStack]:
    """`pop_all` keeps their new values."""
    with contextlib.ExitStack() as cleanup:
        for variable in variables:
            cleanup.callback(variable.assign, variable.read_value())
        yield cleanup


def computes_in_float16(model: Any) -> bool:
    return model.compute_dtype == "float16"


def recurrent_states(model: Any) -> list[tf.Variable]:
    """What stateful RNNs carry from one batch to the next."""
    namer = VariableNamer()
    namer.name("model", model)
    stateful = (layer for layer in namer.layers.values() if getattr(layer, "stateful", False))
    states = [
        tf_variable(state)
        for layer in stateful
        if isinstance(layer, keras.layers.RNN | tf_keras.layers.RNN)
        for state in keras.tree.flatten(layer.states)
    ]
    return [state for state in states if isinstance(state, tf.Variable)]


def fixed_batch_size(model: Any) -> int | None:
    """The batch size that the model was made for, if any."""
    inputs = getattr(model, "inputs", None) or ()
    shapes = [each.shape for each in (*recurrent_states(model), *keras.tree.flatten(inputs))]
    return next((shape[0] for shape in shapes if len(shape) and shape[0]), None)


def is_stock(instance: Any) -> bool:
    return is_stock_class(type(instance))


def is_stock_class(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "tf_keras."))


def clips_each_replica(optimizer: Any) -> bool:
    """Keras 3 clips a replica's gradients before it sums them."""
    parts = [optimizer, *getattr(optimizer, "optimizers", ())]
    return is_keras3(optimizer) and any(getattr(each, name) for each in parts for name in _CLIPS)


def is_shared_seed(variable: tf.Variable) -> bool:
    """Whether it is a Keras 3 seed, the same on each replica. tf_keras's generators differ."""
    return "seed_generator_state" in variable.name


def checked_optimizer(optimizer: Any, model: Any) -> Any:
    """Returns it without any loss scaling of its own, which the Updater does instead."""
    if not hasattr(optimizer, "apply_gradients") or is_keras3(optimizer) != is_keras3(model):
        raise ConfigError(
            f"build_optimizer must return an optimizer from {'' if is_keras3(model) else 'tf_'}"
            f"keras, as the model is, or a dict of them, not {optimizer!r}."
        )
    inner = optimizer.inner_optimizer if isinstance(optimizer, _LOSS_SCALERS) else optimizer
    if getattr(inner, "gradient_accumulation_steps", None):
        raise ConfigError(
            "The optimizer's gradient_accumulation_steps would make a step differ from an update. "
            "Use Solver.accumulation_steps."
        )
    return inner


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Does nothing the second time."""
    with tf.init_scope():
        if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
            keras_private.build_legacy_optimizer(optimizer, variables)
        elif not getattr(optimizer, "built", False):
            optimizer.build(variables)


def parts_of(optimizer: Any) -> list[Any]:
    """Those of a MultiOptimizer, or else the optimizer itself, without any loss scaling."""
    inner = optimizer.inner_optimizer if isinstance(optimizer, _LOSS_SCALERS) else optimizer
    return list(getattr(inner, "optimizers", None) or [inner])


def iterations(optimizer: Any) -> tf.Variable:
    return tf_variable(optimizer.iterations)


def learning_rate(optimizer: Any) -> tf.Tensor:
    """The rate at the optimizer's current iteration."""
    optimizer = next(iter(getattr(optimizer, "optimizers", ())), optimizer)  # A MultiOptimizer.
    rate = keras_private.configured_learning_rate(optimizer)
    if isinstance(rate, SCHEDULES):
        rate = rate(iterations(optimizer))
    elif callable(rate):
        rate = rate()
    return tf.cast(rate, tf.float32)


def export_archive(model: Any) -> Any:
    return (keras if is_keras3(model) else tf_keras).export.ExportArchive()


def has_stock_train_step(model: Any) -> bool:
    own = getattr(model.train_step, "__func__", None)
    return own in (keras.Model.train_step, tf_keras.Model.train_step)


def has_stock_compile(model: Any) -> bool:
    return type(model).compile in (keras.Model.compile, tf_keras.Model.compile)
