"""MaX-DeepLab's losses for a set of predicted masks. Pixels are flattened to one axis."""

import dataclasses

import tensorflow as tf

import controller
from tasks.panoptic.labels import VOID, sum_by_segment

_FLOOR = 1e-5
_MATCHED_WEIGHT = 0.75
_TEMPERATURE = 0.3
_NEVER = -1e4  # A logit that softmax turns into 0.


@dataclasses.dataclass(frozen=True)
class TrueMasks:
    """The thing instances and each stuff class present, padded to the number of slots."""

    of_pixel: tf.Tensor  # [batch, pixels]: its mask, or VOID.
    masks: tf.Tensor  # [batch, pixels, slots], one-hot.
    classes: tf.Tensor  # [batch, slots]: VOID for padding.
    is_thing: tf.Tensor  # [batch, pixels]

    @classmethod
    def of(cls, semantic: tf.Tensor, instance: tf.Tensor, classes: int, slots: int) -> "TrueMasks":
        """Numbers each image's segments from 0, with the stuff first."""
        batch = tf.shape(semantic)[0]
        is_void = semantic == VOID
        count = classes + tf.reduce_max(instance) + 1
        segments = tf.where(instance > 0, classes + instance, tf.maximum(semantic, 0))
        is_present = sum_by_segment(tf.cast(~is_void, tf.int32), segments, count) > 0
        ranks = tf.cumsum(tf.cast(is_present, tf.int32), axis=1) - 1
        tf.debugging.assert_less(
            ranks, slots, "An image has more masks than MaskTransformerTask.slots."
        )
        of_pixel = tf.where(is_void, VOID, tf.gather(ranks, segments, batch_dims=1))
        votes = sum_by_segment(tf.one_hot(semantic, classes), tf.maximum(of_pixel, 0), slots)
        elected = tf.argmax(votes, axis=-1, output_type=tf.int32)
        of_pixel = tf.reshape(of_pixel, [batch, -1])
        return cls(
            of_pixel=of_pixel,
            masks=tf.one_hot(of_pixel, slots),
            classes=tf.where(tf.reduce_sum(votes, axis=-1) > 0, elected, VOID),
            is_thing=tf.reshape((instance > 0) & ~is_void, [batch, -1]),
        )


def set_losses(
    truth: TrueMasks, mask_logits: tf.Tensor, class_logits: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, controller.Comparison]:
    """Returns the PQ-style loss's mask term and class term, and the mask-id loss."""
    is_labelled = truth.of_pixel != VOID
    everywhere = tf.nn.softmax(mask_logits)
    predicted = everywhere * tf.cast(is_labelled, tf.float32)[..., None]
    areas = tf.reduce_sum(predicted, axis=1)
    # These are [batch, true mask, slot].
    overlap = tf.matmul(truth.masks, predicted, transpose_a=True)
    sizes = tf.reduce_sum(truth.masks, axis=1)[..., None] + areas[:, None]
    dice = overlap / (sizes / 2 + _FLOOR)
    true_classes = tf.one_hot(truth.classes, class_logits.shape[-1])
    confidence = tf.matmul(true_classes, tf.nn.softmax(class_logits), transpose_b=True)
    matches = _best_matching(confidence * dice)
    matches *= tf.cast(truth.classes != VOID, tf.float32)[..., None]  # Padding matches nothing.

    # The mask term asks each matched slot to cover its mask, weighted by its class's confidence.
    misses = _as_weight(confidence) * (1 - (2 * overlap + 1) / (sizes + 1))
    mask_term = _MATCHED_WEIGHT * tf.reduce_mean(tf.reduce_sum(matches * misses, axis=1), axis=1)

    # The class term asks a matched slot for its mask's class, and any other for "no object".
    is_matched = tf.reduce_sum(matches, axis=1) > 0
    whole_areas = tf.reduce_sum(everywhere, axis=1)
    weights = tf.where(
        is_matched,
        _MATCHED_WEIGHT * _as_weight(tf.reduce_sum(matches * dice, axis=1)),
        (1 - _MATCHED_WEIGHT) * _as_weight((whole_areas - areas) / (whole_areas + _FLOOR)),
    )
    matched_classes = tf.argmax(tf.matmul(matches, true_classes, transpose_a=True), axis=-1)
    targets = tf.where(is_matched, matched_classes, class_logits.shape[-1] - 1)
    entropies = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, class_logits)

    # The mask-id loss asks each pixel to choose the slot that its true mask is matched to.
    slots = tf.gather(tf.argmax(matches, axis=-1), tf.maximum(truth.of_pixel, 0), batch_dims=1)
    mask_id = controller.Comparison("softmax_cross_entropy", slots, mask_logits, is_labelled)
    return mask_term, tf.reduce_mean(weights * entropies, axis=1), mask_id


def instance_discrimination(truth: TrueMasks, features: tf.Tensor) -> controller.Comparison:
    """Returns a loss for thing pixels that resemble another mask's mean more than their own."""
    features = tf.math.l2_normalize(features, axis=-1)
    means = tf.math.l2_normalize(tf.matmul(truth.masks, features, transpose_a=True), axis=-1)
    logits = tf.matmul(features, means / _TEMPERATURE, transpose_b=True)
    logits += tf.where(truth.classes == VOID, _NEVER, 0.0)[:, None]
    return controller.Comparison("softmax_cross_entropy", truth.of_pixel, logits, truth.is_thing)


def _best_matching(gains: tf.Tensor) -> tf.Tensor:
    """Returns a matrix of 0 and 1 that pairs rows with columns for the largest total gain."""
    from official.projects.detr.ops import matchers

    # The matcher would never return from a NaN. The loss still shows it.
    costs = tf.stop_gradient(tf.where(tf.math.is_finite(gains), -gains, 0.0))
    return tf.cast(matchers.hungarian_matching(costs)[1], tf.float32)


def _as_weight(values: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(tf.maximum(values, _FLOOR))
