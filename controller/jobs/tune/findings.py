"""What the trials send back from their processes."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outline:
    """The settings of the Experiment as the user has it.

    Attributes:
      has_own_schedule: Whether `Solver.learning_policy` is a schedule, and not a name.
    """

    batch_size: int
    replicas: int
    accumulation_steps: int
    precision: str
    base_learning_rate: float
    has_own_schedule: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pace:
    """How quickly a trial trained, and whether XLA had compiled its step."""

    steps_per_sec: float
    uses_xla: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class RateCurve:
    """The learning rate and the loss of each step of a range test.

    Attributes:
      follows_solver: Whether the optimizer takes its rate from the Solver.
    """

    rates: Sequence[float]
    losses: Sequence[float]
    follows_solver: bool
