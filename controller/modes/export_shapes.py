"""Finds the input sizes that a model takes, which may be more than its data had."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat
from controller.compat.variables import tf_variable
from controller.solver import steps


def widest_specs(model: Any, specs: Any, sample: Any) -> Any:
    """Returns `specs`, with None for each size that the model leaves open.

    Args:
      sample: A batch of features that fits them.
    """
    declared = getattr(model, "inputs", None)
    if isinstance(declared, list) and declared and all(hasattr(x, "shape") for x in declared):
        return _as_declared(specs, declared)
    leaves = tf.nest.flatten(specs)
    for place, spec in enumerate(leaves):
        opened = [*leaves[:place], _with_inner_axes_open(spec), *leaves[place + 1 :]]
        is_wider = opened[place] != spec
        if is_wider and _computes_the_same(model, tf.nest.pack_sequence_as(specs, opened), sample):
            leaves[place] = opened[place]
    return tf.nest.pack_sequence_as(specs, leaves)


def _as_declared(specs: Any, inputs: list[Any]) -> Any:
    leaves = tf.nest.flatten(specs)
    by_name = {each.name: each for each in inputs}
    if isinstance(specs, Mapping) and len(specs) == len(leaves) and by_name.keys() <= specs.keys():
        inputs = [by_name.get(name) for name in sorted(specs)]
    if len(inputs) != len(leaves):
        return specs

    def opened(spec: Any, declared: Any) -> Any:
        is_dense = isinstance(spec, tf.TensorSpec) and declared is not None
        if not is_dense or spec.shape.rank != len(declared.shape):
            return spec
        sizes = zip(spec.shape, declared.shape, strict=True)
        return tf.TensorSpec([size if fixed else None for size, fixed in sizes], spec.dtype)

    return tf.nest.pack_sequence_as(specs, list(map(opened, leaves, inputs)))


def _with_inner_axes_open(spec: Any) -> Any:
    """The last axis holds channels, unless the values are ids or text."""
    if not isinstance(spec, tf.TensorSpec) or (spec.shape.rank or 0) < 2:
        return spec
    is_of_tokens = spec.shape.rank == 2 and not spec.dtype.is_floating
    last = None if is_of_tokens else spec.shape[-1]
    return tf.TensorSpec([*[None] * (spec.shape.rank - 1), last], spec.dtype)


def _computes_the_same(model: Any, specs: Any, sample: Any) -> bool:
    def call(features: Any) -> list[Any]:
        outputs = steps.in_full_precision(model(features, training=False))
        return tf.nest.flatten(outputs, expand_composites=True)

    state = [tf_variable(each) for each in model.non_trainable_variables]
    try:
        with keras_compat.variables_restored(state):
            found = tf.function(call).get_concrete_function(specs)(sample)
    except Exception:  # Its code needs to know that size, which is the answer.
        return False
    with keras_compat.variables_restored(state):
        expected = call(sample)
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if tf.is_tensor(a)]
    return all(
        a.shape == b.shape and (not a.dtype.is_floating or np.allclose(a, b, 1e-2, 1e-3, True))
        for a, b in pairs
    )
