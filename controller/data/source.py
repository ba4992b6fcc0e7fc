"""A data set that can be read by index."""

import abc
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import shuffling


class Source(abc.ABC):
    """Examples that the framework shuffles, batches, shards and seeks."""

    # Whether reading is a plain gather, and so cheap enough to do inside the training loop.
    is_in_memory = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: tf.Tensor, seeds: tf.Tensor) -> Any:
        """Returns the batch of these examples. `seeds` has a stateless seed for each: [n, 2]."""

    def draw(self, positions: np.ndarray, seed: int) -> np.ndarray:
        """Returns the index at each position of the endless training stream."""
        return shuffling.shuffled(positions, len(self), seed)
