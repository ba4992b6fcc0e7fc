"""Makes up inputs that a model takes as it would take a batch, but that hold no example.

Only each column's rough level and spread carry over. Text and ids come from the model's
vocabularies, which a checkpoint holds in any case.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_FEWEST_VALUES = 8  # The statistics of fewer would come close to the values themselves.
_WORDS_IN_A_SENTENCE = 4


def like(batch: Any, shaped_as: Any, vocabularies: Sequence[np.ndarray]) -> Any:
    """Returns inputs with the structure and shapes of `shaped_as`, which is a part of `batch`."""
    draws = np.random.RandomState(0)
    of_text = [each for each in vocabularies if each.dtype == object]
    of_ids = [each for each in vocabularies if each.dtype != object]

    def values(real: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
        if real.dtype == tf.string:
            return tf.constant(_texts(np.asarray(real.numpy()), shape, of_text, draws))
        numbers = tf.cast(real, tf.float64).numpy()
        shares = [np.isin(numbers, each).mean() for each in of_ids if numbers.size]
        if max(shares, default=0) > 0.5:
            ids = of_ids[np.argmax(shares)]
            # None is larger than the column has, since it may be meant for another layer.
            return tf.cast(draws.choice(ids[ids <= numbers.max()], tuple(shape)), real.dtype)
        return tf.cast(_numbers(numbers, shape, draws), real.dtype)

    def made_up(real: Any, part: Any) -> Any:
        if real is None:
            return None
        if isinstance(real, tf.RaggedTensor):
            return part.with_flat_values(values(real.flat_values, part.flat_values.shape))
        if isinstance(real, tf.SparseTensor):  # Its indices are data too. Each row gets one cell.
            rows, *sizes = part.dense_shape.numpy().tolist()
            places = [np.arange(rows), *(draws.randint(max(size, 1), size=rows) for size in sizes)]
            cells = values(real.values, [rows])
            return tf.SparseTensor(np.stack(places, axis=1), cells, part.dense_shape)
        return values(real, part.shape)

    return tf.nest.map_structure(made_up, batch, shaped_as)


def _numbers(real: np.ndarray, shape: Sequence[int], draws: np.random.RandomState) -> np.ndarray:
    real = np.nan_to_num(real, posinf=0, neginf=0)
    if not real.size:
        return np.zeros(shape)
    has_columns = real.ndim > 1 and real.size >= _FEWEST_VALUES * real.shape[-1]
    columns = real.reshape(-1, real.shape[-1] if has_columns else 1)
    if (columns == np.round(columns)).all():  # They may be ids, which must stay in range.
        lowest, highest = np.minimum(columns.min(axis=0), 0), columns.max(axis=0)
        return np.floor(lowest + draws.uniform(size=shape) * (highest - lowest + 1)).reshape(shape)
    mean, deviation = columns.mean(axis=0), columns.std(axis=0)
    if len(columns) < _FEWEST_VALUES:
        deviation = np.abs(mean) + deviation
    deviation = np.where(deviation > 0, deviation, np.abs(mean) + 1)
    spread = 2 ** np.floor(np.log2(deviation))
    numbers = spread * (np.round(mean / spread) + draws.uniform(-2, 2, shape))
    return np.where((columns >= 0).all(axis=0), np.abs(numbers), numbers).reshape(shape)


def _texts(
    real: np.ndarray,
    shape: Sequence[int],
    vocabularies: Sequence[np.ndarray],
    draws: np.random.RandomState,
) -> np.ndarray:
    cells = set(real.ravel().tolist())
    words = {word for cell in cells for word in cell.lower().split()}
    known = [set(each.tolist()) for each in vocabularies]
    tokens = max(known, key=lambda each: len(each & (cells | words)), default=set())
    is_prose = len(tokens & words) > len(tokens & cells)
    choices = np.array(sorted(tokens) if tokens & (cells | words) else [b"1", b"2"], object)
    count = int(np.prod(shape))
    drawn = draws.choice(choices, (count, _WORDS_IN_A_SENTENCE if is_prose else 1))
    return np.array([b" ".join(each) for each in drawn], object).reshape(shape)
