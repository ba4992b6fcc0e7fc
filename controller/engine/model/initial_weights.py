"""Describes the weights that a model begins with."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of
from controller.engine.model import initial_kernels, numpy_draws
from controller.engine.model.initial_kernels import Initialized
from controller.engine.parts import ModelParts
from controller.fingerprints import arguments, digests
from controller.records.provenance import InitialWeights
from controller.support.generators import MAX_TYPED_SEED

_CONSTANT_INITIALIZERS = ("Zeros", "Ones", "Constant")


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
    initialized = list(initial_kernels.find_initialized(parts.variables, parts.layers.values()))
    fixed, random = _fixed_and_random(parts, initialized)
    return InitialWeights(
        initializers=digests.of_parts(kinds, list(_typed_seeds(parts))),
        seeds=digests.of_parts(seeds) if any(seeds) else None,
        fixed_sums=_sums(map(numpy_draws.without_chance, _read(fixed))),
        random_sums=_sums(_read(random)),
        kernels=_describe_kernels(initialized),
    )


def _typed_seeds(parts: ModelParts) -> Iterator[tuple[str, int]]:
    """Yields the seeds that a person chose for the layers' random draws, with the layers' paths."""
    for path, layer in sorted(parts.layers.items()):
        for value in vars(layer).values():
            if isinstance(value, keras.random.SeedGenerator):
                seed = value.get_config()["seed"]
                if seed is not None and seed < MAX_TYPED_SEED:
                    yield path, seed


def _fixed_and_random(
    parts: ModelParts, initialized: Sequence[Initialized]
) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Returns the float variables that no seed decides, and then the model's other ones."""
    constants = handles_of(
        each.variable
        for each in initialized
        if type(each.initializer).__name__ in _CONSTANT_INITIALIZERS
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


def _describe_kernels(initialized: Sequence[Initialized]) -> dict[str, list[list[float]]]:
    """Returns two sets of sums for each kernel: of its values, and of what the script gave it."""
    kernels = initial_kernels.kernels_among(initialized)
    is_trained = initial_kernels.have_been_trained(initialized)
    given = initial_kernels.without_chance(kernels, is_trained=is_trained)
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
