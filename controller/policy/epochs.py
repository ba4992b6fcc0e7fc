"""Maps Keras's epochs to steps."""

import dataclasses
import math
from fractions import Fraction

from controller.policy.cadence import Cadence


@dataclasses.dataclass
class Epochs:
    """A series of epochs of one length, which count from 0.

    Attributes:
      steps: The length of each epoch.
      first_step: The number of steps after which the series begins.
      first: The number of its first epoch.
    """

    steps: int | Fraction
    first_step: int = 0
    first: int = 0

    def after(self, step: int) -> int:
        """Returns the epoch that the step after `step` belongs to."""
        return self.first + (step - self.first_step) // self.steps

    def begun_by(self, step: int) -> int:
        """Returns how many epochs have had a step, once `step` steps have been taken."""
        return self.after(step - 1) + 1

    def start_of(self, epoch: int) -> int:
        """Returns the number of steps after which `epoch` begins."""
        return self.first_step + math.ceil((epoch - self.first) * self.steps)

    def cadence(self, every: int | list[int] = 1) -> Cadence:
        """Returns a cadence that is due as epochs end.

        Args:
          every: A period in epochs, or a list of epochs counted from 1, as in `validation_freq`.
        """
        if isinstance(every, list):
            ends = (self.start_of(epoch) for epoch in sorted(every) if epoch > self.first)
            return Cadence(at_steps=tuple(ends))
        last_multiple = self.first - self.first % every
        return Cadence(every_steps=self.steps * every, start=self.start_of(last_multiple))
