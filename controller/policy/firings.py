"""Lists the steps on which a cadence fires, as a sequence that may be a billion long."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import overload

from controller.policy.cadence import Cadence


@dataclasses.dataclass(frozen=True)
class Firings(Sequence[int]):
    """The steps on which `cadence` is due, after step `after` and up to and including `last`."""

    cadence: Cadence
    after: int
    last: int

    def __len__(self) -> int:
        return self.count_up_to(self.last)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        positions = range(len(self))  # Indexing it checks bounds and resolves negative indices.
        if isinstance(index, slice):
            return [self[position] for position in positions[index]]
        steps = range(self.after + 1, self.last + 1)
        return steps[bisect.bisect_right(steps, positions[index], key=self.count_up_to)]

    def count_up_to(self, step: int) -> int:
        """Returns how many firings there are up to and including `step`."""
        step = max(min(step, self.last), self.after)
        named = [at_step for at_step in self.cadence.at_steps if self.after < at_step <= step]
        period = self.cadence.every_steps
        if not period:
            return len(named)
        num_periodic = max(step, 0) // period - max(self.after, 0) // period
        num_only_named = sum(not Cadence(period).includes(at_step) for at_step in named)
        return num_periodic + num_only_named

    def first_from(self, step: int) -> int | None:
        """Returns the first firing at or after `step`, if there is one."""
        found = self.cadence.next_after(max(step - 1, self.after))
        return found if found is not None and found <= self.last else None

    def count_periods(self, period: int | Fraction, first: int, last: int) -> int:
        """Returns how many periods have a firing among the steps from `first` to `last`.

        A period runs from one multiple of `period` to just before the next.
        """
        named_periods = {step // period for step in self.cadence.at_steps if first <= step <= last}
        periodic = Firings(Cadence(self.cadence.every_steps), after=first - 1, last=last)
        if not periodic:
            return len(named_periods)

        def has_periodic_firing(number: int) -> bool:
            found = periodic.first_from(math.ceil(number * period))
            return found is not None and found // period == number

        num_spanned = periodic[-1] // period - periodic[0] // period + 1
        num_only_named = sum(not has_periodic_firing(number) for number in named_periods)
        return min(len(periodic), num_spanned) + num_only_named
