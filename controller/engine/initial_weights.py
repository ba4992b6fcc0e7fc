"""Describes the weights that a model begins with."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of
from controller.engine.parts import ModelParts
from controller.fingerprints import arguments, digests
from controller.records.provenance import InitialWeights

_VALUES_READ = 64  # Of each variable.
_CONSTANT_INITIALIZERS = ("Zeros", "Ones", "Constant")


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


def _sums(variables: Iterable[tf.Variable]) -> list[float]:
    firsts = [tf_private.copies_of(each)[0] for each in variables]
    starts = [np.ravel(each)[:_VALUES_READ] for each in tf_private.reader_of(firsts)()]
    values = np.nan_to_num(np.concatenate([[], *starts], dtype=np.float64), posinf=0, neginf=0)
    weights = 1.5 + np.sin(np.arange(len(values)))
    return [float(np.abs(values) @ weights), float(np.maximum(values, 0) @ weights)]


def _describe_initializer(initializer: Any) -> str:
    if not (keras_compat.is_stock(initializer) and hasattr(initializer, "get_config")):
        return "the user's own"
    # A Constant may hold a matrix that was drawn at random. Its variable shows that.
    config = {
        k: v for k, v in vars(initializer).items() if k[0] != "_" and k != "seed" and np.isscalar(v)
    }
    return type(initializer).__name__ + arguments.as_text(config)
