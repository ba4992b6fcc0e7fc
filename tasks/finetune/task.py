"""What fine-tuning for texts and for images have in common."""

from collections.abc import Sequence

import keras
import tensorflow as tf

import controller
from tasks.finetune.pretrained import Pretrained, is_adapter


class Finetune(controller.Task):
    """Trains a pretrained backbone under a new head, with softmax cross-entropy."""

    test_splits = ("test",)

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained

    @property
    def class_names(self) -> Sequence[str]:
        """Returns the classes in the order of the logits."""
        raise NotImplementedError

    def backbone_of(self, model: keras.Model) -> keras.Model:
        """Returns the pretrained part of a model from `build_model`."""
        raise NotImplementedError

    def backbone_variables(self, model: keras.Model) -> Sequence[keras.Variable]:
        # LoRA's adapters are as new as the head, so they take its rate.
        return [weight for weight in self.backbone_of(model).weights if not is_adapter(weight)]

    def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)

    def build_metrics(self, training: bool) -> Sequence[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]

    def build_predictions(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        probabilities = tf.nn.softmax(outputs)
        return {
            "prediction": tf.gather(list(self.class_names), tf.argmax(outputs, axis=-1)),
            "confidence": tf.reduce_max(probabilities, axis=-1),
            "probabilities": probabilities,
        }
