"""Reads and writes what preprocessing layers learn in `adapt`.

A layer computes with that state as a constant. It is in no variable, or only copied from one, so
a trace keeps whatever it was at the time.
"""

import contextlib
import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_private
from controller.compat.keras_private import Method
from controller.compat.variables import tf_variable
from controller.types import Layer, Nest

LOOKUPS = keras_private.LOOKUPS
_DISCRETIZATIONS = (keras.layers.Discretization, tf_keras.layers.Discretization)
_NORMALIZATIONS = (keras.layers.Normalization, tf_keras.layers.Normalization)
_FEATURE_SPACES = (keras.utils.FeatureSpace, tf_keras.utils.FeatureSpace)
KINDS = (*LOOKUPS, *_DISCRETIZATIONS, *_NORMALIZATIONS)

# A layer's tensors, by the last part of their keys in a checkpoint. It is empty before `adapt`.
State = dict[str, tf.Tensor]
PARTS = ("vocabulary", "idf_weights", "bin_boundaries", "mean", "variance")

_overwritten_lookups: weakref.WeakSet[Layer] = weakref.WeakSet()


def state_of(layer: Layer) -> State:
    """Returns what a layer of one of the `KINDS` has learnt or been given."""
    if isinstance(layer, LOOKUPS):
        return _lookup_state(layer)
    if isinstance(layer, _DISCRETIZATIONS):
        return _discretization_state(layer)
    return _normalization_state(layer)


def _lookup_state(layer: Layer) -> State:
    tokens = keras_private.lookup_tokens(layer)
    if len(tokens) == 0:
        return {}
    idf_weights = keras_private.idf_weights(layer)
    if idf_weights is None:
        return {"vocabulary": tokens}
    return {"vocabulary": tokens, "idf_weights": idf_weights}


def _discretization_state(layer: Layer) -> State:
    boundaries = [] if layer.bin_boundaries is None else list(layer.bin_boundaries)
    if not boundaries:
        return {}
    return {"bin_boundaries": tf.constant(np.array(boundaries, np.float64))}


def _normalization_state(layer: Layer) -> State:
    if layer.input_mean is not None:
        mean = layer.input_mean
        variance = layer.input_variance
    elif layer.built:
        mean = layer.adapt_mean.numpy()
        variance = layer.adapt_variance.numpy()
    else:
        return {}
    return {"mean": tf.constant(np.float64(mean)), "variance": tf.constant(np.float64(variance))}


def is_learnt(state: State) -> bool:
    """Returns whether `state` differs from the one that a layer starts out with."""
    if "mean" not in state:
        return bool(state)
    # A Normalization starts out with a state, which changes nothing.
    is_identity = not np.any(state["mean"]) and np.all(state["variance"] == 1)
    return not is_identity


def can_take(layer: Layer, state: State) -> bool:
    """Returns whether `state` has the parts, the type and the shape that `layer` needs."""
    if isinstance(layer, LOOKUPS):
        tokens = state.get("vocabulary")
        if tokens is None or tokens.dtype != tf.as_dtype(layer.vocabulary_dtype):
            return False
        needs_idf_weights = layer.output_mode == "tf_idf"
        return ("idf_weights" in state) == needs_idf_weights
    if isinstance(layer, _DISCRETIZATIONS):
        return "bin_boundaries" in state
    current = state_of(layer)
    return "mean" in state and (not current or current["mean"].shape == state["mean"].shape)


def set_state(layer: Layer, state: State) -> None:
    """Gives `state` to a layer, in place of what it has learnt.

    A Normalization that is not yet built has nowhere to keep it, and is left as it is.
    """
    if isinstance(layer, LOOKUPS):
        keras_private.set_lookup_tokens(layer, state["vocabulary"], state.get("idf_weights"))
        _overwritten_lookups.add(layer)
    elif isinstance(layer, _DISCRETIZATIONS):
        layer.bin_boundaries = state["bin_boundaries"].numpy().tolist()
    elif layer.input_mean is not None:
        layer.input_mean = state["mean"].numpy()
        layer.input_variance = state["variance"].numpy()
        if layer.built:
            layer.build(layer.get_build_config()["input_shape"])
    elif layer.built:
        for variable, name in ((layer.adapt_mean, "mean"), (layer.adapt_variance, "variance")):
            target = tf_variable(variable)
            # It is reshaped because the state of a single column is a scalar.
            target.assign(tf.reshape(tf.cast(state[name], target.dtype), target.shape))
        refresh(layer)


def copies_its_variables(layer: Layer) -> bool:
    """Returns whether a layer computes with constants that it copies from its variables.

    A Normalization does, and tf_keras lets any layer do so in `finalize_state`.
    """
    has_custom_finalize_state = (
        isinstance(layer, tf_keras.layers.Layer)
        and not isinstance(layer, (*KINDS, tf_keras.layers.TextVectorization))
        and type(layer).finalize_state is not tf_keras.layers.Layer.finalize_state
    )
    return layer.built and (has_custom_finalize_state or isinstance(layer, _NORMALIZATIONS))


def refresh(layer: Layer) -> None:
    """Has a layer copy its variables again. Call it on every layer after assigning variables."""
    if copies_its_variables(layer):
        layer.finalize_state()


def expect_no_adapt(layer: Layer) -> None:
    """Lets a FeatureSpace run without `adapt`, which it otherwise demands whatever it holds."""
    if isinstance(layer, _FEATURE_SPACES):
        keras_private.mark_adapted(layer)


def is_blank(layer: Layer) -> bool:
    """Returns whether a layer cannot be called until it has been adapted."""
    if isinstance(layer, _FEATURE_SPACES):
        return keras_private.awaits_adapt(layer)
    if isinstance(layer, LOOKUPS):
        return bool(layer.lookup_table.size() == 0) and layer.input_vocabulary is None
    return isinstance(layer, _DISCRETIZATIONS) and bool(layer.num_bins) and not state_of(layer)


def constant_of(layer: Layer) -> object:
    """Returns an object that is replaced whenever the layer is adapted."""
    if isinstance(layer, LOOKUPS):
        return getattr(layer, "lookup_table", None)
    if isinstance(layer, _DISCRETIZATIONS):
        return getattr(layer, "bin_boundaries", None)
    return getattr(layer, "mean", None)


def digest(state: Mapping[str, tf.Tensor]) -> str:
    """Returns a hash of the tensors' names and values."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        hasher.update(name.encode())
        hasher.update(tf.io.serialize_tensor(tensor).numpy())
    return hasher.hexdigest()


@contextlib.contextmanager
def watching(on_event: Callable[[str, Layer], None]) -> Iterator[None]:
    """Reports when a layer of the `KINDS` has been "adapted", "given" its state, or "called".

    Nothing else can reach a layer in the middle of `build_model`, before it sizes the next one.
    """

    def watched(method: Method, event: str) -> Method:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(method)
        def call(layer: Layer, *args: object, **kwargs: object) -> Nest:
            if event != "called" and layer in _overwritten_lookups:
                keras_private.allow_another_size(layer)
            # Keras 3 may build a Normalization in a trace, whose tensors it would then keep.
            leaves_trace = event == "adapted" and isinstance(layer, keras.layers.Normalization)
            with tf.init_scope() if leaves_trace else contextlib.nullcontext():
                result = method(layer, *args, **kwargs)
            if event == "called" or tf.executing_eagerly():
                on_event(event, layer)
            return result

        call.__signature__ = inspect.signature(method)  # Keras passes what `call` asks for.
        return call

    with (
        keras_private.building_normalizations_eagerly(),
        keras_private.wrapping_preprocessing_methods(KINDS, watched),
    ):
        yield
