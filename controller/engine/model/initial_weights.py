"""Describes the weights that a model begins with."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.fingerprints import arguments, digests
from controller.records.provenance import InitialWeights
from controller.support.generators import MAX_TYPED_SEED
from controller.types import Layer, Variable

_VALUES_READ = 64  # Of each variable.
_CONSTANT_INITIALIZERS = ("Zeros", "Ones", "Constant")

_first_values: dict[int, str] = {}  # By the id of each variable's handle, while that is alive.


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
        fixed_sums=_sums(fixed),
        random_sums=_sums(random),
    )


def of_outlying(state: TrainingState) -> str:
    """Returns a digest of the first values of variables such as a weight that the loss captures."""
    variables = [variable for key, variable in state.unnamed.items() if key.startswith("other/")]
    note_first_values(variables)
    handle_ids = [id(_handle_of(variable)) for variable in variables]
    noted = [_first_values[handle_id] for handle_id in handle_ids if handle_id in _first_values]
    return digests.of_parts(sorted(noted))


def note_first_values(variables: Iterable[tf.Variable]) -> None:
    """Remembers the values of those that are settings, before a checkpoint or a hook assigns any.

    Matrices are left out, since they may be drawn at random.
    """
    for variable in variables:
        is_scalar_or_vector = variable.shape.rank in (0, 1)
        is_a_setting = variable.dtype.is_floating and is_scalar_or_vector and not variable.trainable
        if not is_a_setting:
            continue
        handle = _handle_of(variable)
        if id(handle) not in _first_values:
            _first_values[id(handle)] = digests.of_constant(np.asarray(variable.numpy()))
            weakref.finalize(handle, _first_values.pop, id(handle))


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
    layers = parts.layers.values()
    constants = handles_of(variable for layer in layers for variable in _begun_as_constants(layer))
    constants |= handles_of(layer.embeddings for layer in layers if _has_given_embeddings(layer))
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


def _begun_as_constants(layer: Layer) -> Iterator[Variable]:
    """Yields the variables of a stock layer that have a constant initializer, as a bias has."""
    if not keras_compat.is_stock(layer):
        return
    attributes = vars(layer)
    for name, initializer in attributes.items():
        if type(initializer).__name__ in _CONSTANT_INITIALIZERS:
            variable = attributes.get(name.removesuffix("_initializer"))
            if hasattr(variable, "assign"):
                yield variable


def _has_given_embeddings(layer: Layer) -> bool:
    """Returns whether an Embedding holds values that its initializer cannot have drawn."""
    initializer = getattr(layer, "embeddings_initializer", None)
    limit = getattr(initializer, "maxval", None)
    if limit is None or not (keras_compat.is_stock(layer) and layer.built):
        return False
    return bool(_sample(np.asarray(layer.embeddings)).max() > limit)


def _sample(values: np.ndarray | tf.Tensor) -> np.ndarray:
    """Returns about `_VALUES_READ` of the values, evenly spaced."""
    flat = np.ravel(values)
    stride = (len(flat) // _VALUES_READ) | 1  # It is odd, so that it does not stay on one column.
    return flat[::stride]


def _sums(variables: Iterable[tf.Variable]) -> list[float]:
    """Returns two weighted sums of a sample of the values, which tell them from others."""
    first_copies = [tf_private.copies_of(variable)[0] for variable in variables]
    read = tf_private.reader_of(first_copies)
    samples = [_sample(value) for value in read()]
    values = np.concatenate([[], *samples], dtype=np.float64)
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
