"""Finds the Keras mask that applies to a loss, and lines masks and weights up with its axes."""

import functools

import tensorflow as tf

from controller.compat import graphs, keras_private
from controller.errors import ConfigError
from controller.solver import lineage, positions
from controller.types import Nest


def mask_for(losses: tf.Tensor | tf.RaggedTensor, outputs: Nest) -> tf.Tensor | None:
    """Returns a mask that is True where every masked output that went into `losses` is real."""
    leaves = [leaf for leaf in tf.nest.flatten(outputs) if leaf is not None]
    if len(leaves) > 1 and any(map(has_mask, leaves)):
        leaves = [leaves[index] for index in lineage.sources_of(losses, leaves)]
    masks = [mask for mask in map(keras_private.mask_of, leaves) if mask is not None]
    if not masks:
        return None
    compatible = [mask for mask in masks if masks[0].shape.is_compatible_with(mask.shape)]
    return functools.reduce(tf.logical_and, compatible)


def mask_of_plain_loss(key: str, losses: tf.Tensor, outputs: Nest) -> tf.Tensor | None:
    """Returns the outputs' mask, unless the Task has already reduced the loss over its axes."""
    mask = mask_for(losses, outputs)
    if mask is None:
        return None
    masked_outputs = [leaf for leaf in tf.nest.flatten(outputs) if has_mask(leaf)]
    fate = positions.fate(losses, masked_outputs)
    if fate is positions.Fate.SLICED and losses.shape.rank > 1:
        raise mismatch_error(key, mask, losses)
    if fate is positions.Fate.KEPT and covers(mask, losses.shape):
        return mask
    return None


def shared_mask(outputs: Nest) -> tf.Tensor | None:
    """Returns the mask of the outputs, if they all have the same one."""
    masks = [keras_private.mask_of(leaf) for leaf in tf.nest.flatten(outputs)]
    sources = {id(graphs.without_identities(mask)) for mask in masks}
    return masks[0] if len(sources) == 1 else None


def are_unshared(outputs: Nest) -> bool:
    """Returns whether some outputs are masked, but not all with the same mask."""
    return any(map(has_mask, tf.nest.flatten(outputs))) and shared_mask(outputs) is None


def has_mask(output: object) -> bool:
    return keras_private.mask_of(output) is not None


def covers(mask: tf.Tensor | None, shape: tf.TensorShape) -> bool:
    """Returns whether a mask has an entry for each position of a tensor of this shape."""
    if not isinstance(mask, tf.Tensor) or (mask.shape.rank or 0) > (shape.rank or 0):
        return False
    sizes = zip(mask.shape[1:], shape[1:], strict=False)
    return all(size in (mask_size, None) for mask_size, size in sizes)


def mismatch_error(key: str, mask: tf.Tensor, losses: tf.Tensor) -> ConfigError:
    """Returns the error for a loss on a slice such as `outputs[:, :-1]`.

    There it is the labels that say what is padding, and not the outputs' mask.
    """
    return ConfigError(
        f"The outputs' mask, of shape {mask.shape}, does not fit {key!r}, of shape "
        f"{losses.shape}, so padding would count. Return controller.Weighted(losses, weights)."
    )


def as_dense(weights: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
    """Returns weights or a mask in float32, padded with zeros if they were ragged."""
    if isinstance(weights, tf.RaggedTensor):
        weights = weights.to_tensor()
    return tf.cast(weights, tf.float32)


def align(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor | None:
    """Returns weights or a mask in float32 and with the rank of `values`, or None if they misfit.

    Axes are matched from the first one on, where broadcasting would match them from the last.
    """
    weights = tf.cast(weights, tf.float32)
    rank = values.shape.rank
    if rank is None or weights.shape.rank is None:  # Only the running graph knows the ranks.
        new_sizes = tf.ones([tf.rank(values) - tf.rank(weights)], tf.int32)
        return tf.reshape(weights, tf.concat([tf.shape(weights), new_sizes], axis=0))
    while weights.shape.rank > rank and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.shape.rank > rank:
        return None
    for weights_size, size in zip(weights.shape, values.shape, strict=False):
        if size and weights_size not in (1, None, size):
            return None
    new_axes = [tf.newaxis] * (rank - weights.shape.rank)
    return weights[(..., *new_axes)]
