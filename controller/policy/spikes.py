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
    """`largest` is among the steps that it has seen since that was last cleared."""

    def __init__(self, earlier: Sequence[float] = (), largest: Spike | None = None) -> None:
        self._recent, self.largest = np.abs([*filter(math.isfinite, earlier)]), largest

    def see(self, last_step: int, losses: Sequence[float]) -> None:
        """Takes the losses of consecutive steps."""
        places = np.flatnonzero(np.isfinite(losses))
        finite = np.asarray(losses)[places]
        sizes = np.concatenate([np.zeros(_RECENT_STEPS), self._recent, np.abs(finite)])
        self._recent = sizes[-_RECENT_STEPS:]
        windows = np.lib.stride_tricks.sliding_window_view(sizes, _RECENT_STEPS)
        levels = windows[-len(finite) - 1 : -1].max(axis=1)
        ratios = finite / np.where(levels > 0, levels, np.inf)
        if len(ratios) and ratios.max() > (self.largest.ratio if self.largest else 0):
            top = ratios.argmax()
            step = last_step - len(losses) + 1 + int(places[top])
            self.largest = Spike(step, float(finite[top]), float(levels[top]))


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
