"""Holds the uses of either Keras's private API for layers and models. tests/compat guards them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias
from unittest import mock

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from keras.src.layers.preprocessing.index_lookup import IndexLookup
from tf_keras.src import backend as tf_keras_backend
from tf_keras.src.layers.preprocessing.index_lookup import IndexLookup as TfKerasIndexLookup
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable

from controller.types import Callback, Layer, Metric, Model, Nest, Optimizer, Variable

Method: TypeAlias = Callable[..., Any]

# The base class of StringLookup, IntegerLookup and the layer inside TextVectorization.
LOOKUPS = (IndexLookup, TfKerasIndexLookup)

# What the stock callbacks carry from one epoch or batch to the next, in either library.
CALLBACK_STATE = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": (
        "best",
        "epochs_since_last_save",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    "CSVLogger": ("keys",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
    "History": ("epoch", "history"),
    "BackupAndRestore": (
        "_batches_count",
        "_batches_seen_since_last_saving",
        "_current_epoch",
        "_last_batch_seen",
    ),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}

_BOOKKEEPING = frozenset(
    {
        "_coalesced_children",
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
        "_steps_per_execution",
        "_test_counter",
        "_train_counter",
        "_trainable_variables",
        "_trainable_weights",
        "_variables",
    }
)


# Preprocessing layers.


def lookup_tokens(layer: Layer) -> tf.Tensor:
    """Returns a lookup's tokens in order, without the mask and unknown tokens.

    `get_vocabulary` would lose bytes that are not UTF-8.
    """
    dtype = tf.as_dtype(layer.vocabulary_dtype)
    if layer.lookup_table.size() == 0:
        return tf.zeros([0], dtype)
    keys, values = layer.lookup_table.export()
    tokens, ids = (values, keys) if layer.invert else (keys, values)
    return tf.cast(tf.gather(tokens, tf.argsort(ids)), dtype)


def set_lookup_tokens(layer: Layer, tokens: tf.Tensor, idf_weights: tf.Tensor | None) -> None:
    """Replaces a lookup's vocabulary.

    Unlike `set_vocabulary`, it takes any size, and IDF weights that are already padded.
    """
    layer.lookup_table = layer._lookup_table_from_tokens(tokens)
    layer._frozen_vocab_size = layer.vocabulary_size()
    # A saved config would otherwise keep the old ones.
    layer.input_vocabulary = None
    layer.input_idf_weights = None
    if idf_weights is not None:
        layer.idf_weights = tf.Variable(idf_weights, shape=[None], trainable=False)
        layer.idf_weights_const = idf_weights


def idf_weights(layer: Layer) -> tf.Tensor | None:
    """Returns the IDF weights that a lookup computes with, if it has any."""
    return getattr(layer, "idf_weights_const", None)


def allow_another_size(layer: Layer) -> None:
    """Lets a lookup's next vocabulary differ in size from the one that it has."""
    layer._frozen_vocab_size = None


def awaits_adapt(feature_space: Layer) -> bool:
    """Returns whether a FeatureSpace would refuse to run, since `adapt` has not been called."""
    return not feature_space._is_adapted and bool(feature_space._list_adaptable_preprocessors())


def mark_adapted(feature_space: Layer) -> None:
    """Makes a FeatureSpace behave as if `adapt` had been called."""
    feature_space._is_adapted = True


@contextlib.contextmanager
def wrapping_preprocessing_methods(
    kinds: Iterable[type], wrap: Callable[[Method, str], Method]
) -> Iterator[None]:
    """Patches the methods in which preprocessing layers get their state and use it.

    Args:
      kinds: The classes to patch.
      wrap: Takes a method and its event ("adapted", "given" or "called"), and returns the method
        to use in the block.
    """
    with contextlib.ExitStack() as patches:
        for kind in kinds:
            setter = "set_vocabulary" if kind in LOOKUPS else "__init__"
            events = {"finalize_state": "adapted", setter: "given", "call": "called"}
            for name, event in events.items():
                wrapped = wrap(vars(kind)[name], event)
                patches.enter_context(mock.patch.object(kind, name, wrapped))
        yield


