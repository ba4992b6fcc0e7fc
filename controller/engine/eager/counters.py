"""The numbers and flags that an eager step keeps in attributes of its Task and its layers.

A traced step cannot change those, but an eager one may count its calls and branch on the count. So
a trial puts them back, and a checkpoint holds them.
"""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat.variables import LAYERS
from controller.engine.parts import ModelParts
from controller.fingerprints import attributes, model_code

_PREFIX = "counters"
_INT64_LIMIT = 2**63


@contextlib.contextmanager
def restored(parts: ModelParts) -> Iterator[None]:
    """Puts the counters back after the block."""
    before = [(owner, dict(vars(owner))) for owner in _owners(parts).values()]
    try:
        yield
    finally:
        for owner, held in before:
            # A flag may say that the owner has made its variables, which stay.
            if not _has_new_variables(owner, held):
                vars(owner).update(_counters_among(held, type(owner)))


def as_tensors(parts: ModelParts) -> dict[str, tf.Tensor]:
    """Returns the counters by their keys in a checkpoint."""
    tensors = {}
    for path, owner in _owners(parts).items():
        for name, value in _counters_among(vars(owner), type(owner)).items():
            if isinstance(value, float):
                tensors[f"{_PREFIX}/{path}/{name}"] = tf.constant(value, tf.float64)
            elif abs(value) < _INT64_LIMIT:
                dtype = tf.bool if isinstance(value, bool) else tf.int64
                tensors[f"{_PREFIX}/{path}/{name}"] = tf.constant(value, dtype)
    return tensors


def load(parts: ModelParts, saved: TensorReader) -> None:
    """Gives the counters the values that a checkpoint has for them."""
    for path, owner in _owners(parts).items():
        kind: type = type(owner)
        for name in model_code.state_attributes(kind):
            key = f"{_PREFIX}/{path}/{name}"
            if key in saved.shapes:
                attributes.of(owner)  # It notes what `first_values` returns.
                vars(owner)[name] = saved.read(key).numpy().item()


def first_values(parts: ModelParts) -> list[float]:
    """Returns what the counters began with, in rising order. Zeros are left out."""
    values: list[float] = []
    for owner in _owners(parts).values():
        if _counters_among(vars(owner), type(owner)):
            values += _counters_among(attributes.of(owner), type(owner)).values()
    return sorted(filter(None, values))


def _owners(parts: ModelParts) -> dict[str, object]:
    return {"task": parts.task, **parts.layers}


def _counters_among(held: dict[str, object], kind: type) -> dict[str, int | float]:
    """Returns those of an object's attributes that are numbers, and that its steps change."""
    changing = model_code.state_attributes(kind)
    return {
        name: value
        for name, value in held.items()
        if name in changing and isinstance(value, int | float)
    }


def _has_new_variables(owner: object, before: dict[str, object]) -> bool:
    kind: type = type(owner)
    now = {name: vars(owner).get(name) for name in model_code.state_attributes(kind)}
    changed = (value for name, value in now.items() if value is not before.get(name))
    return any(isinstance(value, (tf.Variable, keras.Variable, *LAYERS)) for value in changed)
