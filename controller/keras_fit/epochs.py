"""Works out where the epochs of a call of `controller.fit` begin and end, as Keras does.

An epoch has `steps_per_epoch` steps, unless the data ends first. What follows that end depends on
the Keras library and on the kind of data. Keras takes steps in *executions* of
`steps_per_execution`, and calls a callback's batch methods once for each.
"""

import dataclasses
import enum
import math
from collections.abc import Callable

from controller.policy.cadence import Cadence
from controller.policy.durations import OPEN_ENDED
from controller.policy.epochs import Epochs

# Keras 3 peeks at this many of a generator's batches, and gives them again once it has ended.
PEEKED_BATCHES = 2


class AfterTheEnd(enum.StrEnum):
    """What Keras does once the data has ended."""

    REPEAT = enum.auto()  # The next epoch begins another pass.
    REPEAT_PEEKED = enum.auto()  # Each further pass has only the batches that it peeked at.
    STOP = enum.auto()  # Training ends with the epoch that finds too few batches.


@dataclasses.dataclass(frozen=True)
class StepsFound(Cadence):
    """A cadence whose steps a function finds. Its other fields only describe it."""

    find_next: Callable[[int], int | None] = dataclasses.field(kw_only=True, compare=False)

    def next_after(self, step: int) -> int | None:
        return self.find_next(step)


@dataclasses.dataclass
class CallEpochs(Epochs):
    """The epochs of one call. Its fields are keys in the stored JSON.

    Attributes:
      steps: The length of an epoch that the data does not cut short.
      batches: The batches before the data first ends. It is None for data that has not been seen
        to end, and is set as soon as it does.
      hides_length: Whether Keras learns of the data's end only by trying one more execution.
      is_one_pass_each: Whether an epoch lasts until the data ends, having no `steps_per_epoch`.
    """

    steps: int
    steps_per_execution: int = 1
    batches: int | None = None
    after_the_end: AfterTheEnd = AfterTheEnd.REPEAT
    hides_length: bool = False
    is_one_pass_each: bool = False

    @property
    def is_open_ended(self) -> bool:
        """Whether only reading the data will tell when the first epoch ends."""
        return self.steps == OPEN_ENDED

    @property
    def limit(self) -> float:
        """The number of the first epoch that never begins, however many are asked for."""
        if self.batches is None or self.after_the_end != AfterTheEnd.STOP:
            return math.inf
        return self.first + self._count_epochs_over(self.batches)

    def start_of(self, epoch: int) -> int:
        number = epoch - self.first
        if self.batches is None:
            return self.first_step + number * self.steps
        in_first_pass = self._count_epochs_over(self.batches)
        later = self._later_batches
        if number < in_first_pass or not later:
            return self.first_step + min(number * self.steps, self.batches)
        passes, within = divmod(number - in_first_pass, self._count_epochs_over(later))
        return self.first_step + self.batches + passes * later + min(within * self.steps, later)

    def after(self, step: int) -> int:
        taken = step - self.first_step
        if self.batches is None or taken < self.batches:
            return self.first + taken // self.steps
        next_pass = self.first + self._count_epochs_over(self.batches)
        later = self._later_batches
        if not later:
            return next_pass
        passes, within = divmod(taken - self.batches, later)
        return next_pass + passes * self._count_epochs_over(later) + within // self.steps

    def length_of(self, epoch: int) -> int:
        """Returns the steps in an epoch. That is 0 if it only finds that the data has ended."""
        return self.start_of(epoch + 1) - self.start_of(epoch)

    def runs_out_in(self, epoch: int) -> bool:
        """Returns whether Keras begins an execution in this epoch for which there is no batch."""
        length = self.length_of(epoch)
        if self.after_the_end == AfterTheEnd.STOP:
            return length < self.steps
        if self.is_one_pass_each:
            return self.hides_length
        return self.hides_length and self.round_up(length) < self.steps

    def round_up(self, steps: int) -> int:
        """Returns the steps that as many whole executions would have."""
        return math.ceil(steps / self.steps_per_execution) * self.steps_per_execution

    def end_of_execution(self, step: int) -> int:
        """Returns the last step of the execution that the step after `step` belongs to."""
        epoch = self.after(step)
        start = self.start_of(epoch)
        return min(start + self.round_up(step + 1 - start), self.start_of(epoch + 1))

    def cadence(self, every: int | list[int] = 1) -> Cadence:
        def find_next(step: int) -> int | None:
            begun = self.after(max(step, self.first_step)) + 1
            if isinstance(every, list):
                due = min((count for count in every if count >= begun), default=None)
            else:
                due = math.ceil(begun / every) * every
            if due is None or self.start_of(due) <= step:
                return None
            return self.start_of(due)

        described = super().cadence(every)
        return StepsFound(described.every_steps, at_steps=described.at_steps, find_next=find_next)

    def is_like(self, other: "CallEpochs") -> bool:
        """Returns whether both have epochs of the same lengths, for all that either knows."""
        are_both_known = self.batches is not None and other.batches is not None
        return self.steps == other.steps and (self.batches == other.batches or not are_both_known)

    @property
    def _later_batches(self) -> int:
        """The batches in each pass after the first."""
        assert self.batches
        if self.after_the_end == AfterTheEnd.REPEAT_PEEKED:
            return min(self.batches, PEEKED_BATCHES)
        return self.batches if self.after_the_end == AfterTheEnd.REPEAT else 0

    def _count_epochs_over(self, batches: int) -> int:
        """Returns how many epochs one pass lasts, with any last one that has no step."""
        if self.after_the_end == AfterTheEnd.STOP:
            return batches // min(self.steps, batches if self.is_one_pass_each else self.steps) + 1
        if self.is_one_pass_each:
            return 1
        tried = self.round_up(batches) + self.hides_length * self.steps_per_execution
        return math.ceil(tried / self.steps)
