"""Tells the values that a script has given its kernels from those that were drawn at random.

An initializer keeps the seed that it drew, so drawing again shows which values are its own.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.engine.model import numpy_draws, recent_seeds

_VALUES_READ = 64  # Of each variable.
_FEWEST_FOR_A_SCALE = 16
_ROUNDING = 1e-5
_MAX_SIZE_SEARCHED = 1 << 14  # A larger kernel is too slow to draw for each of 1,000 seeds.


@dataclasses.dataclass
class Kernel:
    """A stock layer's kernel, with its initializer and the seed that this has."""

    variable: tf.Variable
    initializer: Any
    seed: int

    @property
    def size(self) -> int:
        return int(self.variable.shape.num_elements())

    @functools.cached_property
    def values(self) -> np.ndarray:
        """A sample of its values."""
        return sample(self.variable.read_value()).astype(np.float64)

    @functools.cached_property
    def own_draw(self) -> np.ndarray:
        """A sample of what its initializer drew."""
        return self.draw(self.seed)

    def draw(self, seed: int) -> np.ndarray:
        """Returns a sample of what its initializer draws from a seed."""
        # tf_keras warns if an initializer with no seed is called twice.
        twin = type(self.initializer).from_config(self.initializer.get_config() | {"seed": seed})
        drawn = twin(tuple(self.variable.shape), dtype=self.variable.dtype.name)
        return sample(drawn).astype(np.float64)

    def which_are_own(self) -> np.ndarray:
        """Returns which values of the sample are those that its initializer drew."""
        return np.isclose(self.values, self.own_draw, rtol=_ROUNDING, atol=0)

    def may_be_another_draw(self) -> bool:
        """Returns whether all its values are new, and about as large as its initializer's."""
        margin = 2 if len(self.values) >= _FEWEST_FOR_A_SCALE else 20
        size = np.linalg.norm(self.own_draw)
        has_same_scale = size / margin < np.linalg.norm(self.values) < size * margin
        return bool(has_same_scale and not self.which_are_own().any())


def without_chance(kernels: Mapping[str, Kernel]) -> dict[str, np.ndarray]:
    """Returns by key a sample of each kernel, which is the same whatever was drawn for it."""
    draws = [kernel.own_draw for kernel in kernels.values()]
    given = [kernel for kernel in kernels.values() if _factor_of(kernel.values, draws) is None]
    draws += _draws_of_other_models(given)
    return {key: _without_draws(kernel, draws) for key, kernel in kernels.items()}


def _draws_of_other_models(kernels: list[Kernel]) -> list[np.ndarray]:
    """Returns the draws of an untrained model that these kernels were copied from, if any.

    It tries each recent seed on the smallest kernel. The other model drew its seeds in the same
    order, so those of the other kernels are as far from their own.
    """
    if not kernels or not all(kernel.may_be_another_draw() for kernel in kernels):
        return []
    seeds = recent_seeds.find()
    kernels = [kernel for kernel in kernels if kernel.seed in seeds]
    smallest = min(kernels, key=lambda kernel: kernel.size, default=None)
    if smallest is None or smallest.size > _MAX_SIZE_SEARCHED:
        return []
    own_place = seeds.index(smallest.seed)
    for distance in sorted(range(-own_place, len(seeds) - own_place), key=abs):
        if _factor_of(smallest.values, [smallest.draw(seeds[own_place + distance])]) is not None:
            places = [seeds.index(kernel.seed) + distance for kernel in kernels]
            pairs = zip(kernels, places, strict=True)
            return [kernel.draw(seeds[place]) for kernel, place in pairs if place < len(seeds)]
    return []


def _without_draws(kernel: Kernel, draws: list[np.ndarray]) -> np.ndarray:
    """Returns a sample of the values, with a factor in the place of each multiple of a draw.

    Args:
      draws: What initializers drew. The script may have copied or scaled one, or replaced a part of
        the kernel's own.
    """
    factor = _factor_of(kernel.values, [kernel.own_draw, *draws])
    if factor is not None:
        return np.full_like(kernel.values, factor)
    given = sample(numpy_draws.without_chance(kernel.variable.numpy()))
    return np.where(kernel.which_are_own(), 1, given.astype(np.float64))


def _factor_of(values: np.ndarray, draws: list[np.ndarray]) -> float | None:
    """Returns the factor by which the values are a multiple of one of the draws, if they are."""
    rows = np.stack([draw for draw in draws if len(draw) == len(values)])
    factors = (rows @ values) / np.maximum(np.square(rows).sum(axis=1), np.finfo(float).tiny)
    errors = np.abs(values - factors[:, None] * rows).max(axis=1)
    fits = errors <= _ROUNDING * np.abs(values).max()
    return float(factors[fits.argmax()]) if fits.any() else None


def sample(values: np.ndarray | tf.Tensor) -> np.ndarray:
    """Returns about `_VALUES_READ` of the values, evenly spaced."""
    flat = np.ravel(values)
    stride = (len(flat) // _VALUES_READ) | 1  # It is odd, so that it does not stay on one column.
    return flat[::stride]
