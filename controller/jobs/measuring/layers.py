"""Names a trainer's layers, and finds the weights of each."""

import collections
import re
from collections.abc import Mapping

import keras
import tensorflow as tf
import tf_keras

from controller.checkpoints.warm_start import UNNAMED
from controller.compat import keras_compat
from controller.compat.variables import MODELS, handles_of
from controller.engine.model.training_state import TrainingState
from controller.jobs.measuring.record import Activation, LayerInfo
from controller.types import Layer

_MODEL_LIBRARIES = ("official.", "keras_hub.")
_ACTIVATIONS = {
    "relu": Activation.RECTIFIER,
    "relu6": Activation.RECTIFIER,
    "sigmoid": Activation.SIGMOID,
    "hard_sigmoid": Activation.SIGMOID,
    "tanh": Activation.TANH,
    "hard_tanh": Activation.TANH,
    "softmax": Activation.SOFTMAX,
}


def weights_of(state: TrainingState) -> dict[str, tf.Variable]:
    """Returns the floating-point weights by key, with any that train outside the model."""
    outside = {key: variable for key, variable in state.unnamed.items() if variable.trainable}
    weights = state.weights | outside
    return {key: variable for key, variable in weights.items() if variable.dtype.is_floating}


def describe_all(state: TrainingState) -> dict[str, LayerInfo]:
    """Returns each layer by its path. A weight that is in no layer counts as one itself."""
    parts = state.parts
    keys_by_owner = collections.defaultdict(list)
    for key, variable in weights_of(state).items():
        keys_by_owner[_owner_of(key, variable, parts.layers)].append(key)
    described = {
        path: _describe(path, layer, keys_by_owner.pop(path, []), _backbone_of(path, parts.layers))
        for path, layer in parts.layers.items()
    }
    for path, keys in keys_by_owner.items():
        described[path] = LayerInfo(path=path, name="variable", kind="variable", keys=keys)
    return described


def trainable_keys(state: TrainingState) -> set[str]:
    """Returns the keys of the weights that neither their own flag nor a layer's has frozen."""
    parts = state.parts
    flags = parts.trainable()
    frozen = tuple(f"{path}/" for path in parts.layers if not flags[path])
    return {
        key
        for key, variable in weights_of(state).items()
        if flags.get(key, variable.trainable)
        and not f"{_owner_of(key, variable, parts.layers)}/".startswith(frozen)
    }


def _owner_of(key: str, variable: tf.Variable, layers: Mapping[str, Layer]) -> str:
    """Returns the path of the innermost layer that holds a variable, or else the variable's key."""
    if key.startswith(UNNAMED):  # Its key says nothing of its layer.
        handles = handles_of([variable])
        for path in sorted(layers, key=len, reverse=True):
            if layers[path].built and handles <= handles_of(layers[path].variables):
                return path
    path = key
    while path := path.rpartition("/")[0]:
        if path in layers:
            return path
    return key


def _describe(path: str, layer: Layer, keys: list[str], backbone: str | None) -> LayerInfo:
    is_channels_first = getattr(layer, "data_format", None) == "channels_first"
    return LayerInfo(
        path=path,
        name=_name_of(layer),
        kind=type(layer).__name__,
        keys=keys,
        activation=_activation_of(layer),
        unit_axis=1 if is_channels_first else -1,
        backbone=backbone,
    )


def _backbone_of(path: str, layers: Mapping[str, Layer]) -> str | None:
    """Returns the path of the innermost ready-made network that holds a layer, if there is one."""
    while path := path.rpartition("/")[0]:
        holder = layers.get(path)
        if isinstance(holder, MODELS) and type(holder).__module__.startswith(_MODEL_LIBRARIES):
            return path
    return None


def _name_of(layer: Layer) -> str:
    """Returns the layer's name, or its class's in place of one that Keras made up.

    A name such as "dense_3" depends on what the process has built before.
    """
    kind = type(layer).__name__
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    made_up = {kind.lower().replace("_", "")}
    if isinstance(layer, MODELS):
        made_up.add("model")
    return kind if stem in made_up else str(layer.name)


def _activation_of(layer: Layer) -> Activation:
    if isinstance(layer, keras.layers.ReLU | tf_keras.layers.ReLU):
        return Activation.OTHER if layer.negative_slope else Activation.RECTIFIER
    if not keras_compat.is_stock(layer):  # It may apply its `activation` anywhere within.
        return Activation.OTHER
    function = getattr(layer, "activation", None)
    return _ACTIVATIONS.get(getattr(function, "__name__", ""), Activation.OTHER)
