"""Measures how far apart two runs' arrays are, and tells rounding from a real difference."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from controller.jobs.measuring.record import norm

# Rounding moves a layer's values by less than this share of their norm, by the type computed in.
_ROUNDING = {"float16": 0.02, "bfloat16": 0.1}
_FLOAT32_ROUNDING = 1e-4
_LAST_BITS = 4 * float(np.finfo(np.float32).eps)

Pair = tuple[np.ndarray, np.ndarray]


def tolerance_of(dtypes: Iterable[str]) -> float:
    """Returns the largest distance that counts as rounding, in a step with these types."""
    return max(
        (_ROUNDING.get(dtype, _FLOAT32_ROUNDING) for dtype in dtypes), default=_FLOAT32_ROUNDING
    )


def are_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two arrays have the same shape and values. A NaN equals another."""
    are_floats = first.dtype.kind == second.dtype.kind == "f"
    return bool(np.array_equal(first, second, equal_nan=are_floats))


def differ_in_last_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns for each float whether it is the other's, give or take its last two bits."""
    return np.isclose(first, second, rtol=_LAST_BITS, atol=0, equal_nan=True)


def distance(pairs: Sequence[Pair]) -> float:
    """Returns the norm of the differences, as a share of the larger side's norm.

    It is 0 only for arrays that are the same, and infinite for those that cannot be subtracted.
    """
    if all(are_same(first, second) for first, second in pairs):
        return 0.0
    finite = []
    for first, second in pairs:
        if first.shape != second.shape:
            return math.inf
        is_finite = np.isfinite(first) & np.isfinite(second)
        if not are_same(first[~is_finite], second[~is_finite]):
            return math.inf
        finite.append((first[is_finite], second[is_finite]))
    apart = norm(*(np.subtract(first, second, dtype=np.float64) for first, second in finite))
    size = max(norm(*side) for side in zip(*finite, strict=True))
    return apart / size
