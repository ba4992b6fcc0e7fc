"""Panoptic segmentation from semantic, center and regression heads, on images and on video."""

import gin
import tensorflow as tf

import controller
from tasks.panoptic import centers
from tasks.panoptic.labels import VOID, Maps
from tasks.panoptic.networks import PixelHeads
from tasks.panoptic.task import Losses, SegmentationTask

_OFFSETS = (2, 8.0)  # A head of offsets has two channels, and values of about 8 pixels.


@gin.configurable
class PanopticTask(SegmentationTask):
    """Predicts for each pixel its class, whether it is a center, and the way to its center."""

    loss_keys: tuple[str, ...] = ("semantic_loss", "center_loss", "regression_loss")

    def heads(self) -> dict[str, tuple[int, float]]:
        """Returns each head's channels, and the size of its typical values."""
        return {
            "semantic": (self.data.num_classes, 1.0),
            "center": (1, 0.25),
            "regression": _OFFSETS,
        }

    def build_model(self) -> PixelHeads:
        return PixelHeads(self.build_trunk(), self.heads())

    def build_losses(self, labels: Maps, outputs: Maps) -> Losses:
        instance = labels["instance"]
        heatmap = centers.heatmap(instance, self.setup.center_sigma)
        is_labelled = self.data.without_crowds(labels) != VOID
        return super().build_losses(labels, outputs) | {
            "center_loss": controller.Comparison("mse", heatmap, outputs["center"], is_labelled),
            "regression_loss": _regression(outputs["regression"], instance, instance),
        }

    def merge(self, outputs: Maps) -> tuple[tf.Tensor, tf.Tensor]:
        return centers.merge(outputs, self.data)


@gin.configurable
class VideoPanopticTask(PanopticTask):
    """Also predicts offsets between this frame and another.

    Motion takes the other frame for the previous one, and next regression takes it for the next.
    """

    frames = 2
    loss_keys = (*PanopticTask.loss_keys, "motion_loss", "next_regression_loss")

    def heads(self) -> dict[str, tuple[int, float]]:
        return super().heads() | {"motion": _OFFSETS, "next_regression": _OFFSETS}

    def build_losses(self, labels: Maps, outputs: Maps) -> Losses:
        this = labels["instance"]
        other = labels["other_instance"]
        return super().build_losses(labels, outputs) | {
            "motion_loss": _regression(outputs["motion"], this, other),
            "next_regression_loss": _regression(outputs["next_regression"], other, this),
        }

    def ratios(self, labels: Maps, outputs: Maps) -> dict[str, tf.Tensor]:
        """Returns the distances from the predicted earlier centroids to the true ones.

        "no_motion_error" is a yardstick, which guesses the true present centroid.
        """
        truth, is_tracked = centers.offsets(labels["instance"], labels["other_instance"])
        unmoved, _ = centers.offsets(labels["instance"], labels["instance"])
        weights = tf.cast(is_tracked, tf.float32)

        def sum_and_count(guess: tf.Tensor) -> tf.Tensor:
            distances = tf.norm(guess - truth, axis=-1) * weights
            return tf.reduce_sum([distances, weights], axis=[1, 2, 3])

        return {
            "motion_error": sum_and_count(outputs["motion"]),
            "no_motion_error": sum_and_count(unmoved),
        }


def _regression(
    predicted: tf.Tensor, instance: tf.Tensor, in_frame: tf.Tensor
) -> controller.Comparison:
    """Returns the loss of offsets from the pixels of `instance` to their centroids `in_frame`."""
    targets, has_target = centers.offsets(instance, in_frame)
    return controller.Comparison("l1", targets, predicted, has_target)
