"""Describes the weights that a model begins with."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.fingerprints import arguments, digests
from controller.records.provenance import InitialWeights

_VALUES_READ = 64  # Of each variable.
_CONSTANT_INITIALIZERS = ("Zeros", "Ones", "Constant")

_first_values: dict[int, str] = {}  # By the id of each variable's handle, while that is alive.


def describe(parts: ModelParts) -> InitialWeights:
    initializers = {
        f"{path}.{name}": value
        for path, layer in parts.layers.items()
        if keras_compat.is_stock(layer)
        for name, value in vars(layer).items()
        if name.endswith("_initializer")
    }
    kinds = sorted((name, _describe_initializer(each)) for name, each in initializers.items())
    seeds = [keras_private.seed_of_initializer(each) for _, each in sorted(initializers.items())]
    fixed, random = _fixed_and_random(parts)
    return InitialWeights(
        initializers=digests.of_parts(kinds),
        seeds=digests.of_parts(seeds) if any(seeds) else None,
        fixed_sums=_sums(fixed),
        random_sums=_sums(random),
    )


def of_outlying(state: TrainingState) -> str:
    """Returns a digest of the first values of variables such as a weight that the loss captures."""
    variables = [each for key, each in state.unnamed.items() if key.startswith("other/")]
    note_first_values(variables)
    handles = map(_handle_of, variables)
    return digests.of_parts(
        sorted(_first_values[id(each)] for each in handles if id(each) in _first_values)
    )


def note_first_values(variables: Iterable[tf.Variable]) -> None:
    """Call it before a checkpoint or a hook assigns to them. Matrices may be drawn at random."""
    for each in variables:
        is_a_setting = each.dtype.is_floating and each.shape.rank in (0, 1) and not each.trainable
        if is_a_setting and id(handle := _handle_of(each)) not in _first_values:
            _first_values[id(handle)] = digests.of_constant(np.asarray(each.numpy()))
            weakref.finalize(handle, _first_values.pop, id(handle))


def _handle_of(variable: tf.Variable) -> tf.Tensor:
    return tf_private.copies_of(variable)[0].handle


def _fixed_and_random(parts: ModelParts) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Returns the float variables that no seed decides, and then the model's other ones."""
    of_constants = handles_of(
        variable
        for layer in parts.layers.values()
        if keras_compat.is_stock(layer)
        for name, initializer in vars(layer).items()
        if type(initializer).__name__ in _CONSTANT_INITIALIZERS
        if hasattr(variable := vars(layer).get(name.removesuffix("_initializer")), "assign")
    )
    of_constants |= handles_of(
        layer.embeddings for layer in parts.layers.values() if _has_given_embeddings(layer)
    )
    weights = parts.model_weights()
    fixed, random = [], []
    for key, variable in sorted(parts.variables.items()):
        if not variable.dtype.is_floating:
            continue
        is_a_setting = variable.shape.rank == 0 and not variable.trainable
        if is_a_setting or of_constants & handles_of([variable]):
            fixed.append(variable)
        elif key in weights:
            random.append(variable)
    return fixed, random


def _has_given_embeddings(layer: Any) -> bool:
    """Returns whether an Embedding holds values that its initializer cannot have drawn."""
    limit = getattr(getattr(layer, "embeddings_initializer", None), "maxval", None)
    if limit is None or not (keras_compat.is_stock(layer) and layer.built):
        return False
    return bool(_sample(np.asarray(layer.embeddings)).max() > limit)


def _sample(values: Any) -> np.ndarray:
    """Returns evenly spread values. The stride is odd, so that it does not stay on one column."""
    flat = np.ravel(values)
    return flat[:: len(flat) // _VALUES_READ | 1]


def _sums(variables: Iterable[tf.Variable]) -> list[float]:
    firsts = [tf_private.copies_of(each)[0] for each in variables]
    samples = [_sample(each) for each in tf_private.reader_of(firsts)()]
    values = np.nan_to_num(np.concatenate([[], *samples], dtype=np.float64), posinf=0, neginf=0)
    weights = 1.5 + np.sin(np.arange(len(values)))
    return [float(np.abs(values) @ weights), float(np.maximum(values, 0) @ weights)]


def _describe_initializer(initializer: Any) -> str:
    if not (keras_compat.is_stock(initializer) and hasattr(initializer, "get_config")):
        return "the user's own"
    # A Constant may hold a matrix that was drawn at random. Its variable shows that.
    config = {
        k: v for k, v in vars(initializer).items() if k[0] != "_" and k != "seed" and np.isscalar(v)
    }
    if type(initializer).__name__ != "Constant":
        config["seed"] = initializer.get_config().get("seed")
    return type(initializer).__name__ + arguments.as_text(config)
