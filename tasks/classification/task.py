"""The classification Task."""

from collections.abc import Callable, Sequence

import gin
import keras
import tensorflow as tf

import controller
from tasks.datasets import Images


@gin.configurable
class ClassificationTask(controller.Task):
    """Trains with softmax cross-entropy, and reports accuracy.

    Args:
      dataset: The labelled images.
      model: Takes the number of classes, and returns a model that outputs logits.
    """

    def __init__(
        self, dataset: Images = gin.REQUIRED, model: Callable[[int], keras.Model] = gin.REQUIRED
    ) -> None:
        self._dataset = dataset
        self._make_model = model
        self.eval_splits = dataset.eval_splits(by_class=False)

    def build_model(self) -> keras.Model:
        return self._make_model(self._dataset.num_classes())

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        return self._dataset.by_example(split)

    def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(outputs, tf.float32))

    def build_metrics(self, training: bool) -> Sequence[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]
