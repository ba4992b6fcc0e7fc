"""A source whose examples are few-shot episodes, drawn from the classes of another source."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.data import source as sources
from controller.data.classes import Classes
from controller.data.sampling import Sampler
from controller.data.source import Order, Source, Storage
from controller.errors import ConfigError
from controller.support import checks
from controller.types import Batch, Nest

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
        classes=Classes(source, needed_by="episodes"),
        ways=_checked_range("ways", ways),
        shots=_checked_range("shots", shots),
        queries=_checked_range("queries", queries),
    )
    return Source(storage, checks.integer("count", count))


class _Episodes(Storage):
    """Draws each episode from its seed, as a grid with a row of slots for each way.

    A row has the slots for the most shots, and then those for the most queries.
    """

    def __init__(
        self, source: Source, *, classes: Classes, ways: range, shots: range, queries: range
    ) -> None:
        self._source = source
        self._classes = classes
        self._ranges = (ways, shots, queries)
        self._max_ways = ways[-1]
        self._max_shots = shots[-1]
        self._max_queries = queries[-1]
        self._slots_per_way = self._max_shots + self._max_queries
        self._require_enough_examples()

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        ways = self._max_ways
        grid_shape = [ids.shape[0], ways, self._slots_per_way]
        indices = sources.in_python(self._draw, [seeds], tf.int64, grid_shape)
        example_seeds = self._example_seeds(seeds)
        is_real = tf.reshape(indices, [-1]) != _PADDING
        features, _ = sources.read(
            self._source,
            indices=tf.reshape(indices, [-1])[is_real],
            seeds=tf.reshape(example_seeds, [-1, 2])[is_real],
        )
        # Row 0 of `padded` is the padding, and the examples follow it.
        flat_rows = tf.where(is_real, tf.cumsum(tf.cast(is_real, tf.int64)), 0)
        rows = tf.reshape(flat_rows, tf.shape(indices))
        labels = tf.where(indices == _PADDING, indices, tf.range(ways, dtype=tf.int64)[:, None])
        padded = tf.nest.map_structure(lambda x: tf.concat([tf.zeros_like(x[:1]), x], 0), features)

        def take_slots(start: int, size: int) -> tuple[Nest, tf.Tensor]:
            own_rows = tf.reshape(rows[:, :, start : start + size], [-1, ways * size])
            own_labels = tf.reshape(labels[:, :, start : start + size], [-1, ways * size])
            return tf.nest.map_structure(lambda x: tf.gather(x, own_rows), padded), own_labels

        support, support_labels = take_slots(0, self._max_shots)
        query, query_labels = take_slots(self._max_shots, self._max_queries)
        return {"support": support, "support_labels": support_labels, "query": query}, query_labels

    def describe(self, id_: int) -> str:
        return f"episode {id_}"

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        return [ids.tobytes(), f"{sources.digest(self._source)} {self._ranges}".encode()]

    def inner_sources(self) -> list[Source]:
        return [self._source]

    def order(self, source: Source, sampler: Sampler) -> Order:
        sampler.require_default("episodes choose their classes themselves")
        return lambda positions, seed: positions % len(source)  # The seeds make each one new.

    def _require_enough_examples(self) -> None:
        classes = self._classes
        if len(classes) < self._max_ways:
            raise ConfigError(
                f"An episode has {self._max_ways} ways, but there are only {len(classes)} classes."
            )
        smallest = int(classes.sizes.argmin())
        size = classes.sizes[smallest]
        if size < self._slots_per_way:
            raise ConfigError(
                f"An episode needs {self._max_shots} shots and {self._max_queries} queries of each "
                f"class, but {classes.describe(smallest)} has only {size} examples."
            )

    def _example_seeds(self, seeds: tf.Tensor) -> tf.Tensor:
        """Returns a seed for each slot of each episode: [episodes, slots, 2]."""
        first_slots = seeds[:, 1:] * self._max_ways * self._slots_per_way
        slots = first_slots + tf.range(self._max_ways * self._slots_per_way, dtype=tf.int64)
        return tf.stack([tf.zeros_like(slots) + seeds[:, :1] + _SEED_OFFSET, slots], axis=-1)

    def _draw(self, seeds: np.ndarray) -> np.ndarray:
        """Returns the source's index for each slot, or _PADDING: [episodes, ways, slots]."""
        classes = self._classes
        keys = shuffling.hashed(seeds[:, 0], seeds[:, 1])[:, None, None]
        way = np.arange(self._max_ways)[:, None]
        slot = np.arange(self._slots_per_way)
        chosen = shuffling.permute(way, len(classes), keys)
        ranks = shuffling.permute(slot, classes.sizes[chosen], shuffling.hashed(keys, way))
        ways, shots, queries = (
            _draw_from(options, keys, salt) for salt, options in enumerate(self._ranges)
        )
        is_query = slot >= self._max_shots
        is_slot_used = np.where(is_query, slot - self._max_shots < queries, slot < shots)
        return np.where((way < ways) & is_slot_used, classes.member(chosen, ranks), _PADDING)


def _draw_from(options: range, keys: np.ndarray, salt: int) -> np.ndarray:
    """Returns one of the options for each key, all with the same chance."""
    return options.start + (shuffling.uniform(keys, salt, salt) * len(options)).astype(np.int64)


def _checked_range(name: str, value: Count) -> range:
    ends = [checks.integer(name, end) for end in checks.as_list(value)]
    if len(ends) not in (1, 2) or ends[0] > ends[-1]:
        raise checks.reject(name, value, "a number, or a range (lowest, highest)")
    return range(ends[0], ends[-1] + 1)
