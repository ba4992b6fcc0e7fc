"""Panoptic segmentation as a set of masks, each with a class."""

import gin
import tensorflow as tf

from tasks.panoptic import mask_losses, settings
from tasks.panoptic.labels import VOID, Maps, flat_pixels
from tasks.panoptic.mask_network import MaskTransformer
from tasks.panoptic.task import Losses, SegmentationTask

_MIN_CLASS_CONFIDENCE = 0.4
_MIN_AREA_SHARE = 0.005  # A smaller segment is a stray.


@gin.configurable
class MaskTransformerTask(SegmentationTask):
    """Trains a mask transformer, whose class logits are the data's classes and then "no object".

    Args:
      slots: The most masks in an image.
      width: The size of a slot's vector.
      layers: Transformer blocks.
    """

    loss_keys = (
        "semantic_loss",
        "pq_style_loss",
        "mask_id_cross_entropy_loss",
        "instance_discrimination_loss",
    )

    def __init__(self, slots: int = 16, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self._slots = settings.positive("MaskTransformerTask.slots", slots)
        self._width = settings.positive("MaskTransformerTask.width", width)
        self._layers = settings.positive("MaskTransformerTask.layers", layers)

    def build_model(self) -> MaskTransformer:
        return MaskTransformer(
            self.build_trunk(),
            classes=self.data.num_classes,
            slots=self._slots,
            width=self._width,
            layers=self._layers,
        )

    def build_losses(self, labels: Maps, outputs: Maps) -> Losses:
        truth = mask_losses.TrueMasks.of(
            semantic=self.data.without_crowds(labels),
            instance=labels["instance"],
            classes=self.data.num_classes,
            slots=self._slots,
        )
        mask_term, class_term, mask_id = mask_losses.set_losses(
            truth, flat_pixels(outputs["mask_logits"]), outputs["class_logits"]
        )
        return super().build_losses(labels, outputs) | {
            "pq_style_loss": mask_term + class_term,
            "mask_id_cross_entropy_loss": mask_id,
            "instance_discrimination_loss": mask_losses.instance_discrimination(
                truth, flat_pixels(outputs["features"])
            ),
        }

    def merge(self, outputs: Maps) -> tuple[tf.Tensor, tf.Tensor]:
        probabilities = tf.nn.softmax(outputs["class_logits"])[..., :-1]
        slot = tf.argmax(outputs["mask_logits"], axis=-1, output_type=tf.int32)
        is_confident = tf.reduce_max(probabilities, axis=-1) > _MIN_CLASS_CONFIDENCE
        area_shares = tf.reduce_mean(tf.one_hot(slot, self._slots), axis=[1, 2])
        is_kept = is_confident & (area_shares > _MIN_AREA_SHARE)
        classes = tf.where(is_kept, tf.argmax(probabilities, axis=-1, output_type=tf.int32), VOID)
        semantic = tf.gather(classes, slot, batch_dims=1)
        return semantic, tf.where(self.data.is_thing(semantic), slot + 1, 0)
