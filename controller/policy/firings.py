"""The steps on which a cadence fires, as a sequence that may be a billion long."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from controller.policy.cadence import Cadence


@dataclasses.dataclass(frozen=True)
class Firings(Sequence[int]):
    """Those after `after`, up to and including `last`."""

    cadence: Cadence
    after: int
    last: int

    def __len__(self) -> int:
        return self.count_up_to(self.last)

    def __getitem__(self, place: Any) -> Any:
        places = range(len(self))[place]
        if isinstance(places, range):
            return [self[each] for each in places]
        steps = range(self.after + 1, self.last + 1)
        return steps[bisect.bisect_right(steps, places, key=self.count_up_to)]

    def count_up_to(self, step: int) -> int:
        step, every = max(min(step, self.last), self.after), self.cadence.every_steps
        named = [each for each in self.cadence.at_steps if self.after < each <= step]
        if not every:
            return len(named)
        periodic = max(step, 0) // every - max(self.after, 0) // every
        return periodic + sum(not Cadence(every).includes(each) for each in named)

    def first_from(self, step: int) -> int | None:
        found = self.cadence.next_after(max(step - 1, self.after))
        return found if found is not None and found <= self.last else None

    def count_periods(self, period: int | Fraction, first: int, last: int) -> int:
        """How many multiples of `period` have a firing in [first, last] before the next one."""
        named = {step // period for step in self.cadence.at_steps if first <= step <= last}
        regular = Firings(Cadence(self.cadence.every_steps), first - 1, last)
        if not regular:
            return len(named)

        def has_regular(number: int) -> bool:
            found = regular.first_from(math.ceil(number * period))
            return found is not None and found // period == number

        spanned = regular[-1] // period - regular[0] // period + 1
        return min(len(regular), spanned) + sum(not has_regular(each) for each in named)