def building_normalizations_eagerly() -> contextlib.AbstractContextManager[object]:
    """Patches Keras 3's Normalization so that it is built outside any trace that calls it.

    Built within a `Dataset.map`, it would get variables that hold nothing.
    """
    return mock.patch.object(keras.layers.Normalization, "__call__", _build_eagerly_and_call)


@tf.autograph.experimental.do_not_convert
def _build_eagerly_and_call(layer: Layer, inputs: Nest, *args: object, **kwargs: object) -> Nest:
    if not layer.built and tf.is_symbolic_tensor(inputs):
        with tf.init_scope():
            layer.build(tuple(inputs.shape))
    return super(keras.layers.Normalization, layer).__call__(inputs, *args, **kwargs)


# Layers, variables and masks.


@contextlib.contextmanager
def reporting_layer_calls(kinds: Iterable[type], on_call: Callable[..., None]) -> Iterator[None]:
    """Patches classes of layer, so that `on_call` gets the layer and the arguments of each call."""

    def reporting(method: Method) -> Method:
        @functools.wraps(method)
        def call(layer: Layer, *args: object, **kwargs: object) -> Nest:
            on_call(layer, *args, **kwargs)
            return method(layer, *args, **kwargs)

        return call

    with contextlib.ExitStack() as patches:
        for kind in kinds:
            patches.enter_context(mock.patch.object(kind, "__call__", reporting(kind.__call__)))
        yield


@contextlib.contextmanager
def recording_inputs(model: Model) -> Iterator[list[Nest]]:
    """Yields a list, which gets the first, the other and the named arguments of each call."""
    calls: list[Nest] = []

    @tf.autograph.experimental.do_not_convert
    def record(layer: Layer, *args: object, **kwargs: object) -> None:
        if layer is model:
            calls.append((args[:1], args[1:], kwargs))

    with reporting_layer_calls([type(model)], record):
        yield calls


def set_trainable_alone(layer_or_variable: Layer | Variable, is_trainable: bool) -> None:
    """Sets `trainable` on one object. The public setter also changes all that a layer holds."""
    layer_or_variable._trainable = is_trainable


def without_autocast(variable: Variable) -> Variable:
    """Returns a variable without the wrapper that casts it under tf_keras's mixed precision."""
    return variable._variable if isinstance(variable, AutoCastVariable) else variable


def is_bookkeeping(attribute: str) -> bool:
    """Returns whether Keras itself keeps this attribute on a layer, a metric or an optimizer."""
    return attribute.startswith("_self_") or attribute in _BOOKKEEPING


def attributes_set_by_keras(kind: type) -> set[str]:
    """Returns a superset of the attributes that Keras sets on an object of this class.

    It has every name that the methods of the class's stock bases mention.
    """
    names: set[str] = set()
    for base in kind.__mro__:
        if base.__module__.startswith(("keras.", "tf_keras.")):
            members = (inspect.unwrap(member) for member in vars(base).values())
            for method in filter(inspect.isfunction, members):
                names.update(method.__code__.co_names)
    return names


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that Keras has attached to a tensor, if any."""
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    """Attaches a mask to a tensor, as Keras would. None leaves the tensor as it is."""
    if mask is not None:
        tensor._keras_mask = mask


def copy_mask(source: tf.Tensor, target: tf.Tensor) -> None:
    set_mask(target, mask_of(source))


# Random state.


def tf_keras_generator(layer: Layer) -> tf.random.Generator | None:
    """Returns a tf_keras layer's random generator, which `layer.variables` leaves out."""
    return getattr(vars(layer).get("_random_generator"), "_generator", None)


def give_saveable_generator(layer: Layer, seed: int) -> None:
    """Gives a generator to a tf_keras layer that would keep its random state inside an op."""
    source = vars(layer).get("_random_generator")
    if getattr(source, "_rng_type", None) == "legacy_stateful":
        # With tf_keras's own algorithm, the layer traces alike whichever of us gave it a generator.
        algorithm = tf.random.Algorithm.AUTO_SELECT
        source._generator = tf.random.Generator.from_seed(source._seed or seed, alg=algorithm)
        source._rng_type = "stateful"
        source._built = True


def seed_of_initializer(initializer: object) -> int | None:
    """Returns the seed that an initializer was given, or that it drew for itself."""
    generator = getattr(initializer, "_random_generator", None)
    seed = getattr(generator, "_seed", None) or getattr(initializer, "seed", None)
    return seed if isinstance(seed, int) else None


