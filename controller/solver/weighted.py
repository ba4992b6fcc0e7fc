"""Weights and masks, by one rule: weight 0 is absent, and weight 2 is twice."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import graphs, keras_private
from controller.errors import ConfigError
from controller.solver import positions

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Weighted:
    """A loss that is Σ w·l / Σ w over the whole step or split, however that is padded or cut.

    w is the product of `weights`, the batch's weights and the Keras mask of the model's outputs.

    Attributes:
      losses: Of shape [batch, ...].
      weights: Of the same shape, or of its first axes. No gradient flows through them.
    """

    losses: Any
    weights: Any = None

    def padded(self) -> "Weighted":
        """The same, with dense tensors in place of ragged ones."""
        if not isinstance(self.losses, tf.RaggedTensor):
            return self
        weights = tf.ones_like(self.losses).to_tensor()
        if self.weights is not None:
            weights *= _aligned(_dense(self.weights), weights)
        return Weighted(self.losses.to_tensor(), weights)


@dataclasses.dataclass(frozen=True)
class Ratio:
    """A weighted loss of one piece of a batch: `value`, and the two sums behind it."""

    value: tf.Tensor
    total: tf.Tensor
    weight: tf.Tensor


# Takes a weighted loss's number and Σ w in this piece, and returns what to divide Σ w·l by.
Divisor = Callable[[int, tf.Tensor], tf.Tensor]

_piece: contextvars.ContextVar[tuple[list[Ratio], Divisor | None]] = contextvars.ContextVar("piece")


@contextlib.contextmanager
def collecting(divisor: Divisor | None = None) -> Iterator[list[Ratio]]:
    """Around a step that is being traced. Yields a list that gains each of its weighted losses."""
    ratios: list[Ratio] = []
    token = _piece.set((ratios, divisor))
    try:
        yield ratios
    finally:
        _piece.reset(token)
    if any(not graphs.is_being_traced(ratio.value) for ratio in ratios):
        raise ConfigError(
            "A loss with weights or a mask is computed inside a tf.function or a branch of the "
            "step's own, so its score would depend on the batch size. Compute it in the step "
            "itself."
        )


def mean(
    key: str, losses: tf.Tensor, scale: float, *, own: Any = None, batch: Any, mask: Any
) -> tf.Tensor:
    weights = tf.ones_like(losses)
    for name, given in (("its own weights", own), ("the batch's weights", batch)):
        if given is not None:
            if (aligned := _aligned(given := _dense(given), losses)) is None:
                raise ConfigError(
                    f"{key!r} has shape {losses.shape}, which {name} of shape {given.shape} do not "
                    "fit. They need the same shape, or that of its first axes."
                )
            weights *= aligned
    if mask is not None and (aligned := _aligned(mask, losses)) is not None:
        weights *= aligned
    elif mask is not None and own is None and losses.shape.rank >= mask.shape.rank:
        raise _shifted(key, mask, losses)
    weights = tf.stop_gradient(weights)
    total = tf.reduce_sum(tf.math.multiply_no_nan(losses, weights)) * scale
    weight = tf.reduce_sum(weights)
    ratios, divisor = _piece.get(([], None))
    value = tf.math.divide_no_nan(total, divisor(len(ratios), weight) if divisor else weight)
    ratios.append(Ratio(value, total, weight))
    return value


def by_loss(weights: Any, keys: Sequence[str]) -> Mapping[str, Any]:
    """A batch's weights are for every loss, unless they are a dict or tuple of them."""
    if not tf.nest.is_nested(weights):
        return dict.fromkeys(keys, weights)
    if isinstance(weights, Mapping) and set(weights) <= set(keys):
        return weights
    if isinstance(weights, tuple | list) and len(weights) == len(keys):
        return dict(zip(keys, weights, strict=True))
    given = list(weights) if isinstance(weights, Mapping) else f"{len(weights)} losses"
    raise ConfigError(
        f"The batch has weights for {given}, but build_losses returns {keys}. Give one tensor "
        "of weights, or a dict of them by the losses' names."
    )


def mask_for(losses: Any, outputs: Any) -> tf.Tensor | None:
    """True where every masked output that went into `losses` is real."""
    leaves = [leaf for leaf in tf.nest.flatten(outputs) if leaf is not None]
    if len(leaves) > 1 and any(keras_private.mask_of(leaf) is not None for leaf in leaves):
        leaves = [leaves[place] for place in graphs.sources_of(losses, leaves)]
    masks = [mask for mask in map(keras_private.mask_of, leaves) if mask is not None]
    fitting = [mask for mask in masks if masks[0].shape.is_compatible_with(mask.shape)]
    return functools.reduce(tf.logical_and, fitting) if masks else None


