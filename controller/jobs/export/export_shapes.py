"""Finds the input sizes that a model takes, which may be more than its data had."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat
from controller.compat.variables import tf_variable
from controller.engine import microbatches
from controller.solver import steps

_MAX_TRIED_ALONE = 8


def widest_specs(model: Any, specs: Any, sample: Any) -> Any:
    """Returns `specs`, with None for each size that the model leaves open.

    Args:
      sample: A batch of features that fits them.
    """
    declared = getattr(model, "inputs", None)
    if isinstance(declared, list) and declared and all(hasattr(x, "shape") for x in declared):
        specs = _as_declared(specs, declared)
    if not (keras_compat.recurrent_states(model) or keras_compat.fixed_batch_size(model)):
        sample = microbatches.take(sample, [0, 0])
    for axis, places in _candidates(tf.nest.flatten(specs)):
        leaves, values = tf.nest.flatten(specs), tf.nest.flatten(sample)
        for place in places:
            sizes = leaves[place].shape.as_list()
            sizes[axis] = None
            leaves[place] = tf.TensorSpec(sizes, leaves[place].dtype)
            values[place] = tf.concat([values[place]] * 2, axis)
        opened = tf.nest.pack_sequence_as(specs, leaves)
        if opened != specs and _takes(model, opened, tf.nest.pack_sequence_as(sample, values)):
            specs = opened
    return specs


def _candidates(specs: list[Any]) -> Iterator[tuple[int, list[int]]]:
    """Yields an axis and the inputs to widen on it: each alone, then all of a size together."""
    dense = {n: each.shape for n, each in enumerate(specs) if isinstance(each, tf.TensorSpec)}
    for axis in range(1, max((shape.rank or 0 for shape in dense.values()), default=0)):
        sizes = {n: shape[axis] for n, shape in dense.items() if (shape.rank or 0) > axis}
        for size in sorted(set(sizes.values()) - {None, 1}):
            places = [place for place in sizes if sizes[place] == size]
            yield from ((axis, [place]) for place in places[:_MAX_TRIED_ALONE])
            if len(places) > 1:
                yield axis, places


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


def _takes(model: Any, specs: Any, wider: Any) -> bool:
    """Returns whether the model takes these wider features, and as well when traced for `specs`."""

    def call(features: Any) -> list[Any]:
        outputs = steps.in_full_precision(model(features, training=False))
        return tf.nest.flatten(outputs, expand_composites=True)

    state = [tf_variable(each) for each in model.non_trainable_variables]
    try:
        with keras_compat.variables_restored(state):
            expected = call(wider)
        with keras_compat.variables_restored(state):
            found = tf.function(call).get_concrete_function(specs)(wider)
    except Exception:  # It needs the size that it had, which is the answer.
        return False
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if tf.is_tensor(a)]
    return all(
        a.shape == b.shape and (not a.dtype.is_floating or np.allclose(a, b, 1e-2, 1e-3, True))
        for a, b in pairs
    )
