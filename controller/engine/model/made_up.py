"""Makes up inputs that a model takes as it would take a batch, but that hold no example.

Only each column's rough level and spread carry over. Text and ids come from the model's
vocabularies, which a checkpoint holds in any case.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from controller.types import Batch, Nest

_FEWEST_VALUES = 8  # The statistics of fewer would come close to the values themselves.
_WORDS_IN_A_SENTENCE = 4


def like(batch: Batch, shaped_as: Batch, vocabularies: Sequence[np.ndarray]) -> Batch:
    """Returns inputs with the structure and shapes of `shaped_as`, which is a part of `batch`."""
    return tf.nest.map_structure(_Inventor(vocabularies).leaf, batch, shaped_as)


class _Inventor:
    """Draws the values of one batch, from a generator with a fixed seed."""

    def __init__(self, vocabularies: Sequence[np.ndarray]) -> None:
        self._random = np.random.RandomState(0)
        self._text_vocabularies = [tokens for tokens in vocabularies if tokens.dtype == object]
        self._id_vocabularies = [tokens for tokens in vocabularies if tokens.dtype != object]

    def leaf(self, real: Nest, shaped_as: Nest) -> Nest:
        """Returns a dense, ragged or sparse tensor whose values resemble those of `real`."""
        if real is None:
            return None
        if isinstance(real, tf.RaggedTensor):
            values = self._dense(real.flat_values, shaped_as.flat_values.shape)
            return shaped_as.with_flat_values(values)
        if isinstance(real, tf.SparseTensor):
            return self._sparse(real, shaped_as.dense_shape)
        return self._dense(real, shaped_as.shape)

    def _sparse(self, real: tf.SparseTensor, dense_shape: tf.Tensor) -> tf.SparseTensor:
        """Returns a tensor with one random cell in each row, since indices are data too."""
        rows, *sizes = dense_shape.numpy().tolist()
        places = [self._random.randint(max(size, 1), size=rows) for size in sizes]
        indices = np.stack([np.arange(rows), *places], axis=1)
        return tf.SparseTensor(indices, self._dense(real.values, [rows]), dense_shape)

    def _dense(self, real: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
        if real.dtype == tf.string:
            return tf.constant(self._texts(np.asarray(real.numpy()), shape))
        numbers = tf.cast(real, tf.float64).numpy()
        ids = self._vocabulary_of(numbers)
        if ids is None:
            return tf.cast(self._numbers(numbers, shape), real.dtype)
        # No id is larger than the column has, since the column may be meant for another layer.
        ids = ids[ids <= numbers.max()]
        return tf.cast(self._random.choice(ids, tuple(shape)), real.dtype)

    def _vocabulary_of(self, numbers: np.ndarray) -> np.ndarray | None:
        """Returns the vocabulary that has the most of these numbers, if it has over half."""
        if not numbers.size:
            return None
        shares = [np.isin(numbers, ids).mean() for ids in self._id_vocabularies]
        if max(shares, default=0) > 0.5:
            return self._id_vocabularies[np.argmax(shares)]
        return None

    def _numbers(self, real: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        real = np.nan_to_num(real, posinf=0, neginf=0)
        if not real.size:
            return np.zeros(shape)
        has_columns = real.ndim > 1 and real.size >= _FEWEST_VALUES * real.shape[-1]
        columns = real.reshape(-1, real.shape[-1] if has_columns else 1)
        if (columns == np.round(columns)).all():
            return self._whole_numbers(columns, shape)
        return self._floats(columns, shape)

    def _whole_numbers(self, columns: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Returns numbers within each column's range, since they may be ids."""
        lowest = np.minimum(columns.min(axis=0), 0)
        highest = columns.max(axis=0)
        offsets = self._random.uniform(size=shape) * (highest - lowest + 1)
        return np.floor(lowest + offsets).reshape(shape)

    def _floats(self, columns: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Returns numbers around each column's rounded mean, with a rounded spread."""
        mean = columns.mean(axis=0)
        deviation = columns.std(axis=0)
        if len(columns) < _FEWEST_VALUES:
            deviation = np.abs(mean) + deviation
        deviation = np.where(deviation > 0, deviation, np.abs(mean) + 1)
        spread = 2 ** np.floor(np.log2(deviation))
        numbers = spread * (np.round(mean / spread) + self._random.uniform(-2, 2, shape))
        is_never_negative = (columns >= 0).all(axis=0)
        return np.where(is_never_negative, np.abs(numbers), numbers).reshape(shape)

    def _texts(self, real: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Returns tokens, or sentences of them, from the vocabulary that fits `real` best."""
        cells = set(real.ravel().tolist())
        words = {word for cell in cells for word in cell.lower().split()}
        seen = cells | words
        vocabularies = [set(tokens.tolist()) for tokens in self._text_vocabularies]
        tokens = max(vocabularies, key=lambda vocabulary: len(vocabulary & seen), default=set())
        choices = np.array(sorted(tokens) if tokens & seen else [b"1", b"2"], object)

        is_prose = len(tokens & words) > len(tokens & cells)
        tokens_in_a_cell = _WORDS_IN_A_SENTENCE if is_prose else 1
        drawn = self._random.choice(choices, (int(np.prod(shape)), tokens_in_a_cell))
        return np.array([b" ".join(cell) for cell in drawn], object).reshape(shape)
