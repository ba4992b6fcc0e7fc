"""Applies weights and masks by one rule: weight 0 means absent, and weight 2 means twice."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from controller.compat import graphs
from controller.errors import ConfigError
from controller.solver import masks
from controller.types import Nest


@dataclasses.dataclass(frozen=True)
class Weighted:
    """A loss that is Σ w·l / Σ w over the whole step or split, however that is padded or cut.

    w is the product of `weights`, the batch's weights and the Keras mask of the model's outputs.

    Attributes:
      losses: Of shape [batch, ...].
      weights: Of the same shape, or of its first axes. No gradient flows through them.
    """

    losses: tf.Tensor | tf.RaggedTensor
    weights: tf.Tensor | tf.RaggedTensor | None = None

    def padded(self) -> "Weighted":
        """Returns the same loss with dense tensors in place of ragged ones."""
        if not isinstance(self.losses, tf.RaggedTensor):
            return self
        weights = tf.ones_like(self.losses).to_tensor()
        if self.weights is not None:
            weights *= masks.align(masks.as_dense(self.weights), weights)
        return Weighted(self.losses.to_tensor(), weights)


@dataclasses.dataclass(frozen=True)
class Ratio:
    """A weighted loss of one microbatch, with the two sums behind it.

    Attributes:
      value: The loss as the step sees it.
      total: Σ w·l.
      weight: Σ w.
    """

    value: tf.Tensor
    total: tf.Tensor
    weight: tf.Tensor


# Takes a weighted loss's index and its Σ w in this microbatch, and returns what to divide Σ w·l by.
Divisor = Callable[[int, tf.Tensor], tf.Tensor]

# The weighted losses so far, and the divisor, of the microbatch that is being traced.
_microbatch: contextvars.ContextVar[tuple[list[Ratio], Divisor | None]] = contextvars.ContextVar(
    "microbatch"
)


@contextlib.contextmanager
def collecting(divisor: Divisor | None = None) -> Iterator[list[Ratio]]:
    """Yields a list that gains each weighted loss of the step that is traced within it."""
    ratios: list[Ratio] = []
    token = _microbatch.set((ratios, divisor))
    try:
        yield ratios
    finally:
        _microbatch.reset(token)
    traced = [ratio.value for ratio in ratios if tf.is_symbolic_tensor(ratio.value)]
    if not all(map(graphs.is_being_traced, traced)):
        raise ConfigError(
            "A loss with weights or a mask is computed inside a tf.function or a branch of the "
            "step's own, so its score would depend on the batch size. Compute it in the step "
            "itself."
        )


def mean(
    key: str,
    losses: tf.Tensor,
    *,
    scale: float,
    own_weights: tf.Tensor | None = None,
    batch_weights: tf.Tensor | None,
    mask: tf.Tensor | None,
) -> tf.Tensor:
    """Returns `scale` times the weighted mean of `losses`, and reports it to `collecting`."""
    weights = tf.ones_like(losses)
    if own_weights is not None:
        weights *= _fitted(key, own_weights, losses, "its own weights")
    if batch_weights is not None:
        weights *= _fitted(key, batch_weights, losses, "the batch's weights")
    if mask is not None:
        aligned_mask = masks.align(mask, losses)
        if aligned_mask is not None:
            weights *= aligned_mask
        elif own_weights is None and losses.shape.rank >= mask.shape.rank:
            raise masks.mismatch_error(key, mask, losses)
    weights = tf.stop_gradient(weights)

    total = tf.reduce_sum(tf.math.multiply_no_nan(losses, weights)) * scale
    weight = tf.reduce_sum(weights)
    ratios, divisor = _microbatch.get(([], None))
    denominator = divisor(len(ratios), weight) if divisor else weight
    value = tf.math.divide_no_nan(total, denominator)
    ratios.append(Ratio(value=value, total=total, weight=weight))
    return value


def _fitted(key: str, weights: tf.Tensor, losses: tf.Tensor, description: str) -> tf.Tensor:
    """Returns the weights aligned with `losses`, and refuses those that do not fit."""
    weights = masks.as_dense(weights)
    aligned = masks.align(weights, losses)
    if aligned is None:
        raise ConfigError(
            f"{key!r} has shape {losses.shape}, which {description} of shape {weights.shape} do "
            "not fit. They need the same shape, or that of its first axes."
        )
    return aligned


def by_loss(weights: Nest, keys: Sequence[str]) -> Mapping[str, Nest]:
    """Returns a batch's weights by the name of the loss. A single tensor serves every loss."""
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


def for_metrics(weights: Nest, outputs: Nest) -> Nest:
    """Returns the metrics' sample weights: the batch's, times the mask that all outputs share."""
    mask = masks.shared_mask(outputs)
    if tf.nest.is_nested(weights):
        return weights
    if mask is None:
        return None if weights is None else masks.as_dense(weights)
    mask = masks.as_dense(mask)
    if weights is None:
        return mask
    weights = masks.as_dense(weights)
    aligned = masks.align(weights, mask)
    return weights if aligned is None else mask * aligned


def is_masked(key: str, loss: object, outputs: Nest) -> bool:
    """Returns whether `build_losses` has returned a loss that the outputs' mask applies to."""
    if isinstance(loss, Weighted):
        return True
    return isinstance(loss, tf.Tensor) and masks.mask_of_plain_loss(key, loss, outputs) is not None


def with_absent_labels_cleared(labels: Nest, weights: Nest, *, of_one_loss: bool = False) -> Nest:
    """Returns the labels with zeros in place of those of weight 0.

    A placeholder there, such as -1 or NaN, must upset no loss, gradient or metric. Finite floats
    do no harm, and stay.

    Args:
      of_one_loss: Whether the weights are those of one loss among several. Another loss may then
        read the labels, so only negative integers are cleared.
    """
    if isinstance(weights, Mapping) and isinstance(labels, Mapping):
        return {
            key: with_absent_labels_cleared(label, weights.get(key), of_one_loss=True)
            for key, label in labels.items()
        }
    if not isinstance(weights, tf.Tensor):
        return labels

    def cleared(leaf: Nest) -> Nest:
        if not isinstance(leaf, tf.Tensor) or not (leaf.dtype.is_floating or leaf.dtype.is_integer):
            return leaf
        aligned = masks.align(weights, leaf)
        if aligned is None or not _surely_broadcasts(aligned, leaf):
            return leaf
        is_kept = aligned != 0
        if leaf.dtype.is_floating:
            is_kept |= tf.math.is_finite(leaf)
        elif of_one_loss:
            is_kept |= leaf >= 0
        return tf.where(is_kept, leaf, tf.zeros_like(leaf))

    return tf.nest.map_structure(cleared, labels)


def _surely_broadcasts(weights: tf.Tensor, values: tf.Tensor) -> bool:
    if weights.shape.rank is None or values.shape.rank is None:
        return False
    sizes = zip(weights.shape[1:], values.shape[1:], strict=True)
    return all(weights_size in (1, size) for weights_size, size in sizes)
