"""What the panoptic tasks share: their data, their trunk, and how they are scored."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.panoptic import settings
from tasks.panoptic.labels import VOID, Maps, PanopticData
from tasks.panoptic.networks import EncoderDecoder
from tasks.panoptic.quality import PanopticQuality
from tasks.panoptic.records import DeepLab2Records
from tasks.panoptic.scenes import Scenes

Losses = dict[str, tf.Tensor | controller.Comparison]
# What an evaluation has gathered so far: the matched segments, and each ratio's [sum, count].
Totals = tuple[PanopticQuality, dict[str, np.ndarray]]

_SHOWN_IMAGES = 6
_HUE_STEP = 0.382  # The golden angle keeps the hues of neighbouring classes apart.


@gin.configurable
@dataclasses.dataclass
class PanopticSetup:
    """The data and the trunk.

    Attributes:
      data_dir: A folder of DeepLab2's TFRecords. None composes synthetic scenes.
      width: Channels at full resolution.
      depth: How many times the resolution is halved.
      center_sigma: The width, in pixels, of the Gaussian that marks an instance's center.
      shows_examples: Also put validation images and labels into the run, for TensorBoard.
    """

    data_dir: str | None = None
    width: int = 16
    depth: int = 3
    center_sigma: float = 8.0
    shows_examples: bool = False

    def __post_init__(self) -> None:
        settings.positive("PanopticSetup.width", self.width)
        settings.positive("PanopticSetup.depth", self.depth)
        settings.positive("PanopticSetup.center_sigma", self.center_sigma, whole=False)


class SegmentationTask(controller.Task, abc.ABC):
    """Trains the semantic head, and scores by mean IoU and panoptic quality.

    A subclass's model must have a `trunk`, and "semantic" logits among its outputs.

    Attributes:
      frames: How many frames of video each example has.
    """

    frames = 1

    def __init__(self) -> None:
        self.setup = PanopticSetup()
        data_dir = self.setup.data_dir
        self.data: PanopticData = Scenes() if data_dir is None else DeepLab2Records(data_dir)

    @abc.abstractmethod
    def merge(self, outputs: Maps) -> tuple[tf.Tensor, tf.Tensor]:
        """Turns the model's outputs into class and instance maps."""

    def build_trunk(self) -> EncoderDecoder:
        return EncoderDecoder(self.setup.width, self.setup.depth, self.solver.batch_norm)

    def backbone_variables(self, model: keras.Model) -> Sequence[keras.Variable]:
        return [variable for stage in model.trunk.backbone for variable in stage.variables]

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        return self.data.source(split, self.frames)

    def build_losses(self, labels: Maps, outputs: Maps) -> Losses:
        semantic = labels["semantic"]
        return {
            "semantic_loss": controller.Comparison(
                "softmax_cross_entropy", semantic, outputs["semantic"], semantic != VOID
            )
        }

    def build_metrics(self, training: bool) -> Sequence[keras.Metric]:
        classes = self.data.num_classes
        return [] if training else [keras.metrics.MeanIoU(classes, "miou", ignore_class=VOID)]

    def validation_step(self, inputs: tuple[tf.Tensor, Maps], model: keras.Model) -> dict[str, Any]:
        logs = super().validation_step(inputs, model)
        images, labels = inputs
        outputs = logs["outputs"]
        truth = self.data.without_crowds(labels), labels["instance"]
        prediction = self.merge(outputs)
        pictures = {"prediction": _paint(*prediction)}
        if self.setup.shows_examples:
            pictures |= {"input": images[..., :3], "truth": _paint(*truth)}
        for name, picture in pictures.items():
            tf.summary.image(name, picture, max_outputs=_SHOWN_IMAGES)
        return {
            **logs,
            "labels": labels["semantic"],
            "outputs": tf.argmax(outputs["semantic"], axis=-1),
            "truth": truth,
            "prediction": prediction,
            "ratios": self.ratios(labels, outputs),
        }

    def ratios(self, labels: Maps, outputs: Maps) -> dict[str, tf.Tensor]:
        """Returns further metrics, each as a batch's [sum, count]."""
        return {}

    def aggregate_logs(self, state: Totals | None, step_logs: dict[str, Any]) -> Totals:
        quality, ratios = state or (PanopticQuality(self.data), {})
        maps = (batch.numpy() for batch in (*step_logs["truth"], *step_logs["prediction"]))
        for semantic, instance, *prediction in zip(*maps, strict=True):
            quality.add((semantic, instance), (prediction[0], prediction[1]))
        for name, pair in step_logs["ratios"].items():
            ratios[name] = ratios.get(name, 0) + pair.numpy().astype(np.float64)
        return quality, ratios

    def reduce_aggregated_logs(
        self, aggregated_logs: Totals, global_step: int | None = None
    ) -> dict[str, float]:
        quality, ratios = aggregated_logs
        return quality.results() | {
            name: total / max(count, 1) for name, (total, count) in ratios.items()
        }

    def serving_signature(self, model: keras.Model) -> Callable[[tf.Tensor], Maps]:
        def segment(images: tf.Tensor) -> Maps:
            outputs = model(images, training=False)
            outputs = tf.nest.map_structure(lambda output: tf.cast(output, tf.float32), outputs)
            semantic, instance = self.merge(outputs)
            return {"semantic": semantic, "instance": instance}

        images = tf.TensorSpec([None, None, None, 3 * self.frames], name="images")
        return tf.function(segment, input_signature=[images])


def _paint(semantic: tf.Tensor, instance: tf.Tensor) -> tf.Tensor:
    """Paints each class in a colour, each instance in a shade of it, and void in black."""
    shade = tf.where(semantic == VOID, 0.0, 1 - 0.15 * tf.cast(instance % 4, tf.float32))
    hue = tf.cast(semantic, tf.float32) * _HUE_STEP % 1
    saturation = 1 - 0.3 * tf.cast(semantic // 5 % 3, tf.float32)
    return tf.image.hsv_to_rgb(tf.stack([hue, saturation, shade], axis=-1))
