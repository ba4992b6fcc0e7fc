"""Describes the weights that a model begins with."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of
from controller.engine.model import initial_kernels, numpy_draws
from controller.engine.parts import ModelParts
from controller.fingerprints import arguments, digests
from controller.records.provenance import InitialWeights
from controller.support.generators import MAX_TYPED_SEED

_CONSTANT_INITIALIZERS = ("Zeros", "Ones", "Constant")
# These are the variables whose initializers are not named `<variable>_initializer`.
_OTHER_NAMES = {
    "depthwise": ("depthwise_kernel", "kernel"),
    "pointwise": ("pointwise_kernel",),
    "recurrent": ("recurrent_kernel",),
}


def describe(parts: ModelParts) -> InitialWeights:
    """Returns digests of the model's initializers and their seeds, and sums of its weights."""
    initializers = {
        f"{path}.{name}": value
        for path, layer in parts.layers.items()
        if keras_compat.is_stock(layer)
        for name, value in vars(layer).items()
        if name.endswith("_initializer")
    }
    by_name = sorted(initializers.items())
    kinds = [(name, _describe_initializer(initializer)) for name, initializer in by_name]
    seeds = [keras_private.seed_of_initializer(initializer) for _, initializer in by_name]
    fixed, random = _fixed_and_random(parts)
    return InitialWeights(
        initializers=digests.of_parts(kinds, list(_typed_seeds(parts))),
        seeds=digests.of_parts(seeds) if any(seeds) else None,
        fixed_sums=_sums(map(numpy_draws.without_chance, _read(fixed))),
        random_sums=_sums(_read(random)),
        kernels=_describe_kernels(parts),
    )


def _typed_seeds(parts: ModelParts) -> Iterator[tuple[str, int]]:
    """Yields the seeds that a person chose for the layers' random draws, with the layers' paths."""
    for path, layer in sorted(parts.layers.items()):
        for value in vars(layer).values():
            if isinstance(value, keras.random.SeedGenerator):
                seed = value.get_config()["seed"]
                if seed is not None and seed < MAX_TYPED_SEED:
                    yield path, seed


def _handle_of(variable: tf.Variable) -> tf.Tensor:
    return tf_private.copies_of(variable)[0].handle


def _fixed_and_random(parts: ModelParts) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Returns the float variables that no seed decides, and then the model's other ones."""
    constants = handles_of(
        variable
        for _, variable, initializer in _initialized(parts)
        if type(initializer).__name__ in _CONSTANT_INITIALIZERS
    )
    weights = parts.model_weights()
    fixed = []
    random = []
    for key, variable in sorted(parts.variables.items()):
        if not variable.dtype.is_floating:
            continue
        is_a_setting = variable.shape.rank == 0 and not variable.trainable
        if is_a_setting or constants & handles_of([variable]):
            fixed.append(variable)
        elif key in weights:
            random.append(variable)
    return fixed, random


def _initialized(parts: ModelParts) -> Iterator[tuple[str, tf.Variable, Any]]:
    """Yields the key of each variable of a stock layer, the variable and its initializer."""
    keys = {id(_handle_of(variable)): key for key, variable in parts.variables.items()}
    for layer in filter(keras_compat.is_stock, parts.layers.values()):
        attributes = vars(layer)
        for name, initializer in attributes.items():
            if not name.endswith("_initializer"):
                continue
            stem = name.removesuffix("_initializer")
            names = _OTHER_NAMES.get(stem, (stem, f"_{stem}"))
            found = (attributes.get(each) for each in names)
            variable = next((each for each in found if hasattr(each, "assign")), None)
            for handle in handles_of([] if variable is None else [variable]) & keys.keys():
                yield keys[handle], parts.variables[keys[handle]], initializer


def _describe_kernels(parts: ModelParts) -> dict[str, list[list[float]]]:
    """Returns two sets of sums for each kernel: of its values, and of what the script gave it."""
    kernels = {}
    for key, variable, initializer in _initialized(parts):
        seed = keras_private.seed_of_initializer(initializer)
        # In half precision, rounding would hide that an EinsumDense has scaled its draw.
        is_precise = variable.dtype in (tf.float32, tf.float64)
        is_a_kernel = variable.shape.rank > 1 and 0 not in variable.shape
        if seed is not None and keras_compat.is_stock(initializer) and is_a_kernel and is_precise:
            first_copy = tf_private.copies_of(variable)[0]
            kernels[key] = initial_kernels.Kernel(first_copy, initializer, seed)
    given = initial_kernels.without_chance(kernels)
    return {key: [_sums_of(kernel.values), _sums_of(given[key])] for key, kernel in kernels.items()}


def _read(variables: Iterable[tf.Variable]) -> Iterable[tf.Tensor]:
    first_copies = [tf_private.copies_of(variable)[0] for variable in variables]
    read = tf_private.reader_of(first_copies)
    return read()


def _sums(arrays: Iterable[np.ndarray | tf.Tensor]) -> list[float]:
    """Returns two weighted sums of a sample of the values, which tell them from others."""
    samples = [initial_kernels.sample(array) for array in arrays]
    return _sums_of(np.concatenate([[], *samples], dtype=np.float64))


def _sums_of(values: np.ndarray) -> list[float]:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    weights = 1.5 + np.sin(np.arange(len(values)))
    return [float(np.abs(values) @ weights), float(np.maximum(values, 0) @ weights)]


def _describe_initializer(initializer: Any) -> str:
    if not (keras_compat.is_stock(initializer) and hasattr(initializer, "get_config")):
        return "the user's own"
    # Only scalars count. A Constant may hold a matrix that was drawn at random, and its variable
    # shows that.
    config = {
        name: value
        for name, value in vars(initializer).items()
        if not name.startswith("_") and name != "seed" and np.isscalar(value)
    }
    kind = type(initializer).__name__
    if kind != "Constant":
        config["seed"] = initializer.get_config().get("seed")
    return kind + arguments.as_text(config)