@contextlib.contextmanager
def global_seeds_preserved() -> Iterator[None]:
    """Restores what either library's `set_random_seed` replaces, and tf_keras's generator type."""
    names = ("global_random_seed", "global_seed_generator")
    keras_globals = {name: global_state.get_global_attribute(name) for name in names}
    tf_keras_seeds = getattr(tf_keras_backend._SEED_GENERATOR, "generator", None)
    uses_generators = tf_keras_backend._USE_GENERATOR_FOR_RNG
    try:
        yield
    finally:
        for name, value in keras_globals.items():
            global_state.set_global_attribute(name, value)
        tf_keras_backend._SEED_GENERATOR.generator = tf_keras_seeds
        tf_keras_backend._USE_GENERATOR_FOR_RNG = uses_generators


# Compiled models, metrics and callbacks.


def is_compiled(model: Model) -> bool:
    attributes = vars(model)
    return bool(attributes.get("compiled") is True or attributes.get("_is_compiled"))


def has_compiled_metrics(model: Model) -> bool:
    """Returns whether `compile` was given any metrics."""
    if isinstance(model, keras.Model):
        return model._compile_metrics is not None
    compiled = model.compiled_metrics
    return bool(compiled._user_metrics or compiled._user_weighted_metrics)


def compile_arguments(model: Model) -> dict[str, Any]:
    """Returns the arguments that compile another model like this one, with no state in common."""
    if isinstance(model, keras.Model):
        compiled = model._compile_metrics
        loss_weights = getattr(model._compile_loss, "_user_loss_weights", None)
    else:
        compiled = model.compiled_metrics
        loss_weights = model.compiled_loss._user_loss_weights
    metrics = getattr(compiled, "_user_metrics", None)
    weighted_metrics = getattr(compiled, "_user_weighted_metrics", None)
    return {
        "optimizer": _without_state(model.optimizer),
        "loss": model.loss,
        "loss_weights": loss_weights,
        "metrics": keras.tree.map_structure(_without_state, metrics),
        "weighted_metrics": keras.tree.map_structure(_without_state, weighted_metrics),
    }


def _without_state(argument: Optimizer | Metric) -> Optimizer | Metric:
    """Makes a new object from the config of one with variables. A name or a function has none."""
    if hasattr(argument, "variables"):
        return type(argument).from_config(argument.get_config())
    return argument


def trainable_as_compiled(model: Model) -> list[tuple[Layer, bool]]:
    """Returns each layer with what its `trainable` was at `compile`, which tf_keras's `fit` obeys.

    Keras 3's `fit` does not, so for its models the list is empty.
    """
    if isinstance(model, tf_keras.Model):
        return list(model._compiled_trainable_state.items())
    return []


def function_wrapped_by(metric: Metric) -> Callable[..., tf.Tensor] | None:
    """Returns the function of a MeanMetricWrapper, and None for any other metric."""
    return metric._fn if type(metric).__name__ == "MeanMetricWrapper" else None


def profiles_batches(tensorboard: Callback) -> bool:
    """Returns whether a TensorBoard callback has been asked to profile any batches."""
    return bool(tensorboard._should_trace)


def set_batch_count(model: Model, count: int) -> None:
    """Sets the counter that tf_keras's TensorBoard callback plots each batch against."""
    if isinstance(model, tf_keras.Model):
        model._train_counter.assign(count)


# Batch normalization.


def is_plain_batch_norm(layer: Layer) -> bool:
    """Returns whether Keras 3's BatchNormalization takes the usual moments, on one replica."""
    has_usual_moments = type(layer)._moments is keras.layers.BatchNormalization._moments
    return has_usual_moments and not layer.synchronized and not getattr(layer, "renorm", False)


def wrapping_batch_norm(
    wrap: Callable[[Method], Method],
) -> contextlib.AbstractContextManager[object]:
    """Wraps `call` of Keras 3's BatchNormalization for a block, also for layers that it makes."""
    layer_class = keras.layers.BatchNormalization
    return mock.patch.object(layer_class, "call", wrap(layer_class.call))


# Any object of Keras.


@contextlib.contextmanager
def with_attributes(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    """Sets attributes for a block, without Keras's tracking of what is assigned."""
    attributes = vars(owner)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)
