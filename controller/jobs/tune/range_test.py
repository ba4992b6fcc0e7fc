"""The rules of the range test, in which the learning rate rises at each step until training breaks.

The loss first stays level, then falls, and then blows up. Where it is lowest, the rate is already
too high to keep up for a whole run. So the suggestion is a tenth of that rate.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence

_LOWEST_RATE = 1e-6
_HIGHEST_RATE = 10.0
_MAX_STEPS = 300
_MIN_STEPS = 70
_SECS = 30  # A slow model takes fewer steps, so that the test lasts about this long.
_SAFETY_FACTOR = 10
_STEPS_AT_THE_START = 10  # Their rates are so low that their losses differ only by chance.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What a range test's losses say.

    Attributes:
      smoothed: Each step's loss, averaged with its neighbours'.
      lowest_at: The rate at which that was lowest, or None if it never clearly fell.
      suggestion: The rate to start with, or None likewise.
    """

    smoothed: list[float]
    lowest_at: float | None = None
    suggestion: float | None = None


def rates_to_try(steps_per_sec: float) -> list[float]:
    """Returns a rate for each step, evenly spaced on a logarithmic scale."""
    count = min(max(round(steps_per_sec * _SECS), _MIN_STEPS), _MAX_STEPS)
    ratio = _HIGHEST_RATE / _LOWEST_RATE
    return [_LOWEST_RATE * ratio ** (step / (count - 1)) for step in range(count)]


def has_blown_up(losses: Sequence[float]) -> bool:
    """Returns whether the last few losses are all far above those that the test began with."""
    if len(losses) < 2 * _STEPS_AT_THE_START:
        return False
    highest_at_first = max(losses[:_STEPS_AT_THE_START])
    return min(losses[-3:]) > highest_at_first + 3 * abs(highest_at_first)


def has_broken_at_once(losses: Sequence[float]) -> bool:
    """Returns whether a test with these losses ended among its very lowest rates."""
    return len(losses) <= 2 * _STEPS_AT_THE_START


def read(rates: Sequence[float], losses: Sequence[float]) -> Reading:
    """Returns the smoothed losses, and the rate that they suggest."""
    if has_broken_at_once(losses):
        return Reading(smoothed=list(losses))
    steps_per_decade = 1 / math.log10(rates[1] / rates[0])
    reach = max(round(steps_per_decade / 6), 2)
    windows = [losses[max(step - reach, 0) : step + reach + 1] for step in range(len(losses))]
    smoothed = [statistics.fmean(window) for window in windows]
    lowest = min(range(len(smoothed)), key=smoothed.__getitem__)
    at_first = losses[: max(round(steps_per_decade), _STEPS_AT_THE_START)]
    # So few losses may be close together by luck, so the noise is also taken from more of them.
    noise = max(
        statistics.stdev(at_first), _noise_between_steps(losses[: max(lowest, len(at_first))])
    )
    standard_error = noise * math.sqrt(1 / len(at_first) + 1 / len(windows[lowest]))
    by_chance = 4 * standard_error  # The lowest of many means of noise is about three below.
    if statistics.fmean(at_first) - smoothed[lowest] <= by_chance:
        return Reading(smoothed=smoothed)
    suggestion = float(f"{rates[lowest] / _SAFETY_FACTOR:.1e}")
    return Reading(smoothed=smoothed, lowest_at=rates[lowest], suggestion=suggestion)


def _noise_between_steps(losses: Sequence[float]) -> float:
    """Estimates the standard deviation of the losses about their trend."""
    changes = [abs(later - earlier) for earlier, later in itertools.pairwise(losses)]
    return statistics.fmean(changes) * math.sqrt(math.pi) / 2
