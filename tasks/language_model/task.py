"""The language model's Task."""

import functools
from collections.abc import Callable, Sequence

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.language_model import text
from tasks.language_model.model import Transformer

_FEWEST_TOKENS = 20


@gin.configurable
class LanguageModelTask(controller.Task):
    """Predicts each byte of a text from those before it, and reports perplexity a byte.

    Args:
      data_file: A UTF-8 text file. None is the help text in Python's standard library.
      context: How many bytes the model sees.
    """

    test_splits = ("test",)

    def __init__(self, data_file: str | None = None, context: int = 64) -> None:
        if not isinstance(context, int) or context < 1:
            message = "LanguageModelTask.context must be a whole number of at least 1."
            raise controller.ConfigError(message, setting="LanguageModelTask.context")
        self._path = str(data_file) if data_file else data_file
        self._context = context

    def build_model(self) -> Transformer:
        return Transformer(self._context)

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        """Returns a split's windows. `split` may also be the path of another text."""
        tokens = text.part_of(self._tokens, split) if split in text.SPLITS else text.read(split)
        if not len(tokens):
            raise controller.ConfigError(f"{split} is empty.")
        if context.training:
            return text.for_training(tokens, self._context)
        return text.for_scoring(tokens, self._context)

    def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> controller.Weighted:
        return controller.Weighted(_cross_entropies(labels, outputs))

    def build_metrics(self, training: bool) -> Sequence[keras.Metric]:
        return [] if training else [Perplexity(name="perplexity")]

    def serving_signature(self, model: Transformer) -> Callable[[tf.Tensor], tf.Tensor]:
        """Returns a function that takes any number of bytes, as int32."""
        spec = tf.TensorSpec([None, None], tf.int32, "tokens")
        return tf.function(
            lambda tokens: tf.cast(model(tokens), tf.float32), input_signature=[spec]
        )

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        tokens = text.read(self._path)
        needed = 2 * self._context + _FEWEST_TOKENS
        if len(tokens) < needed:
            raise controller.ConfigError(
                f"{self._path} has {len(tokens)} bytes, and needs at least {needed}.",
                setting="LanguageModelTask.data_file",
            )
        return tokens


class Perplexity(keras.metrics.Mean):
    """The exponential of the mean cross-entropy over all tokens."""

    def update_state(
        self, labels: tf.Tensor, outputs: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        weights = None if sample_weight is None else tf.reshape(sample_weight, [-1])
        super().update_state(tf.reshape(_cross_entropies(labels, outputs), [-1]), weights)

    def result(self) -> tf.Tensor:
        return tf.exp(super().result())


def _cross_entropies(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, tf.int32), logits)
