"""Few-shot episodes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.data import source as sources
from controller.data.classes import Classes
from controller.data.sampling import Sampler
from controller.data.source import Order, Source, Storage
from controller.errors import ConfigError
from controller.support import checks

Count = int | tuple[int, int]

_PADDING = -1
_SEED_OFFSET = 1 << 48  # Keeps the seeds of an episode's examples apart from its own.


def episodes(source: Source, ways: Count, shots: Count, queries: Count, count: int = 600) -> Source:
    """Returns a source whose every example is an N-way K-shot episode of `source`.

    An episode is `({"support": ..., "support_labels": ..., "query": ...}, query_labels)`. Labels
    run from 0 to ways - 1. Support and query never share an example. Rows are laid out way by way
    and padded to the largest size, with zeros that are labelled -1.

    Args:
      source: Pairs of features and labels, with classes.
      ways: Classes in an episode. This and the next two may be a range, (lowest, highest).
      shots: Support examples of each class.
      queries: Query examples of each class.
      count: How many episodes an evaluation has, the same each time. Training never repeats one.
    """
    storage = _Episodes(
        source,
        Classes(source, "episodes"),
        _range("ways", ways),
        _range("shots", shots),
        _range("queries", queries),
    )
    return Source(storage, checks.integer("count", count))


@dataclasses.dataclass(eq=False)
class _Episodes(Storage):
    source: Source
    classes: Classes
    ways: range
    shots: range
    queries: range

    def __post_init__(self) -> None:
        self._shape = ways, per_class = self.ways[-1], self.shots[-1] + self.queries[-1]
        if len(self.classes) < ways:
            raise ConfigError(
                f"An episode has {ways} ways, but there are only {len(self.classes)} classes."
            )
        smallest = int(self.classes.sizes.argmin())
        if (size := self.classes.sizes[smallest]) < per_class:
            raise ConfigError(
                f"An episode needs {self.shots[-1]} shots and {self.queries[-1]} queries of each "
                f"class, but {self.classes.describe(smallest)} has only {size} examples."
            )

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        ways, per_class = self._shape
        indices = sources.in_python(self._draw, [seeds], tf.int64, [ids.shape[0], *self._shape])
        slots = seeds[:, 1:] * ways * per_class + tf.range(ways * per_class, dtype=tf.int64)
        own_seeds = tf.stack([tf.zeros_like(slots) + seeds[:, :1] + _SEED_OFFSET, slots], axis=-1)
        is_real = tf.reshape(indices, [-1]) != _PADDING
        features, _ = sources.read(
            self.source,
            tf.reshape(indices, [-1])[is_real],
            tf.reshape(own_seeds, [-1, 2])[is_real],
        )
        # Row 0 is the padding, and the examples follow it.
        rows = tf.reshape(
            tf.where(is_real, tf.cumsum(tf.cast(is_real, tf.int64)), 0), tf.shape(indices)
        )
        labels = tf.where(indices == _PADDING, indices, tf.range(ways, dtype=tf.int64)[:, None])
        padded = tf.nest.map_structure(lambda x: tf.concat([tf.zeros_like(x[:1]), x], 0), features)

        def part(start: int, size: int) -> tuple[Any, tf.Tensor]:
            chosen, own_labels = (
                tf.reshape(grid[:, :, start : start + size], [-1, ways * size])
                for grid in (rows, labels)
            )
            return tf.nest.map_structure(lambda x: tf.gather(x, chosen), padded), own_labels

        support, support_labels = part(0, self.shots[-1])
        query, query_labels = part(self.shots[-1], self.queries[-1])
        return {"support": support, "support_labels": support_labels, "query": query}, query_labels

    def describe(self, id_: int) -> str:
        return f"episode {id_}"

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        sizes = self.ways, self.shots, self.queries
        return [ids.tobytes(), f"{sources.digest(self.source)} {sizes}".encode()]

    def inner_sources(self) -> list[Source]:
        return [self.source]

    def order(self, source: Source, sampler: Sampler) -> Order:
        sampler.require_default("episodes choose their classes themselves")
        return lambda positions, seed: positions % len(source)  # The seeds make each one new.

    def _draw(self, seeds: np.ndarray) -> np.ndarray:
        """The source's indices, as [episodes, ways, shots then queries]."""
        keys = shuffling.hashed(seeds[:, 0], seeds[:, 1])[:, None, None]
        way, slot = np.arange(self._shape[0])[:, None], np.arange(self._shape[1])
        chosen = shuffling.permute(way, len(self.classes), keys)
        ranks = shuffling.permute(slot, self.classes.sizes[chosen], shuffling.hashed(keys, way))
        ways, shots, queries = (
            span.start + (shuffling.uniform(keys, salt, salt) * len(span)).astype(np.int64)
            for salt, span in enumerate((self.ways, self.shots, self.queries))
        )
        is_query = slot >= self.shots[-1]
        is_real = (way < ways) & np.where(is_query, slot - self.shots[-1] < queries, slot < shots)
        return np.where(is_real, self.classes.member(chosen, ranks), _PADDING)


def _range(name: str, value: Any) -> range:
    ends = [checks.integer(name, end) for end in checks.as_list(value)]
    if len(ends) not in (1, 2) or ends[0] > ends[-1]:
        raise checks.reject(name, value, "a number, or a range (lowest, highest)")
    return range(ends[0], ends[-1] + 1)
