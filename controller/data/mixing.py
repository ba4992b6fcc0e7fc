"""A weighted mix of sources."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.data import source as sources
from controller.data.sampling import Sampler, checked_weights
from controller.data.source import Order, Source, Storage
from controller.errors import ConfigError
from controller.types import Batch


def mix(parts: Sequence[Source], weights: Sequence[float] | None = None) -> Source:
    """Returns a source that trains on `parts` by `weights`, equal by default, for ever.

    Each part repeats by itself. Evaluation sees every example of every part once.
    """
    if not parts or not all(isinstance(part, Source) and len(part) for part in parts):
        raise ConfigError("mix needs a list of sources, none of them empty.")
    if weights is None:
        weights = [1] * len(parts)
    storage = _Mix(parts, checked_weights("weights", weights, count=len(parts)))
    return Source(storage, sum(map(len, parts)))


class _Mix(Storage):
    """Numbers the examples of its parts one after another, and fetches each from its own part."""

    def __init__(self, parts: Sequence[Source], weights: np.ndarray) -> None:
        self._parts = parts
        self._weights = weights
        self._starts = np.cumsum([0, *map(len, parts)])

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Batch:
        rows = []
        batches = []
        for part, start in zip(self._parts, self._starts, strict=False):
            own_rows = tf.where((ids >= start) & (ids < start + len(part)))[:, 0]
            if tf.executing_eagerly() and not len(own_rows):
                continue
            rows.append(tf.cast(own_rows, tf.int32))
            indices = tf.gather(ids, own_rows) - start
            batches.append(sources.read(part, indices, tf.gather(seeds, own_rows)))
        _require_alike(batches)
        asked_order = tf.math.invert_permutation(tf.concat(rows, 0))
        return tf.nest.map_structure(
            lambda *parts: tf.gather(tf.concat(parts, 0), asked_order), *batches
        )

    def describe(self, id_: int) -> str:
        number = int(np.searchsorted(self._starts, id_, side="right")) - 1
        return sources.describe(self._parts[number], id_ - self._starts[number])

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        return [ids.tobytes(), *(sources.digest(part).encode() for part in self._parts)]

    def inner_sources(self) -> Sequence[Source]:
        return self._parts

    def class_ids(self, source: Source) -> dict[str, int]:
        return {
            f"{name} (part {number} of the mix)": id_
            for number, part in enumerate(self._parts)
            for name, id_ in sources.class_ids(part).items()
        }

    def order(self, source: Source, sampler: Sampler) -> Order:
        if sources.is_subset(source):
            raise ConfigError("A subset of a mix would lose its weights. Mix the subsets instead.")
        orders = [sources.order_of(part, sampler) for part in self._parts]

        def by_weight(positions: np.ndarray, seed: int) -> np.ndarray:
            drawn_parts, positions_in_part = shuffling.interleave(positions, self._weights, seed)
            indices = np.empty_like(positions)
            for number in np.unique(drawn_parts):
                is_own = drawn_parts == number
                own_seed = int(shuffling.hashed(seed, number)[0] >> 1)
                own_indices = orders[number](positions_in_part[is_own], own_seed)
                indices[is_own] = self._starts[number] + own_indices
            return indices

        return by_weight


def _require_alike(batches: Sequence[Batch]) -> None:
    """Raises a ConfigError unless all have one structure, with the same types and shapes."""
    first, *others = (tf.nest.map_structure(_layout, batch) for batch in batches)
    for other in others:
        if other != first:
            raise ConfigError(f"The sources of a mix must yield alike, not {first} and {other}.")


def _layout(rows: tf.Tensor) -> str:
    return f"{rows.dtype.name}{rows.shape[1:]}"
