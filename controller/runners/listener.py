"""The interface through which something follows training more closely than a hook can."""

from collections.abc import Callable

from controller.checkpoints.manifest import Checkpoint
from controller.runners.base import Trainer
from controller.types import MetricValues, Model


class LoopListener:
    """Is told of each inner loop, each epoch and each evaluation. This one takes no notice.

    Keras callbacks are called by a subclass, so neither the loop nor the evaluator knows of them.

    Attributes:
      watches_batches: Whether it needs each batch of an evaluation, which makes that slower.
    """

    watches_batches = False

    def require_usable(self, model: Model | None, workers: int) -> None:
        """Raises if it cannot follow this model on that many workers."""

    def begin_training(self, trainer: Trainer) -> None:
        """Called once a launch, after the hooks' `on_start`."""

    def own_checkpoint(self, trainer: Trainer) -> Callable[[], Checkpoint] | None:
        """Returns what writes a checkpoint of its own, if it keeps one of the state as it is now.

        It is asked after `begin_training`. The write goes on beside the first steps.
        """
        return None

    def before_steps(self, step: int) -> None:
        """Called before each inner loop."""

    def keeps_averages(self, step: int, *, is_summary_pending: bool) -> bool:
        """Returns whether the loop that begins at `step` adds to the averages so far."""
        return is_summary_pending

    def after_steps(self, step: int, trainer: Trainer) -> None:
        """Called after each inner loop that took a step."""

    def last_step(self, planned: int) -> int:
        """Returns the step at which the run completes, which the end of the data may have moved."""
        return planned

    def is_epoch_over(self, step: int, *, is_ending: bool) -> bool:
        """Returns whether `end_epoch` is due."""
        return False

    def has_seen_evaluation(self, step: int) -> bool:
        """Returns False if it missed this step's evaluation, which is then repeated for it."""
        return True

    def end_epoch(self, trainer: Trainer, scores: MetricValues) -> None:
        """Called after an epoch's checkpoint and evaluation."""

    def end_training(self, trainer: Trainer) -> None:
        """Called when the run ends. An interrupted run has not ended."""

    def lets_evaluation_last(self, step: int) -> bool:
        """Returns whether what an evaluation does to seeds and recurrent states is kept."""
        return False

    def before_evaluation(self) -> None:
        """Called before each split is scored."""

    def before_test_batch(self, number: int) -> None:
        """Called before each batch, if the split is scored batch by batch."""

    def after_test_batch(self, number: int, logs: MetricValues) -> None:
        """Called after each batch, if it `watches_batches`."""

    def ends_evaluation(self) -> bool:
        """Returns whether the batch that it was just shown is to be the split's last."""
        return False

    def after_evaluation(self, step: int, metrics: MetricValues) -> None:
        """Called after each split has been scored."""
