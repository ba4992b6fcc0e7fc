"""Losses that compare predictions with targets, pixel by pixel, as DeepLab2 defines them."""

import dataclasses

import tensorflow as tf

from controller.errors import ConfigError

NAMES = ("softmax_cross_entropy", "l1", "mse", "depth_loss")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A loss that `build_losses` leaves to the framework, so that gin can pick its function.

    Attributes:
      name: The function, unless `Loss.name` gives another. "softmax_cross_entropy" takes integer
        targets and logits. "l1" and "mse" average over the last axis. "depth_loss" takes positive
        predictions, and ignores targets of 0.
      targets: Of shape [batch, ...].
      predictions: Of shape [batch, ..., channels].
      weights: For each pixel, of shape [batch, ...]. A pixel of weight 0 is ignored, whatever its
        target.
    """

    name: str
    targets: tf.Tensor
    predictions: tf.Tensor
    weights: tf.Tensor | None = None


def per_example(comparison: Comparison, name: str, top_k: float, key: str) -> tf.Tensor:
    """Returns one loss for each example.

    Args:
      name: The function, which is one of `NAMES`.
      top_k: The fraction of each example's pixels to keep, hardest first.
      key: The name of the loss, for messages.
    """
    predictions = tf.cast(comparison.predictions, tf.float32)
    targets = tf.convert_to_tensor(comparison.targets)
    _require_fit(name, targets, predictions, key)
    weights = _pixel_weights(comparison, predictions, key)
    if name == "softmax_cross_entropy":
        labels = tf.where(weights > 0, tf.cast(targets, tf.int32), 0)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, predictions)
        return hardest_mean(losses * weights, top_k)
    targets = tf.where(weights[..., None] > 0, tf.cast(targets, tf.float32), 0.0)
    if name == "depth_loss":
        return _depth_loss(targets, predictions)
    differences = targets - predictions
    errors = tf.abs(differences) if name == "l1" else tf.square(differences)
    return hardest_mean(tf.reduce_mean(errors, axis=-1) * weights, top_k)


def _pixel_weights(comparison: Comparison, predictions: tf.Tensor, key: str) -> tf.Tensor:
    ones = tf.ones_like(predictions[..., 0])
    if comparison.weights is None:
        return ones
    given = tf.cast(comparison.weights, tf.float32)
    if given.shape.rank not in (0, None, ones.shape.rank):  # It could broadcast wrongly.
        raise ConfigError(
            f"The weights of {key} have shape {given.shape}. They need one for each pixel, "
            f"{ones.shape}, or sizes of 1 on the axes that they do not vary along."
        )
    return ones * given


def hardest_mean(losses: tf.Tensor, fraction: float) -> tf.Tensor:
    """Returns each example's mean over the largest `fraction` of its losses, leaving out zeros."""
    losses = _by_example(losses)
    if fraction < 1:
        count = tf.round(fraction * tf.cast(tf.shape(losses)[1], tf.float32))
        count = tf.maximum(tf.cast(count, tf.int32), 1)
        losses = tf.math.top_k(losses, count, sorted=False).values
    num_nonzero = tf.reduce_sum(tf.cast(losses != 0, tf.float32), axis=1)
    return tf.reduce_sum(losses, axis=1) / tf.maximum(num_nonzero, 1)


def _depth_loss(targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    """Returns the scale-invariant log error plus the root of the relative squared error."""
    targets = _by_example(targets)
    predictions = _by_example(predictions)
    is_valid = targets > 0
    # Equal stand-ins make every term below vanish on the other pixels.
    targets = tf.where(is_valid, targets, 1.0)
    predictions = tf.where(is_valid, predictions, 1.0)
    count = tf.maximum(tf.reduce_sum(tf.cast(is_valid, tf.float32), axis=1), 1)

    def mean(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values, axis=1) / count

    log_ratio = tf.math.log(targets) - tf.math.log(predictions)
    relative_error = mean(tf.square((targets - predictions) / targets))
    log_error = mean(log_ratio**2) - mean(log_ratio) ** 2
    # The floor keeps the root's gradient finite.
    return log_error + tf.sqrt(tf.maximum(relative_error, 1e-20))


def _by_example(values: tf.Tensor) -> tf.Tensor:
    """Flattens all axes but the first."""
    return tf.reshape(values, [tf.shape(values)[0], -1])


def _require_fit(name: str, targets: tf.Tensor, predictions: tf.Tensor, key: str) -> None:
    if name == "softmax_cross_entropy":
        wanted = "integer targets with no channel axis"
        fits = targets.dtype.is_integer and targets.shape.is_compatible_with(predictions.shape[:-1])
    else:
        wanted = "targets of the predictions' shape"
        fits = targets.shape.is_compatible_with(predictions.shape)
    if not fits or predictions.shape.rank in (0, 1):
        raise ConfigError(
            f"{name!r} needs predictions of shape [batch, ..., channels] and {wanted}. {key} has "
            f"predictions {predictions.shape} and {targets.dtype.name} targets {targets.shape}.",
            setting=f"{key}/Loss.name",
        )
