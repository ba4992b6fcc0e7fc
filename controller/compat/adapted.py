"""What preprocessing layers learn in `adapt`, and then compute with as constants.

It is in no variable, or only copied from one, so a trace keeps whatever it was at the time.
"""

import contextlib
import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_private
from controller.compat.variables import tf_variable

LOOKUPS = keras_private.LOOKUPS
_BUCKETS = (keras.layers.Discretization, tf_keras.layers.Discretization)
_SCALERS = (keras.layers.Normalization, tf_keras.layers.Normalization)
_FEATURE_SPACES = (keras.utils.FeatureSpace, tf_keras.utils.FeatureSpace)
_TEXT = tf_keras.layers.TextVectorization
KINDS = (*LOOKUPS, *_BUCKETS, *_SCALERS)

# By the last part of its key in a checkpoint. It is empty until the layer has been adapted.
State = dict[str, tf.Tensor]
PARTS = ("vocabulary", "idf_weights", "bin_boundaries", "mean", "variance")

_overwritten_lookups: weakref.WeakSet[Any] = weakref.WeakSet()


def state_of(layer: Any) -> State:
    if isinstance(layer, LOOKUPS):
        tokens, weights = keras_private.lookup_tokens(layer), keras_private.idf_weights(layer)
        idf = {} if weights is None else {"idf_weights": weights}
        return {"vocabulary": tokens, **idf} if len(tokens) else {}
    if isinstance(layer, _BUCKETS):
        edges = [] if layer.bin_boundaries is None else list(layer.bin_boundaries)
        return {"bin_boundaries": tf.constant(np.array(edges, np.float64))} if edges else {}
    if layer.input_mean is not None:
        moments = layer.input_mean, layer.input_variance
    elif layer.built:
        moments = layer.adapt_mean.numpy(), layer.adapt_variance.numpy()
    else:
        return {}
    return {
        "mean": tf.constant(np.float64(moments[0])),
        "variance": tf.constant(np.float64(moments[1])),
    }


def is_learnt(state: State) -> bool:
    """A Normalization starts out with a state, which changes nothing."""
    return bool(state) and not (
        "mean" in state and not np.any(state["mean"]) and np.all(state["variance"] == 1)
    )


def can_take(layer: Any, state: State) -> bool:
    if isinstance(layer, LOOKUPS):
        tokens = state.get("vocabulary")
        return (
            tokens is not None
            and tokens.dtype == tf.as_dtype(layer.vocabulary_dtype)
            and ("idf_weights" in state) == (layer.output_mode == "tf_idf")
        )
    if isinstance(layer, _BUCKETS):
        return "bin_boundaries" in state
    own = state_of(layer)
    return "mean" in state and (not own or own["mean"].shape == state["mean"].shape)


def set_state(layer: Any, state: State) -> None:
    """A Normalization that is not yet built has nowhere to keep it, and is left as it is."""
    if isinstance(layer, LOOKUPS):
        keras_private.set_lookup_tokens(layer, state["vocabulary"], state.get("idf_weights"))
        _overwritten_lookups.add(layer)
    elif isinstance(layer, _BUCKETS):
        layer.bin_boundaries = state["bin_boundaries"].numpy().tolist()
    elif layer.input_mean is not None:
        layer.input_mean, layer.input_variance = state["mean"].numpy(), state["variance"].numpy()
        if layer.built:
            layer.build(layer.get_build_config()["input_shape"])
    elif layer.built:
        for variable, name in ((layer.adapt_mean, "mean"), (layer.adapt_variance, "variance")):
            target = tf_variable(variable)  # The state of a single column is a scalar.
            target.assign(tf.reshape(tf.cast(state[name], target.dtype), target.shape))
        refresh(layer)


def copies_its_variables(layer: Any) -> bool:
    """tf_keras lets any layer do so, in `finalize_state`."""
    is_custom = (
        isinstance(layer, tf_keras.layers.Layer)
        and not isinstance(layer, (*KINDS, _TEXT))
        and type(layer).finalize_state is not tf_keras.layers.Layer.finalize_state
    )
    return layer.built and (is_custom or isinstance(layer, _SCALERS))


def refresh(layer: Any) -> None:
    """Call it on every layer once variables have been assigned."""
    if copies_its_variables(layer):
        layer.finalize_state()


def expect_no_adapt(layer: Any) -> None:
    """A FeatureSpace refuses to run unless `adapt` was called, whatever its layers hold."""
    if isinstance(layer, _FEATURE_SPACES):
        keras_private.mark_adapted(layer)


def is_blank(layer: Any) -> bool:
    """Whether calling it must wait for `adapt`."""
    if isinstance(layer, _FEATURE_SPACES):
        return keras_private.awaits_adapt(layer)
    if isinstance(layer, LOOKUPS):
        return bool(layer.lookup_table.size() == 0) and layer.input_vocabulary is None
    return isinstance(layer, _BUCKETS) and bool(layer.num_bins) and not state_of(layer)


def constant_of(layer: Any) -> Any:
    """An object that is replaced whenever the layer is adapted."""
    name = "bin_boundaries" if isinstance(layer, _BUCKETS) else "mean"
    return getattr(layer, "lookup_table" if isinstance(layer, LOOKUPS) else name, None)


def digest(state: Mapping[str, tf.Tensor]) -> str:
    parts = [(name, tf.io.serialize_tensor(value).numpy()) for name, value in sorted(state.items())]
    return hashlib.sha256(b"".join(name.encode() + part for name, part in parts)).hexdigest()


@contextlib.contextmanager
def watching(on_event: Callable[[str, Any], None]) -> Iterator[None]:
    """Tells when any such layer has been "adapted", "given" its state, or "called".

    Nothing else can reach a layer in the middle of `build_model`, before it sizes the next one.
    """

    def watched(method: Callable[..., Any], event: str) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(method)
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if event != "called" and layer in _overwritten_lookups:
                keras_private.allow_another_size(layer)
            # Keras 3 may build a Normalization in a trace, whose tensors it would then keep.
            is_lifted = event == "adapted" and isinstance(layer, keras.layers.Normalization)
            with tf.init_scope() if is_lifted else contextlib.nullcontext():
                result = method(layer, *args, **kwargs)
            if event == "called" or tf.executing_eagerly():
                on_event(event, layer)
            return result

        call.__signature__ = inspect.signature(method)  # Keras passes what `call` asks for.
        return call

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(patch.object(keras.layers.Normalization, "__call__", _built_first))
        for kind in KINDS:
            giver = "set_vocabulary" if kind in LOOKUPS else "__init__"
            for name, event in (
                ("finalize_state", "adapted"),
                (giver, "given"),
                ("call", "called"),
            ):
                cleanup.enter_context(patch.object(kind, name, watched(vars(kind)[name], event)))
        yield


@tf.autograph.experimental.do_not_convert
def _built_first(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Built within a `Dataset.map`, Keras 3's Normalization gets variables that hold nothing."""
    if not layer.built and tf.is_symbolic_tensor(inputs):
        with tf.init_scope():
            layer.build(tuple(inputs.shape))
    return super(keras.layers.Normalization, layer).__call__(inputs, *args, **kwargs)
