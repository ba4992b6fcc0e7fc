"""On which steps Keras's epochs begin."""

import dataclasses
import math
from fractions import Fraction

from controller.policy.cadence import Cadence


@dataclasses.dataclass(frozen=True)
class Epochs:
    """They count from 0. Epoch `first` begins after `first_step` steps, and each takes `steps`."""

    steps: int | Fraction
    first_step: int = 0
    first: int = 0

    def after(self, step: int) -> int:
        """The epoch that the next step belongs to."""
        return self.first + (step - self.first_step) // self.steps

    def begun_by(self, step: int) -> int:
        return self.after(step - 1) + 1

    def start_of(self, epoch: int) -> int:
        return self.first_step + math.ceil((epoch - self.first) * self.steps)

    def cadence(self, every: int | list[int] = 1) -> Cadence:
        """At the ends of these epochs, counted from 1, as `validation_freq` names them."""
        if isinstance(every, list):
            return Cadence(
                at_steps=tuple(self.start_of(n) for n in sorted(every) if n > self.first)
            )
        return Cadence(self.steps * every, start=self.start_of(self.first - self.first % every))
