"""Tells the values that a script has given its kernels from those that were drawn at random.

An initializer keeps the seed that it drew, so drawing again shows which values are its own.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.compat.variables import handles_of
from controller.engine.model import numpy_draws, recent_seeds
from controller.types import Layer

_VALUES_READ = 64  # Of each variable.
_FEWEST_FOR_A_SCALE = 16
_ROUNDING = 1e-5
_MAX_SIZE_SEARCHED = 1 << 14  # A larger kernel is too slow to draw for each of 1,000 seeds.
# These are the variables whose initializers are not named `<variable>_initializer`.
_OTHER_NAMES = {
    "depthwise": ("depthwise_kernel", "kernel"),
    "pointwise": ("pointwise_kernel",),
    "recurrent": ("recurrent_kernel",),
}


@dataclasses.dataclass(frozen=True)
class Initialized:
    """A variable of a stock layer, with its key and its initializer."""

    key: str
    variable: tf.Variable
    initializer: Any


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


def find_initialized(
    variables: Mapping[str, tf.Variable], layers: Iterable[Layer]
) -> Iterator[Initialized]:
    """Yields those of the variables that belong to a stock layer among `layers`."""
    first_copies = {key: tf_private.copies_of(variable)[0] for key, variable in variables.items()}
    keys = {id(variable.handle): key for key, variable in first_copies.items()}
    for layer in filter(keras_compat.is_stock, layers):
        attributes = vars(layer)
        for name, initializer in attributes.items():
            if not name.endswith("_initializer"):
                continue
            stem = name.removesuffix("_initializer")
            names = _OTHER_NAMES.get(stem, (stem, f"_{stem}"))
            found = (attributes.get(each) for each in names)
            variable = next((each for each in found if hasattr(each, "assign")), None)
            for handle in handles_of([] if variable is None else [variable]) & keys.keys():
                yield Initialized(keys[handle], first_copies[keys[handle]], initializer)


def kernels_among(initialized: Iterable[Initialized]) -> dict[str, Kernel]:
    """Returns by key the kernels whose initializers can draw the same values again."""
    kernels = {}
    for each in initialized:
        seed = keras_private.seed_of_initializer(each.initializer)
        if seed is None or not keras_compat.is_stock(each.initializer):
            continue
        # In half precision, rounding would hide that an EinsumDense has scaled its draw.
        is_precise = each.variable.dtype in (tf.float32, tf.float64)
        is_a_kernel = each.variable.shape.rank > 1 and 0 not in each.variable.shape
        if is_a_kernel and is_precise:
            kernels[each.key] = Kernel(each.variable, each.initializer, seed)
    return kernels


def have_been_trained(initialized: Iterable[Initialized]) -> bool:
    """Returns whether some of the variables began as zeros, and none of those is still zero."""
    biases = [each.variable for each in initialized if type(each.initializer).__name__ == "Zeros"]
    return bool(biases) and all(np.any(bias.numpy()) for bias in biases)


def without_chance(kernels: Mapping[str, Kernel], *, is_trained: bool) -> dict[str, np.ndarray]:
    """Returns by key a sample of each kernel, which is the same whatever was drawn for it.

    Args:
      is_trained: Whether to spare the slow search for an untrained model with these values.
    """
    draws = [kernel.own_draw for kernel in kernels.values()]
    if not is_trained:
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
