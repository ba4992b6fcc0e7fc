"""An ordinary classifier on the training classes, whose embedding is scored on unseen ones."""

from collections.abc import Sequence

import gin
import keras
import tensorflow as tf

import controller
from tasks.few_shot.task import NUM_TURNS, FewShotTask, turn


@gin.configurable
class FewShotBaseline(FewShotTask):
    """Trains on batches of single images, with a linear head that evaluation does not use."""

    def build_model(self) -> keras.Model:
        dataset = self.setup.dataset
        classes = dataset.num_classes() * (NUM_TURNS if self.setup.turned_classes else 1)
        model = Classifier(self.setup.embedding(dataset.shape), classes)
        model(tf.zeros([1, *dataset.shape]))  # Evaluation's episodes could not build it.
        return model

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        if not context.training:
            return self.setup.episodes(split)
        examples = self.setup.examples(split)
        return examples.map(_as_a_turned_class) if self.setup.turned_classes else examples

    def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(outputs, tf.float32))

    def build_metrics(self, training: bool) -> Sequence[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")] if training else []


class Classifier(keras.Model):
    """An embedding with a linear head over the training classes."""

    def __init__(self, embedding: keras.Model, num_classes: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.head = keras.layers.Dense(num_classes)

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.head(self.embedding(images, training=training))


def _as_a_turned_class(
    image: tf.Tensor, label: tf.Tensor, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Rotates and mirrors an image at random. Each orientation counts as another class."""
    turns = tf.random.stateless_uniform([], seed, 0, NUM_TURNS, tf.int64)
    return turn(image, turns), label * NUM_TURNS + turns
