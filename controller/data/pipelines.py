"""Turns a source into batches."""

from typing import Any

import numpy as np
import tensorflow as tf

from controller.data.source import Source

_STEPS_DRAWN_AT_ONCE = 64
_LAST_STEP = 2**62
# Evaluation sees the same examples whatever the experiment's seed, so that runs compare.
_EVALUATION_SEED = -1


def read_steps(source: Source, first: Any, count: Any, batch_size: int, seed: int) -> Any:
    """The examples of `count` training steps from step `first` on, as one long batch."""
    indices, positions = _draw(source, first, count, batch_size, seed)
    return source.read(indices, _seeds(positions, seed))


def training_batches(source: Source, first: int, batch_size: int, seed: int) -> tf.data.Dataset:
    def draw(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        drawn = _draw(source, step, _STEPS_DRAWN_AT_ONCE, batch_size, seed)
        return tuple(tf.reshape(each, [_STEPS_DRAWN_AT_ONCE, batch_size]) for each in drawn)

    draws = tf.data.Dataset.range(first, _LAST_STEP, _STEPS_DRAWN_AT_ONCE).map(draw).unbatch()
    return _read_ahead(source, draws, seed)


def evaluation_batches(source: Source, batch_size: int) -> tf.data.Dataset:
    """Every example once, in order."""
    indices = tf.data.Dataset.range(len(source)).batch(batch_size)
    return _read_ahead(source, indices.map(lambda batch: (batch, batch)), _EVALUATION_SEED)


def _read_ahead(source: Source, draws: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    def read(indices: tf.Tensor, positions: tf.Tensor) -> Any:
        return source.read(indices, _seeds(positions, seed))

    if source.is_in_memory:
        return draws.map(read)
    return draws.map(read, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True).prefetch(2)


def _draw(
    source: Source, first: Any, count: Any, batch_size: int, seed: int
) -> tuple[tf.Tensor, tf.Tensor]:
    start = tf.cast(first, tf.int64) * batch_size
    positions = start + tf.range(tf.cast(count, tf.int64) * batch_size)
    indices = tf.numpy_function(
        lambda at: source.draw(at, seed).astype(np.int64), [positions], tf.int64, stateful=False
    )
    return tf.ensure_shape(indices, positions.shape), positions


def _seeds(positions: tf.Tensor, seed: int) -> tf.Tensor:
    return tf.stack([tf.zeros_like(positions) + seed, positions], axis=1)
