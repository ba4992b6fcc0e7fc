"""How far a launch has come."""

import dataclasses
from collections.abc import Mapping

from controller.checkpoints import nests
from controller.records import journal
from controller.records.checkpoint_state import CheckpointState


@dataclasses.dataclass
class Progress:
    """Only the loop changes it, and replaces each value whole, so any thread may read it.

    Attributes:
      averages: Of training, over the steps that the next or latest summary covers.
      scores: The latest evaluation's, as `<split>/<name>`.
      evaluation_due: Whether an evaluation fell due on this step.
      evaluation_reported: Whether hooks have been told of this step's evaluation.
      rate_multiplier: The one that hooks have set.
    """

    step: int
    train_steps: int
    averages: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    evaluation_due: bool = False
    evaluation_reported: bool = False
    status: str = journal.RUNNING
    stop_reason: str | None = None
    rate_multiplier: float = 1.0

    @property
    def is_ending(self) -> bool:
        return self.step >= self.train_steps or self.stop_reason is not None

    def advance(self, step: int, averages: Mapping[str, float]) -> None:
        self.step, self.averages = step, averages
        self.evaluation_due = self.evaluation_reported = False

    def as_state(self) -> CheckpointState:
        """Returns a checkpoint's state, with only the loop's own part filled in."""
        return CheckpointState(
            metrics=nests.encode(self.averages, "metrics"),
            evaluation_due=self.evaluation_due,
            evaluation_reported=self.evaluation_reported,
            rate_multiplier=self.rate_multiplier,
        )

    def restore(self, saved: CheckpointState) -> None:
        self.averages = nests.decode(saved.metrics)
        self.evaluation_due = saved.evaluation_due
        self.evaluation_reported = saved.evaluation_reported
        self.rate_multiplier = saved.rate_multiplier
