"""Recognises values that NumPy's global generator drew while it had no seed.

The generator keeps the entropy that it began with, so its draws can be made again.
"""

import dataclasses
import functools

import numpy as np

_SEARCHED = 1 << 18  # An array is recognised if it begins within this many draws.
_FIRST_VALUES = 6  # These are looked for.
_ROUNDING = 1e-5
_TOLERANCE = 1e-3  # Of a proportion, in which a small difference magnifies rounding.
# By method, the 32-bit words that it takes at a time. Any number may have been taken before it.
_WORDS_TAKEN = {"random_sample": 2, "standard_normal": 4}
# These are irrational, so that no two distributions with round parameters get the same number.
_MARKS = {"random_sample": np.e, "standard_normal": np.pi}

# It is None if the script has set a seed. It is read now, since a run's own seeding discards it.
_entropy = np.random.mtrand.get_bit_generator().seed_seq


@dataclasses.dataclass(frozen=True)
class _Stream:
    """What one method of the generator would have drawn, after some words were taken from it."""

    entropy: np.random.SeedSequence
    method: str
    skipped_words: int

    def draw(self, count: int) -> np.ndarray:
        """Returns the first `count` values."""
        words = np.random.MT19937(self.entropy)
        words.random_raw(self.skipped_words)
        return np.asarray(getattr(np.random.RandomState(words), self.method)(count))

    @functools.cached_property
    def _proportions(self) -> np.ndarray:
        return _proportions_of(self.draw(_SEARCHED))

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The bins of the proportions in rising order, and the place of each."""
        bins = _bins_of(self._proportions[:-_FIRST_VALUES])
        places = np.argsort(bins, kind="stable")
        return bins[places], places

    def place_of(self, wanted: np.ndarray) -> int | None:
        """Returns where it has values with these proportions."""
        bins, places = self._index
        neighbours = _bins_of(wanted[0]) + np.array([-1, 2], np.int16)
        start, stop = bins.searchsorted(neighbours)
        places = places[start:stop]
        places = places[np.abs(self._proportions[places + 1] - wanted[1]) < _TOLERANCE]
        if not len(places):
            return None
        found = self._proportions[places[:, None] + np.arange(len(wanted))]
        places = places[np.abs(found - wanted).max(axis=1) < _TOLERANCE]
        return int(places[0]) if len(places) else None


def without_chance(values: np.ndarray) -> np.ndarray:
    """Returns the values as a vector, with one number in the place of all that were drawn.

    That number stands for their distribution, its scale and its offset. The script may have
    replaced any but the first values, as it does with the known words of an embedding.
    """
    flat = np.ravel(values)
    first = flat[:_FIRST_VALUES].astype(np.float64)
    are_distinct = len(set(first)) == _FIRST_VALUES and np.isfinite(first).all()
    if not are_distinct:
        return flat
    proportions = _proportions_of(first)
    for stream in _streams():
        place = stream.place_of(proportions)
        if place is not None:
            draws = stream.draw(place + len(flat))[place:]
            scale, offset = np.polyfit(draws[:_FIRST_VALUES], first, deg=1)
            size = abs(scale) + abs(offset)
            is_drawn = np.abs(scale * draws + offset - flat) < _ROUNDING * size
            stand_in = _MARKS[stream.method] * size + offset
            return np.where(is_drawn, stand_in, flat)
    return flat


def _streams() -> list[_Stream]:
    """Returns each way in which the generator may have drawn, or none if it has not."""
    if not isinstance(_entropy, np.random.SeedSequence):
        return []
    unused = np.random.MT19937(_entropy).state["state"]
    _, key, position, *_ = np.random.get_state()
    is_unused = position == unused["pos"] and np.array_equal(key, unused["key"])
    return [] if is_unused else _streams_from(_entropy)


@functools.lru_cache(maxsize=1)
def _streams_from(entropy: np.random.SeedSequence) -> list[_Stream]:
    return [
        _Stream(entropy, method, skipped_words)
        for method, words in _WORDS_TAKEN.items()
        for skipped_words in range(words)
    ]


def _proportions_of(values: np.ndarray) -> np.ndarray:
    """Returns a number for each three values in a row, which no scale or offset changes."""
    steps = np.diff(values)
    squares = np.square(steps)
    return np.asarray(steps[1:] / np.sqrt(squares[:-1] + squares[1:]), np.float32)


def _bins_of(proportions: np.ndarray) -> np.ndarray:
    """Rounds proportions to short integers, which are quick to sort."""
    return np.asarray(np.floor(proportions / _TOLERANCE), np.int16)