def mask_of_plain_loss(key: str, losses: tf.Tensor, outputs: Any) -> tf.Tensor | None:
    """Returns the outputs' mask, unless the Task has already reduced the loss over its axes."""
    if (mask := mask_for(losses, outputs)) is None:
        return None
    masked = [each for each in tf.nest.flatten(outputs) if keras_private.mask_of(each) is not None]
    fate = positions.fate(losses, masked)
    if fate is positions.Fate.SLICED and losses.shape.rank > 1:
        raise _shifted(key, mask, losses)
    return mask if fate is positions.Fate.KEPT and covers(mask, losses.shape) else None


def covers(mask: tf.Tensor | None, shape: tf.TensorShape) -> bool:
    """Returns whether a mask has an entry for each position of a tensor of this shape."""
    if not isinstance(mask, tf.Tensor) or (mask.shape.rank or 0) > (shape.rank or 0):
        return False
    return all(size in (own, None) for own, size in zip(mask.shape[1:], shape[1:], strict=False))


def like(mask: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns a mask that covers `values` as weights of their rank."""
    return _aligned(mask, values)


def _shifted(key: str, mask: tf.Tensor, losses: tf.Tensor) -> ConfigError:
    """For a loss on a slice such as `outputs[:, :-1]`, where the labels say what is padding."""
    return ConfigError(
        f"The outputs' mask, of shape {mask.shape}, does not fit {key!r}, of shape "
        f"{losses.shape}, so padding would count. Return controller.Weighted(losses, weights)."
    )


def for_metrics(weights: Any, outputs: Any) -> Any:
    """The batch's weights, and the mask that all the outputs have."""
    mask = _shared_mask(outputs)
    if tf.nest.is_nested(weights) or (weights is None and mask is None):
        return weights
    if weights is None or mask is None:
        return _dense(mask if weights is None else weights)
    mask, weights = _dense(mask), _dense(weights)
    aligned = _aligned(weights, mask)
    return weights if aligned is None else mask * aligned


def warn_of_unshared_mask(outputs: Any) -> None:
    masks = map(keras_private.mask_of, tf.nest.flatten(outputs))
    if any(mask is not None for mask in masks) and _shared_mask(outputs) is None:
        _log.warning(
            "The model's outputs do not all have one mask, so the metrics are given none. In a "
            "metric over positions, leave the padding out yourself."
        )


def _shared_mask(outputs: Any) -> tf.Tensor | None:
    masks = [keras_private.mask_of(leaf) for leaf in tf.nest.flatten(outputs)]
    sources = {id(graphs.without_identities(mask)) for mask in masks}
    return masks[0] if len(sources) == 1 else None


def is_masked(key: str, loss: Any, outputs: Any) -> bool:
    """Returns whether `build_losses` has returned a loss that the outputs' mask applies to."""
    if isinstance(loss, Weighted):
        return True
    return isinstance(loss, tf.Tensor) and mask_of_plain_loss(key, loss, outputs) is not None


def with_absent_labels_cleared(labels: Any, weights: Any, *, of_one_loss: bool = False) -> Any:
    """Where the weight is 0, a label such as -1 or NaN must upset no loss, gradient or metric."""
    if not isinstance(weights, tf.Tensor):
        if isinstance(weights, Mapping) and isinstance(labels, Mapping):
            clear = functools.partial(with_absent_labels_cleared, of_one_loss=True)
            return {key: clear(each, weights.get(key)) for key, each in labels.items()}
        return labels

    def cleared(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor) or not (leaf.dtype.is_floating or leaf.dtype.is_integer):
            return leaf
        aligned = _aligned(weights, leaf)
        if aligned is None or not _surely_broadcasts(aligned, leaf):
            return leaf
        is_kept = aligned != 0
        if leaf.dtype.is_floating:
            is_kept |= tf.math.is_finite(leaf)
        elif of_one_loss:  # Another loss may read it.
            is_kept |= leaf >= 0
        return tf.where(is_kept, leaf, tf.zeros_like(leaf))

    return tf.nest.map_structure(cleared, labels)


def _dense(weights: Any) -> tf.Tensor:
    is_ragged = isinstance(weights, tf.RaggedTensor)
    return tf.cast(weights.to_tensor() if is_ragged else weights, tf.float32)


def _aligned(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor | None:
    """`weights` with the rank of `values`, matched from the first axis. None if they do not fit."""
    weights, rank = tf.cast(weights, tf.float32), values.shape.rank
    if rank is None or weights.shape.rank is None:
        while_running = tf.ones([tf.rank(values) - tf.rank(weights)], tf.int32)
        return tf.reshape(weights, tf.concat([tf.shape(weights), while_running], axis=0))
    while weights.shape.rank > rank and weights.shape[-1] == 1:
        weights = weights[..., 0]
    sizes = zip(weights.shape, values.shape, strict=False)
    if weights.shape.rank > rank or any(a not in (1, None, b) and b for a, b in sizes):
        return None
    return weights[(..., *[None] * (rank - weights.shape.rank))]


def _surely_broadcasts(weights: tf.Tensor, values: tf.Tensor) -> bool:
    if weights.shape.rank is None or values.shape.rank is None:
        return False
    return all(a in (1, b) for a, b in zip(weights.shape[1:], values.shape[1:], strict=True))
