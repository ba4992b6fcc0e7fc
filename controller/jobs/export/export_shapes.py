"""Finds the input sizes that a model takes, which may be more than its data had."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat
from controller.compat.variables import tf_variable
from controller.engine import microbatches
from controller.solver import steps
from controller.types import Model, Nest

# Of the inputs that share a size, only this many are tried one at a time.
_MAX_TRIED_ALONE = 8


def as_declared(model: Model, specs: Nest) -> Nest:
    """Returns `specs`, with None for each size that the model's `Input` leaves open."""
    declared = getattr(model, "inputs", None)
    if isinstance(declared, list) and declared and all(hasattr(x, "shape") for x in declared):
        return _as_declared(specs, declared)
    return specs


def widest_specs(function: Callable[[Nest], Nest], model: Model, specs: Nest, sample: Nest) -> Nest:
    """Returns `specs`, with None for each size of which `function` takes twice as much too.

    Args:
      function: Returns the outputs of `model` for a batch of features.
      sample: A batch of features that fits them.
    """
    has_fixed_batch = keras_compat.recurrent_states(model) or keras_compat.fixed_batch_size(model)
    if not has_fixed_batch:
        sample = microbatches.take(sample, [0, 0])  # Two examples are enough to try it on.
    for axis, indices in _candidates(tf.nest.flatten(specs)):
        leaves = tf.nest.flatten(specs)
        values = tf.nest.flatten(sample)
        for index in indices:
            sizes = leaves[index].shape.as_list()
            sizes[axis] = None
            leaves[index] = tf.TensorSpec(sizes, leaves[index].dtype)
            values[index] = tf.concat([values[index]] * 2, axis)
        opened = tf.nest.pack_sequence_as(specs, leaves)
        wider = tf.nest.pack_sequence_as(sample, values)
        if opened != specs and _takes(function, model, opened, wider):
            specs = opened
    return specs


def _candidates(specs: list[tf.TypeSpec]) -> Iterator[tuple[int, list[int]]]:
    """Yields an axis and the inputs to widen on it: each alone, then all of a size together."""
    shapes = {
        index: spec.shape for index, spec in enumerate(specs) if isinstance(spec, tf.TensorSpec)
    }
    max_rank = max((shape.rank or 0 for shape in shapes.values()), default=0)
    for axis in range(1, max_rank):
        sizes = {index: shape[axis] for index, shape in shapes.items() if (shape.rank or 0) > axis}
        for size in sorted(set(sizes.values()) - {None, 1}):
            indices = [index for index in sizes if sizes[index] == size]
            for index in indices[:_MAX_TRIED_ALONE]:
                yield axis, [index]
            if len(indices) > 1:
                yield axis, indices


def _as_declared(specs: Nest, inputs: list[Nest]) -> Nest:
    """Returns `specs`, with None for each size that the model's `inputs` declare as None."""
    leaves = tf.nest.flatten(specs)
    by_name = {declared.name: declared for declared in inputs}
    is_flat_dict = isinstance(specs, Mapping) and len(specs) == len(leaves)
    if is_flat_dict and by_name.keys() <= specs.keys():
        inputs = [by_name.get(name) for name in sorted(specs)]  # The order of `leaves`.
    if len(inputs) != len(leaves):
        return specs

    def opened(spec: tf.TypeSpec, declared: Nest) -> tf.TypeSpec:
        is_dense = isinstance(spec, tf.TensorSpec) and declared is not None
        if not is_dense or spec.shape.rank != len(declared.shape):
            return spec
        sizes = zip(spec.shape, declared.shape, strict=True)
        return tf.TensorSpec([size if fixed else None for size, fixed in sizes], spec.dtype)

    return tf.nest.pack_sequence_as(specs, list(map(opened, leaves, inputs)))


def _takes(function: Callable[[Nest], Nest], model: Model, specs: Nest, wider: Nest) -> bool:
    """Returns whether `function` takes these wider features, also when traced for `specs`."""

    def call(features: Nest) -> list[tf.Tensor]:
        outputs = steps.in_full_precision(function(features))
        return tf.nest.flatten(outputs, expand_composites=True)

    state = [tf_variable(variable) for variable in model.non_trainable_variables]
    state += keras_compat.recurrent_states(model)
    try:
        with keras_compat.variables_restored(state):
            expected = call(wider)
        with keras_compat.variables_restored(state):
            found = tf.function(call).get_concrete_function(specs)(wider)
    except Exception:  # It needs the size that it had, which is the answer.
        return False
    pairs = list(zip(found, expected, strict=True))
    return all(_agree(traced, eager) for traced, eager in pairs if tf.is_tensor(traced))


def _agree(traced: tf.Tensor, eager: tf.Tensor) -> bool:
    """Returns whether two outputs have the same shape, and about the same values if floats."""
    if traced.shape != eager.shape:
        return False
    if not traced.dtype.is_floating:
        return True
    return np.allclose(traced, eager, rtol=1e-2, atol=1e-3, equal_nan=True)


def resized(specs: Nest, batch_size: int | None, name: str | None = None) -> Nest:
    """Returns `specs` for a batch of `batch_size` examples. The dense ones get the `name`."""

    def resize(spec: tf.TypeSpec) -> tf.TypeSpec:
        shape = [batch_size, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.SparseTensorSpec(shape, spec.dtype)
        return tf.TensorSpec(shape, spec.dtype, name)

    return tf.nest.map_structure(resize, specs)


def batch_size_of(model: Model) -> int | None:
    """Returns None for any batch size, unless the model keeps a state for each example of one.

    Its `inputs` cannot tell, since a Sequential with no `Input` takes them from its first batch.
    """
    return next((state.shape[0] for state in keras_compat.recurrent_states(model)), None)
