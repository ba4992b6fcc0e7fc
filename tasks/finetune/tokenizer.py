"""Turns texts into a model's inputs, with one graph for training and for serving."""

import keras
import numpy as np
import tensorflow as tf

_TEXTS_AT_ONCE = 1024


class Tokenizer:
    """Wraps one of KerasHub's preprocessors.

    Called eagerly, that would run other code than a SavedModel does. Its graph takes seconds to
    trace, so it is traced once here, and not in each split's pipeline.

    Attributes:
      preprocessor: The layer, which holds the vocabulary.
      tokenize: Takes a batch of strings, and returns the model's inputs by name. All are int32.
    """

    def __init__(self, preprocessor: keras.Layer) -> None:
        def tokenize(texts: tf.Tensor) -> dict[str, tf.Tensor]:
            return {name: tf.cast(ids, tf.int32) for name, ids in preprocessor(texts).items()}

        self.preprocessor = preprocessor
        self.tokenize = tf.function(tokenize, input_signature=[tf.TensorSpec([None], tf.string)])

    def encode(self, texts: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the model's inputs for any number of texts, as arrays with a row for each."""
        parts = np.array_split(texts, len(texts) // _TEXTS_AT_ONCE + 1)
        batches = [self.tokenize(tf.constant(part, tf.string)) for part in parts]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
