"""Finds where a loss jumps, and which examples stand out from their batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FAR_ABOVE = 10.0
_RECENT_STEPS, _RECENT_SUMMARIES = 20, 10
_GAP = 5.0  # Between the examples that stand out and the rest.


class Spike(NamedTuple):
    step: int
    loss: float
    level: float  # The largest size of the losses just before.

    @property
    def ratio(self) -> float:
        return self.loss / self.level


class SpikeFinder:
    """`largest` is among the steps that it has seen since `take_largest`."""

    def __init__(self, earlier: Sequence[float] = (), largest: Spike | None = None) -> None:
        self._recent, self.largest = np.abs([*filter(math.isfinite, earlier)]), largest

    def take_largest(self) -> Spike | None:
        largest, self.largest = self.largest, None
        return largest

    def see(self, last_step: int, losses: Sequence[float]) -> None:
        """Takes the losses of consecutive steps."""
        places = np.flatnonzero(np.isfinite(losses))
        finite = np.asarray(losses)[places]
        sizes = np.concatenate([np.zeros(_RECENT_STEPS), self._recent, np.abs(finite)])
        self._recent = sizes[-_RECENT_STEPS:]
        windows = np.lib.stride_tricks.sliding_window_view(sizes, _RECENT_STEPS)
        levels = windows[-len(finite) - 1 : -1].max(axis=1)
        ratios = finite / np.where(levels > 0, levels, np.inf)
        for each in np.flatnonzero(ratios > 1):
            step = last_step - len(losses) + 1 + int(places[each])
            self.largest = worse(
                self.largest, Spike(step, float(finite[each]), float(levels[each]))
            )


def worse(earlier: Spike | None, later: Spike, floor: float = 0.0) -> Spike:
    """In a blow-up the later jumps may be larger, but they are only effects of the first.

    A level counts as at least `floor`, since near zero a large ratio means little.
    """
    if earlier is None:
        return later
    first, second = (each.loss / max(each.level, floor) for each in (earlier, later))
    is_an_effect = first > FAR_ABOVE and later.level > FAR_ABOVE * earlier.level
    return later if second > first and not is_an_effect else earlier


def start_of_blow_up(last_step: int, losses: Sequence[float]) -> Spike | None:
    """None unless the last of these losses that is finite is far above most."""
    sizes = np.abs([*filter(math.isfinite, losses)])
    if not len(sizes) or sizes[-1] <= FAR_ABOVE**2 * np.median(sizes):
        return None
    (finder := SpikeFinder()).see(last_step, losses)
    return finder.largest


def level_far_below(loss: float, summaries: Sequence[float], spike: Spike | None) -> float | None:
    """The level that a summary's loss is far above, if any. `summaries` has the earlier ones'."""
    sizes = [abs(each) for each in summaries[-_RECENT_SUMMARIES:] if math.isfinite(each)]
    level = max(sizes, default=spike.level if spike else math.inf)
    factor = FAR_ABOVE if sizes else FAR_ABOVE**3  # The first few steps say little.
    # Near zero, one hard example is enough for a large ratio.
    is_noise = bool(summaries) and loss * FAR_ABOVE < abs(summaries[0])
    return level if loss > factor * level > 0 and not is_noise else None


def standing_out(values: Sequence[float]) -> set[int]:
    """The places of those that are not finite, or else of a few that are far above the rest."""
    if not all(map(math.isfinite, values)):
        return {place for place, value in enumerate(values) if not math.isfinite(value)}
    order = sorted(range(len(values)), key=lambda place: -values[place])
    for count in range(1, min(max(len(values) // 8, 1) + 1, len(values))):
        rest = max(abs(values[place]) for place in order[count:])
        if values[order[count - 1]] > _GAP * rest:
            return set(order[:count])
    return set()
