"""A weighted mix of sources."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.data import source as sources
from controller.data.sampling import Sampler, checked_weights
from controller.data.source import Order, Source, Storage
from controller.errors import ConfigError


def mix(parts: Sequence[Source], weights: Sequence[float] | None = None) -> Source:
    """Returns a source that trains on `parts` by `weights`, equal by default, for ever.

    Each part repeats by itself. Evaluation sees every example of every part once.
    """
    if not parts or not all(isinstance(part, Source) and len(part) for part in parts):
        raise ConfigError("mix needs a list of sources, none of them empty.")
    chosen = checked_weights(
        "weights", [1] * len(parts) if weights is None else weights, len(parts)
    )
    return Source(_Mix(parts, chosen), sum(map(len, parts)))


@dataclasses.dataclass(eq=False)
class _Mix(Storage):
    parts: Sequence[Source]
    weights: np.ndarray

    def __post_init__(self) -> None:
        self._starts = np.cumsum([0, *map(len, self.parts)])

    def fetch(self, ids: tf.Tensor, seeds: tf.Tensor) -> Any:
        rows, batches = [], []
        for part, start in zip(self.parts, self._starts, strict=False):
            own = tf.where((ids >= start) & (ids < start + len(part)))[:, 0]
            if tf.executing_eagerly() and not len(own):
                continue
            rows.append(tf.cast(own, tf.int32))
            batches.append(sources.read(part, tf.gather(ids, own) - start, tf.gather(seeds, own)))
        first, *others = (tf.nest.map_structure(_layout, batch) for batch in batches)
        for other in others:
            if other != first:
                raise ConfigError(
                    f"The sources of a mix must yield alike, not {first} and {other}."
                )
        back = tf.math.invert_permutation(tf.concat(rows, 0))
        return tf.nest.map_structure(lambda *parts: tf.gather(tf.concat(parts, 0), back), *batches)

    def describe(self, id_: int) -> str:
        number = int(np.searchsorted(self._starts, id_, side="right")) - 1
        return sources.describe(self.parts[number], id_ - self._starts[number])

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        return [ids.tobytes(), *(sources.digest(part).encode() for part in self.parts)]

    def inner_sources(self) -> Sequence[Source]:
        return self.parts

    def class_ids(self, source: Source) -> dict[str, int]:
        return {
            f"{name} (part {number} of the mix)": id_
            for number, part in enumerate(self.parts)
            for name, id_ in sources.class_ids(part).items()
        }

    def order(self, source: Source, sampler: Sampler) -> Order:
        if sources.is_subset(source):
            raise ConfigError("A subset of a mix would lose its weights. Mix the subsets instead.")
        orders = [sources.order_of(part, sampler) for part in self.parts]

        def by_weight(positions: np.ndarray, seed: int) -> np.ndarray:
            drawn, turns = shuffling.interleave(positions, self.weights, seed)
            indices = np.empty_like(positions)
            for number in np.unique(drawn):
                own, own_seed = drawn == number, int(shuffling.hashed(seed, number)[0] >> 1)
                indices[own] = self._starts[number] + orders[number](turns[own], own_seed)
            return indices

        return by_weight


def _layout(rows: tf.Tensor) -> str:
    return f"{rows.dtype.name}{rows.shape[1:]}"
