"""Finds where a loss jumps, and which examples stand out from their batch."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

FAR_ABOVE = 10.0
_RECENT_STEPS = 20
_RECENT_SUMMARIES = 10
_OUTLIER_RATIO = 5.0  # The examples that stand out are this many times the rest.


class Spike(NamedTuple):
    """A step whose loss jumped above `level`, the largest magnitude of the losses just before."""

    step: int
    loss: float
    level: float

    @property
    def ratio(self) -> float:
        return self.loss / self.level


class SpikeFinder:
    """Compares each step's loss with those just before it.

    Args:
      earlier: The losses of the steps before the first that it will see.

    Attributes:
      largest: The largest spike among the steps that it has seen since `take_largest`.
    """

    def __init__(self, earlier: Sequence[float] = (), largest: Spike | None = None) -> None:
        self._recent = _finite_magnitudes(earlier)
        self.largest = largest

    def take_largest(self) -> Spike | None:
        """Returns the largest spike, and forgets it."""
        largest = self.largest
        self.largest = None
        return largest

    def see(self, last_step: int, losses: Sequence[float]) -> None:
        """Looks for spikes in the losses of consecutive steps, which end at `last_step`."""
        offsets = np.flatnonzero(np.isfinite(losses))
        finite = np.asarray(losses)[offsets]
        magnitudes = np.concatenate([np.zeros(_RECENT_STEPS), self._recent, np.abs(finite)])
        self._recent = magnitudes[-_RECENT_STEPS:]
        # Each loss's level is the maximum of the window that ends just before it.
        windows = np.lib.stride_tricks.sliding_window_view(magnitudes, _RECENT_STEPS)
        levels = windows[-len(finite) - 1 : -1].max(axis=1)
        ratios = finite / np.where(levels > 0, levels, np.inf)
        first_step = last_step - len(losses) + 1
        for index in np.flatnonzero(ratios > 1):
            step = first_step + int(offsets[index])
            spike = Spike(step=step, loss=float(finite[index]), level=float(levels[index]))
            self.largest = worse(self.largest, spike)


def worse(earlier: Spike | None, later: Spike, floor: float = 0.0) -> Spike:
    """Returns the spike with the larger ratio, unless the later is an effect of the earlier.

    In a blow-up the later jumps may be larger, but they are only effects of the first.

    Args:
      floor: A level counts as at least this, since near zero a large ratio means little.
    """
    if earlier is None:
        return later
    earlier_ratio = earlier.loss / max(earlier.level, floor)
    later_ratio = later.loss / max(later.level, floor)
    is_an_effect = earlier_ratio > FAR_ABOVE and later.level > FAR_ABOVE * earlier.level
    return later if later_ratio > earlier_ratio and not is_an_effect else earlier


def start_of_blow_up(last_step: int, losses: Sequence[float]) -> Spike | None:
    """Returns the spike that began a blow-up, if the last finite loss is far above most."""
    magnitudes = _finite_magnitudes(losses)
    if len(magnitudes) == 0 or magnitudes[-1] <= FAR_ABOVE**2 * np.median(magnitudes):
        return None
    finder = SpikeFinder()
    finder.see(last_step, losses)
    return finder.largest


def level_far_below(loss: float, summaries: Sequence[float], spike: Spike | None) -> float | None:
    """Returns the level that a summary's loss is far above, if any.

    Args:
      summaries: The losses of the earlier summaries.
      spike: Its level is used if no recent summary gives one.
    """
    recent = [abs(value) for value in summaries[-_RECENT_SUMMARIES:] if math.isfinite(value)]
    level = max(recent, default=spike.level if spike else math.inf)
    factor = FAR_ABOVE if recent else FAR_ABOVE**3  # The first few steps say little.
    # Near zero, one hard example is enough for a large ratio.
    is_noise = bool(summaries) and loss * FAR_ABOVE < abs(summaries[0])
    return level if loss > factor * level > 0 and not is_noise else None


def standing_out(values: Sequence[float]) -> set[int]:
    """Returns the indices of non-finite values, or else of a few that are far above the rest."""
    not_finite = {index for index, value in enumerate(values) if not math.isfinite(value)}
    if not_finite:
        return not_finite
    descending = sorted(range(len(values)), key=lambda index: -values[index])
    an_eighth = max(len(values) // 8, 1)
    max_count = min(an_eighth, len(values) - 1)
    for count in range(1, max_count + 1):
        largest_of_rest = max(abs(values[index]) for index in descending[count:])
        if values[descending[count - 1]] > _OUTLIER_RATIO * largest_of_rest:
            return set(descending[:count])
    return set()


def _finite_magnitudes(losses: Iterable[float]) -> np.ndarray:
    return np.abs([loss for loss in losses if math.isfinite(loss)])
