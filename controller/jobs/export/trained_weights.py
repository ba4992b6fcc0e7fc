"""Writes only the weights that training has changed, and loads them onto the base model.

The file is NumPy's .npz. It has an array for each of those weights, and for the statistics and
vocabularies of the preprocessing layers, under its key in a checkpoint. Its entry `base` is JSON,
with the SHA-256 of each weight that was left out.
"""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from controller.compat import adapted, tf_private
from controller.engine.model import base_weights
from controller.engine.model.loader import ScoredModel
from controller.engine.parts import ModelParts
from controller.errors import ConfigError
from controller.jobs.export.model_call import ModelCall, NotCallable
from controller.jobs.export.runtime import Runtime
from controller.support import files
from controller.support.messages import some
from controller.task import Task
from controller.types import Model

_BASE = "base"
_ADAPTED = "adapted/"
_REMEDY = "Build the model as for training: from the same pretrained weights, with the same LoRA."


def write(scored: ScoredModel, path: str) -> Runtime:
    """Writes the file, takes those weights out of the model, and loads them from the file."""
    parts = ModelParts(scored.model, Task())
    weights = parts.model_weights()
    changed = _changed_weights(parts, scored.origin.base)
    base = {key: _digest_of(weights[key]) for key in weights.keys() - changed.keys()}
    arrays = {key: _as_array(variable) for key, variable in changed.items()}
    arrays |= {_ADAPTED + key: _as_array(value) for key, value in parts.adapted_tensors().items()}
    arrays[_BASE] = np.array(json.dumps(base, sort_keys=True))
    np.savez(path, **arrays)  # type: ignore[arg-type]

    whole = {key: _digest_of(variable) for key, variable in weights.items()}
    for variable in changed.values():
        variable.assign(tf.zeros_like(variable))
    load_trained_weights(scored.model, path)
    _require_base(weights, whole, path)

    try:  # This comes last, since a call may write to a weight.
        call = ModelCall(scored.built)
    except NotCallable:
        call = None
    return Runtime(
        name=f"TensorFlow {tf.__version__}",
        call=call and call.peek,
        advice=f"It has {len(changed):,} of the model's {len(weights):,} weights. Load them onto "
        "the base model with controller.load_trained_weights(model, path).",
    )


def load_trained_weights(model: Model, path: str | os.PathLike[str]) -> None:
    """Loads an export of the format "trained_weights" onto the model that training began with.

    Args:
      model: A built model, which has the weights that training left as they were.

    Raises:
      ConfigError: If it is another model, or has other weights. Then nothing is loaded.
    """
    path = files.resolve(path)
    arrays = _read(path)
    base = json.loads(arrays.pop(_BASE).item())
    parts = ModelParts(model, Task())
    weights = parts.model_weights()
    trained = {key: array for key, array in arrays.items() if not key.startswith(_ADAPTED)}
    states = _adapted_states(arrays)

    if missing := (trained.keys() | base.keys()) - weights.keys():
        raise ConfigError(f"The model lacks {some(sorted(missing))} of {path}. {_REMEDY}")
    if extra := weights.keys() - trained.keys() - base.keys():
        raise ConfigError(f"{path} does not know {some(sorted(extra))} of the model. {_REMEDY}")
    _require_base(weights, base, path)
    _require_room(parts, trained, states, path)

    for key, array in trained.items():
        weights[key].assign(_as_tensor(array, weights[key].dtype))
    for layer_path, state in states.items():
        layer = parts.adaptable[layer_path]
        if adapted.digest(state) != adapted.digest(adapted.state_of(layer)):
            adapted.set_state(layer, state)
    for layer in parts.layers.values():
        adapted.refresh(layer)


def _changed_weights(parts: ModelParts, base: Mapping[str, str]) -> dict[str, tf.Variable]:
    """Returns those that differ from the base, and the statistics that `adapt` has set."""
    return {
        key: variable
        for key, variable in parts.model_weights().items()
        if key.rpartition("/")[0] in parts.adaptable
        or base.get(key) != base_weights.checksum_of(variable)
    }


def _require_base(weights: Mapping[str, tf.Variable], base: Mapping[str, str], path: str) -> None:
    if other := [key for key, digest in base.items() if _digest_of(weights[key]) != digest]:
        raise ConfigError(
            f"{path} was trained on another base: the model has other values in "
            f"{some(sorted(other))}. {_REMEDY}"
        )


def _require_room(
    parts: ModelParts,
    trained: Mapping[str, np.ndarray],
    states: Mapping[str, adapted.State],
    path: str,
) -> None:
    """Refuses a model whose weights or preprocessing layers cannot take what the file has."""
    for key, array in trained.items():
        variable = parts.variables[key]
        if variable.shape != array.shape or _as_array(variable).dtype != array.dtype:
            raise ConfigError(
                f"{key} is {variable.dtype.name}{variable.shape.as_list()} in the model, but "
                f"{array.dtype}{list(array.shape)} in {path}. {_REMEDY}"
            )
    for layer_path, state in states.items():
        layer = parts.adaptable.get(layer_path)
        if layer is None or not adapted.can_take(layer, state):
            raise ConfigError(f"The model has no layer like {layer_path} of {path}. {_REMEDY}")


def _adapted_states(arrays: Mapping[str, np.ndarray]) -> dict[str, adapted.State]:
    """Returns the file's vocabularies and statistics, by the path of their layer."""
    states: dict[str, dict[str, tf.Tensor]] = {}
    for key, array in arrays.items():
        if key.startswith(_ADAPTED):
            layer_path, _, name = key.removeprefix(_ADAPTED).rpartition("/")
            states.setdefault(layer_path, {})[name] = tf.constant(array)
    return dict(states)


def _read(path: str) -> dict[str, np.ndarray]:
    content = io.BytesIO(files.read(path))
    try:
        with np.lib.npyio.NpzFile(content) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ConfigError(f"{path} is damaged, or is no .npz file: {error}") from error
    if _BASE not in arrays:
        raise ConfigError(f"{path} is not an export of the format 'trained_weights'.")
    return arrays


def _as_array(value: tf.Variable | tf.Tensor) -> np.ndarray:
    """Returns the value in a type that .npz can hold without pickling."""
    tensor = tf_private.read_to_host(value) if isinstance(value, tf.Variable) else value
    if tensor.dtype == tf.bfloat16:
        tensor = tf.cast(tensor, tf.float32)
    array = np.asarray(tensor)
    return array.astype(bytes) if tensor.dtype == tf.string else array


def _as_tensor(array: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.constant(array), dtype)


def _digest_of(variable: tf.Variable) -> str:
    array = np.ascontiguousarray(_as_array(variable))
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(array.data)
    return digest.hexdigest()
