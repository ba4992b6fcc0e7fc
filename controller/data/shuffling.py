"""Random numbers and permutations that can be read at any position in constant time.

A run's data order depends on these functions, so their results must never change.
"""

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_ROUNDS = 6


def hashed(*parts: ArrayLike) -> np.ndarray:
    """Hashes non-negative integers, element by element, to well-spread uint64s."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = _scramble(state + np.asarray(part).astype(np.uint64) + np.uint64(_GOLDEN_RATIO))
    return state


def uniform(*parts: ArrayLike) -> np.ndarray:
    """Returns floats in [0, 1) that are determined by `parts`."""
    return (hashed(*parts) >> np.uint64(11)) / 2.0**53


def shuffled(positions: np.ndarray, size: ArrayLike, key: ArrayLike) -> np.ndarray:
    """Returns the index at each position of endless epochs over `size` items, each reshuffled."""
    epoch, offset = np.divmod(positions, size)
    return permute(offset, size, hashed(key, epoch))


def permute(indices: np.ndarray, size: ArrayLike, key: ArrayLike) -> np.ndarray:
    """Maps indices in [0, size) through the permutation that `key` picks.

    A Feistel network shuffles a square grid just large enough to hold `size`. An index that lands
    beyond `size` is sent through again until it is back in range, which keeps the map one to one.
    TensorFlow's `index_shuffle` is not a permutation at sizes such as 65,537.
    """
    values, sizes, keys = (
        np.array(array, np.uint64).ravel() for array in np.broadcast_arrays(indices, size, key)
    )
    # A smaller grid reaches too few of the permutations.
    sides = np.maximum(np.sqrt(sizes).astype(np.uint64) + np.uint64(1), np.uint64(4))
    values = _feistel(values, sides, keys)
    outside = np.flatnonzero(values >= sizes)
    while outside.size:
        values[outside] = _feistel(values[outside], sides[outside], keys[outside])
        outside = outside[values[outside] >= sizes[outside]]
    return values.astype(np.int64).reshape(np.broadcast(indices, size, key).shape)


def interleave(
    positions: np.ndarray, weights: np.ndarray, key: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stream at each position of a weighted merge, and the position in that stream.

    A stream's k-th draw comes at a random time in [k, k + 1) / its share, and draws are taken in
    order of time. So every stream is always within a draw or two of its share, and the draws near
    a position can be listed without those before it. The positions should be near each other.
    """
    streams = np.flatnonzero(weights)
    shares = weights[streams] / weights.sum()
    margin = len(streams) + 2  # The count of draws before a time is that close to the time.

    # These are all the draws that may fall among the positions, stream by stream.
    first_draws = (max(positions.min() - margin, 0) * shares).astype(np.int64)
    counts = ((positions.max() + margin) * shares).astype(np.int64) + 1 - first_draws
    owners = np.repeat(np.arange(len(streams)), counts)
    draws = np.arange(counts.sum()) + (first_draws - np.cumsum(counts) + counts)[owners]

    times = (draws + uniform(key, streams[owners], draws)) / shares[owners]
    chosen = np.argsort(times, kind="stable")[positions - first_draws.sum()]
    return streams[owners[chosen]], draws[chosen]


def _feistel(values: np.ndarray, sides: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Permutes the cells of square grids, which have these `sides`."""
    left, right = np.divmod(values, sides)
    for round_number in range(1, _ROUNDS + 1):
        salt = np.uint64(round_number * _GOLDEN_RATIO % 2**64)
        shift = _scramble(right + keys + salt) >> np.uint64(1)
        left, right = right, (left + shift) % sides
    return left * sides + right


def _scramble(values: np.ndarray) -> np.ndarray:
    """Applies the finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
