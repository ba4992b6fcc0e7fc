"""Compares an export's outputs with the model's, example by example."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from controller.types import Nest

# A float may be off by this share of the largest value that its output has in the batch.
TOLERANCE = 1e-3
# A logit at or below this may be a mask, such as -1e9, which must not hide faults in the others.
_MASKED = -1e4
# Rounding decides a near tie either way, as in an argmax. So this share of an example's other
# values may differ, and this share of all examples.
_SHARE_OF_TIES = 1e-3


@dataclasses.dataclass
class Agreement:
    """Counts the examples for which two functions give other outputs, beyond rounding.

    Attributes:
      largest_difference: That between any two floats so far.
    """

    examples: int = 0
    differing: int = 0
    largest_difference: float = 0.0

    @property
    def holds(self) -> bool:
        """Whether the outputs so far are the same, but for rounding."""
        return self.differing <= _SHARE_OF_TIES * self.examples

    def add(self, expected: Sequence[Nest], found: Sequence[Nest], count: int = 1) -> None:
        """Compares the outputs for a batch of `count` examples."""
        ours = _as_arrays(expected)
        theirs = _as_arrays(found)
        differs = np.zeros(count, bool)
        if [array.shape for array in ours] != [array.shape for array in theirs]:
            differs[:] = True
        else:
            for one, other in zip(ours, theirs, strict=True):
                differs |= self._differing_examples(one, other, count)
        self.examples += count
        self.differing += int(differs.sum())

    def _differing_examples(
        self, expected: np.ndarray, found: np.ndarray, count: int
    ) -> np.ndarray:
        """Returns whether each example differs. An output without a row for each counts for all."""
        if expected.size == 0:
            return np.zeros(count, bool)
        rows = count if expected.shape[:1] == (count,) else 1
        if expected.dtype.kind not in "fc":
            return (expected != found).reshape(rows, -1).mean(axis=1) > _SHARE_OF_TIES
        is_finite = np.isfinite(expected) & np.isfinite(found)
        differences = np.abs(expected[is_finite] - found[is_finite])
        self.largest_difference = max(self.largest_difference, float(differences.max(initial=0)))
        is_masked = expected.real <= _MASKED
        largest = np.abs(expected[is_finite & ~is_masked]).max(initial=0)
        is_close = np.isclose(
            found, expected, rtol=0, atol=TOLERANCE * largest + 1e-6, equal_nan=True
        )
        is_close |= is_masked & np.isclose(found, expected, rtol=TOLERANCE)
        return np.asarray(~is_close.reshape(rows, -1).all(axis=1))


def are_same(expected: Sequence[Nest], found: Sequence[Nest]) -> bool:
    """Returns whether two lists of outputs are the same, but for rounding."""
    agreement = Agreement()
    agreement.add(expected, found)
    return agreement.holds


def _as_arrays(outputs: Sequence[Nest]) -> list[np.ndarray]:
    leaves = tf.nest.flatten(list(outputs), expand_composites=True)
    return [np.asarray(tf.convert_to_tensor(leaf)) for leaf in leaves]
