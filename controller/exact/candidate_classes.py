"""Describes the distribution of each of TensorFlow's candidate samplers.

Each function takes the attributes of its sampler's op, by their names.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Classes(NamedTuple):
    """The distribution that a candidate sampler draws from.

    Attributes:
      possible: How many classes can be drawn.
      at_shares: Returns the class at each share, between 0 and 1, of the whole distribution.
      chances_of: Returns the probability of each class.
    """

    possible: int
    at_shares: Callable[[tf.Tensor], tf.Tensor]
    chances_of: Callable[[tf.Tensor], tf.Tensor]


def uniform(range_max: int, **_: object) -> Classes:
    """Returns classes that are all equally likely."""
    return Classes(
        possible=range_max,
        at_shares=lambda shares: shares * range_max,
        chances_of=lambda classes: tf.ones_like(classes, tf.float64) / range_max,
    )


def log_uniform(range_max: int, **_: object) -> Classes:
    """Returns classes whose chances fall with their rank, as those of words do."""
    span = math.log1p(range_max)
    return Classes(
        possible=range_max,
        at_shares=lambda shares: tf.math.expm1(shares * span),
        chances_of=lambda classes: tf.math.log1p(1 / (tf.cast(classes, tf.float64) + 1)) / span,
    )


def unigram(
    range_max: int,
    vocab_file: str | bytes = "",
    distortion: float = 1.0,
    num_reserved_ids: int = 0,
    num_shards: int = 1,
    shard: int = 0,
    unigrams: Sequence[float] = (),
    **_: object,
) -> Classes:
    """Returns the classes of a sampler that is given their counts, or a file of those."""
    if vocab_file:
        with tf.io.gfile.GFile(vocab_file) as lines:
            unigrams = [float(line.rpartition(",")[2]) for line in lines if line.strip()]
    reserved = np.zeros(num_reserved_ids)[shard::num_shards]
    counts = np.asarray(unigrams, np.float64)[(shard - len(reserved)) % num_shards :: num_shards]
    weights = np.concatenate([reserved, counts**distortion])
    if len(weights) != range_max:
        raise ValueError(f"range_max is {range_max}, but there are {len(weights)} unigrams.")
    sums = np.cumsum(weights)
    chances = tf.constant(weights / sums[-1])
    ends = tf.constant(sums / sums[-1])
    return Classes(
        possible=int(np.count_nonzero(weights)),
        at_shares=lambda shares: tf.searchsorted(ends, shares, side="right"),
        chances_of=lambda classes: tf.gather(chances, classes),
    )
