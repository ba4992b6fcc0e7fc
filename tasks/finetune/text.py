"""The Task that fine-tunes a text encoder to classify a table's texts."""

import functools
import logging
from collections.abc import Mapping, Sequence

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.finetune import settings
from tasks.finetune.pretrained import Pretrained
from tasks.finetune.task import Finetune
from tasks.finetune.tokenizer import Tokenizer
from tasks.tabular import Table

_log = logging.getLogger("epicycle")

_FEWEST_TOKENS = 3  # The start, one of the text's own, and the end.


@gin.configurable
class FinetuneText(Finetune):
    """Classifies texts. The model takes token ids and a mask, and its SavedModel takes strings.

    Args:
      table: The data, with a `text_column`.
      pretrained: The model to start from.
      sequence_length: Each text is cut or padded to this many tokens.
    """

    def __init__(
        self,
        table: Table = gin.REQUIRED,
        pretrained: Pretrained = gin.REQUIRED,
        sequence_length: int = 128,
    ) -> None:
        super().__init__(pretrained)
        if table.text_column is None:
            raise controller.ConfigError(
                "Set TEXT_COLUMN to the column that holds the text.", setting="Table.text_column"
            )
        self.table = table
        self._text_column = table.text_column
        self._sequence_length = settings.whole_number(
            "FinetuneText.sequence_length", sequence_length, minimum=_FEWEST_TOKENS
        )
        self._splits_told_of: set[str] = set()

    @property
    def class_names(self) -> Sequence[str]:
        if self.table.class_names is None:
            raise controller.ConfigError(
                "FinetuneText predicts classes, so Table.kind must be 'classes'.",
                setting="Table.kind",
            )
        return self.table.class_names

    def build_model(self) -> keras.Model:
        classifier = self.pretrained.classifier("TextClassifier", len(self.class_names))
        longest = getattr(classifier.backbone, "max_sequence_length", None)
        if longest and self._sequence_length > longest:
            raise controller.ConfigError(
                f"{self.pretrained.name} takes at most {longest} tokens, so "
                f"FinetuneText.sequence_length cannot be {self._sequence_length}.",
                setting="FinetuneText.sequence_length",
            )
        # Calling the model does not apply it. It is there so that exports hold its vocabulary.
        classifier.preprocessor = self._tokenizer.preprocessor
        return classifier

    def backbone_of(self, model: keras.Model) -> keras.Model:
        return model.backbone

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        return self.table.source(split, encode=functools.partial(self._encode, split))

    def serving_signature(self, model: keras.Model) -> tf.types.experimental.PolymorphicFunction:
        tokenize = self._tokenizer.tokenize

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="texts")])
        def serve(texts: tf.Tensor) -> tf.Tensor:
            logits = model(tokenize(texts), training=False)
            return tf.cast(logits, tf.float32)

        return serve

    def _encode(self, split: str, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        encoded = self._tokenizer.encode(columns[self._text_column])
        if "padding_mask" in encoded:
            self._tell_of_cut_texts(split, is_full=encoded["padding_mask"].min(axis=1) > 0)
        return encoded

    def _tell_of_cut_texts(self, split: str, is_full: np.ndarray) -> None:
        """Says how many of a split's texts leave no room for padding, once for each split."""
        if not is_full.any() or split in self._splits_told_of:
            return
        self._splits_told_of.add(split)
        _log.info(
            "%d of the %d texts of %s are cut at FinetuneText.sequence_length, %d tokens, or just "
            "fit.",
            is_full.sum(),
            len(is_full),
            split,
            self._sequence_length,
        )

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.pretrained.text_preprocessor(self._sequence_length))
