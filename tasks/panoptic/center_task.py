"""Panoptic segmentation from semantic, center and regression heads, on images and on video."""

from typing import Any

import gin
import tensorflow as tf

import controller
from tasks.panoptic import centers
from tasks.panoptic.labels import VOID
from tasks.panoptic.networks import PixelHeads
from tasks.panoptic.task import Maps, SegmentationTask

_OFFSETS = (2, 8.0)


@gin.configurable
class PanopticTask(SegmentationTask):
    loss_keys: tuple[str, ...] = ("semantic_loss", "center_loss", "regression_loss")

    def heads(self) -> dict[str, tuple[int, float]]:
        return {
            "semantic": (self.data.num_classes, 1.0),
            "center": (1, 0.25),
            "regression": _OFFSETS,
        }

    def build_model(self) -> PixelHeads:
        return PixelHeads(self.build_trunk(), self.heads())

    def build_losses(self, labels: Maps, outputs: Maps) -> dict[str, Any]:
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
    """Sees a second frame, which is the previous to motion and the next to next regression."""

    frames = 2
    loss_keys = (*PanopticTask.loss_keys, "motion_loss", "next_regression_loss")

    def heads(self) -> dict[str, tuple[int, float]]:
        return super().heads() | {"motion": _OFFSETS, "next_regression": _OFFSETS}

    def build_losses(self, labels: Maps, outputs: Maps) -> dict[str, Any]:
        this, other = labels["instance"], labels["other_instance"]
        return super().build_losses(labels, outputs) | {
            "motion_loss": _regression(outputs["motion"], this, other),
            "next_regression_loss": _regression(outputs["next_regression"], other, this),
        }

    def ratios(self, labels: Maps, outputs: Maps) -> dict[str, tf.Tensor]:
        """Distances to the true earlier centroid. "No motion" is told the true present one."""
        truth, is_tracked = centers.offsets(labels["instance"], labels["other_instance"])
        unmoved, _ = centers.offsets(labels["instance"], labels["instance"])
        weights = tf.cast(is_tracked, tf.float32)
        return {
            name: tf.reduce_sum(
                [tf.norm(guess - truth, axis=-1) * weights, weights], axis=[1, 2, 3]
            )
            for name, guess in (("motion_error", outputs["motion"]), ("no_motion_error", unmoved))
        }


def _regression(predicted: tf.Tensor, instance: tf.Tensor, in_frame: tf.Tensor) -> Any:
    targets, has_target = centers.offsets(instance, in_frame)
    return controller.Comparison("l1", targets, predicted, has_target)
