"""Keeps a trainer's rate multiplier at what hooks have set, times what plateaus call for."""

import logging

from controller.hooks.plateau import PlateauHook
from controller.loop.progress import Progress
from controller.loop.saver import Saver
from controller.records.directory import RunDirectory
from controller.runners.base import Trainer
from controller.support import checks

_log = logging.getLogger("epicycle")


class RateAdjuster:
    """Sets the trainer's rate multiplier, which is the product of two.

    Hooks set one of them, and `progress` holds it. The other follows from the recorded scores.

    Args:
      plateau: The rule that lowers the rate, if it has any patience.
    """

    def __init__(
        self,
        *,
        trainer: Trainer,
        run: RunDirectory,
        progress: Progress,
        saver: Saver,
        plateau: PlateauHook,
    ) -> None:
        self._trainer = trainer
        self._run = run
        self._progress = progress
        self._saver = saver
        self._plateau = plateau if plateau.patience else None
        self._plateau_multiplier = 1.0
        self._judged_revision = -1  # The revision of the scores that it was worked out from.

    def set_multiplier(self, multiplier: float) -> None:
        """Sets the hooks' multiplier. They call this as `State.set_rate_multiplier`."""
        progress = self._progress
        multiplier = checks.number("The rate multiplier", float(multiplier))
        if multiplier == progress.rate_multiplier:
            return
        self._trainer.set_rate_multiplier(multiplier * self._plateau_multiplier)
        progress.rate_multiplier = multiplier
        # A call from on_evaluation, for one, comes too late for this step's checkpoint.
        if self._saver.saved_step == progress.step:
            self._run.record_late_multiplier(progress.step, multiplier)

    def follow_scores(self) -> None:
        """Brings the trainer's multiplier up to date with the scores."""
        if self._plateau is not None:
            self._judge_plateaus(self._plateau)
        self._trainer.set_rate_multiplier(self._progress.rate_multiplier * self._plateau_multiplier)

    def _judge_plateaus(self, plateau: PlateauHook) -> None:
        scores = self._run.scores
        self._run.refresh_scores()
        if not scores.objective or scores.revision == self._judged_revision:
            return
        self._judged_revision = scores.revision
        began_at = self._trainer.model_began_at  # The plateaus of other models do not count.
        histories = [
            [score for step, score in history.items() if step > began_at or not began_at]
            for history in scores.histories()
        ]
        before = self._plateau_multiplier
        self._plateau_multiplier = plateau.multiplier(scores.objective, *histories)
        if self._plateau_multiplier < before and not self._progress.is_ending:
            _log.info(
                "From step %s the learning rate is %g times the schedule's, for the "
                "plateaus of %s.",
                f"{self._progress.step:,}",
                self._plateau_multiplier,
                scores.objective.metric,
            )
