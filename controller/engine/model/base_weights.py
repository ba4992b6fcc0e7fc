"""Notes a model's weights before any training, so that an export can tell which have changed."""

import weakref
from collections.abc import Mapping

import tensorflow as tf

from controller.compat import tf_private
from controller.engine import checksums
from controller.engine.parts import ModelParts
from controller.types import Model

# A script may train one model in several calls of `fit`. Its base is what the first call was given.
_bases: weakref.WeakKeyDictionary[Model, dict[str, str]] = weakref.WeakKeyDictionary()


def note(parts: ModelParts) -> dict[str, str]:
    """Returns a checksum of each of the model's weights as this process first saw it, by key."""
    base = _bases.setdefault(parts.model, {})
    for key, variable in parts.model_weights().items():
        if key not in base:
            base[key] = checksum_of(variable)
    return dict(base)


def remember(parts: ModelParts, base: Mapping[str, str]) -> None:
    """Takes the checksums that a checkpoint has recorded as those that were first seen."""
    _bases.setdefault(parts.model, dict(base))


def checksum_of(variable: tf.Variable) -> str:
    value = tf_private.read_to_host(variable)
    return f"{checksums.of_tensors([value]):08x}"
