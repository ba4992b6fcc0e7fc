"""How far a launch has come."""

import dataclasses

from controller.checkpoints import nests
from controller.records import journal
from controller.records.checkpoint_state import CheckpointState
from controller.types import MetricValues


@dataclasses.dataclass
class Progress:
    """The step that a launch has reached, and what is known at that step.

    Only the loop changes it, and replaces each value whole, so any thread may read it.

    Attributes:
      averages: The training metrics, over the steps that the next or latest summary covers.
      scores: The latest evaluation's scores, as `<split>/<name>`.
      evaluation_due: Whether an evaluation fell due on this step.
      evaluation_reported: Whether hooks have been told of this step's evaluation.
      rate_multiplier: The factor on the learning rate that hooks have set.
    """

    step: int
    train_steps: int
    averages: MetricValues = dataclasses.field(default_factory=dict)
    scores: MetricValues = dataclasses.field(default_factory=dict)
    evaluation_due: bool = False
    evaluation_reported: bool = False
    status: str = journal.RUNNING
    stop_reason: str | None = None
    rate_multiplier: float = 1.0

    @property
    def is_ending(self) -> bool:
        return self.step >= self.train_steps or self.stop_reason is not None

    def advance(self, step: int, averages: MetricValues) -> None:
        """Moves on to the step at which an inner loop has ended."""
        self.step = step
        self.averages = averages
        self.evaluation_due = False
        self.evaluation_reported = False

    def as_state(self) -> CheckpointState:
        """Returns a checkpoint's state, with only the loop's own part filled in."""
        return CheckpointState(
            metrics=nests.encode(self.averages, "metrics"),
            evaluation_due=self.evaluation_due,
            evaluation_reported=self.evaluation_reported,
            rate_multiplier=self.rate_multiplier,
        )

    def restore(self, saved: CheckpointState) -> None:
        """Takes up what `as_state` saved."""
        self.averages = nests.decode(saved.metrics)
        self.evaluation_due = saved.evaluation_due
        self.evaluation_reported = saved.evaluation_reported
        self.rate_multiplier = saved.rate_multiplier
