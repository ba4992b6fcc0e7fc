"""Digests of plain values."""

import hashlib

import numpy as np


def of_parts(*parts: object) -> str:
    """Returns a digest of values that have a stable `repr`."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def of_constant(array: np.ndarray) -> str:
    """Returns a digest of a constant that ignores the last bits of its floats.

    A constant may have been computed, as a mean is, and another processor rounds it differently.
    """
    if array.dtype.kind in "OSU":
        return of_parts(array.tolist())
    if array.dtype.kind not in "fV":  # V is bfloat16.
        return of_parts(array.shape, hashlib.blake2b(array.tobytes()).digest())
    values = array.astype(np.float64).ravel()
    if values.size == 1:
        return of_parts(array.shape, f"{values[0]:.5g}")
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, 0)
    weights = 1.5 + np.sin(np.arange(values.size))  # They make the order of the values count.
    sums = [np.maximum(sign * finite, 0) @ weights for sign in (1, -1)]
    # The positive and the negative values each have a sum. Each sum is rounded at the scale of
    # both, since one of them may be rounding alone.
    total = sum(sums)
    share = sums[0] / total if total else 0.0
    return of_parts(array.shape, f"{total:.4g}", f"{share:.4f}", int(is_finite.sum()))
