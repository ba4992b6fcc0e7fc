"""Keeps a trainer's rate multiplier at what hooks have set, times what plateaus call for."""

import logging
from collections.abc import Callable

from controller.loop.progress import Progress
from controller.loop.saver import Saver
from controller.records.directory import RunDirectory
from controller.runners.base import Trainer
from controller.support import checks

_log = logging.getLogger("epicycle")


class Rate:
    def __init__(
        self,
        trainer: Trainer,
        run: RunDirectory,
        progress: Progress,
        saver: Saver,
        after_plateaus: Callable[..., float] | None,
    ) -> None:
        self._trainer, self._run, self._progress, self._saver = trainer, run, progress, saver
        self._after_plateaus, self._of_plateaus, self._revision = after_plateaus, 1.0, -1

    def set_multiplier(self, multiplier: float) -> None:
        progress = self._progress
        multiplier = checks.number("The rate multiplier", float(multiplier))
        if multiplier != progress.rate_multiplier:
            self._trainer.set_rate_multiplier(multiplier * self._of_plateaus)
            progress.rate_multiplier = multiplier
            if self._saver.saved_step == progress.step:  # As in on_evaluation.
                self._run.record_late_multiplier(progress.step, multiplier)

    def follow_scores(self) -> None:
        scores, before = self._run.scores, self._of_plateaus
        if self._after_plateaus:
            self._run.refresh_scores()
        if self._after_plateaus and scores.objective and scores.revision != self._revision:
            self._revision = scores.revision
            began_at = self._trainer.model_began_at  # The plateaus of other models do not count.
            histories = (
                [score for step, score in each.items() if step > began_at or not began_at]
                for each in scores.histories()
            )
            self._of_plateaus = self._after_plateaus(scores.objective, *histories)
            if self._of_plateaus < before and not self._progress.is_ending:
                _log.info(
                    "From step %s the learning rate is %g times the schedule's, for the "
                    "plateaus of %s.",
                    *(f"{self._progress.step:,}", self._of_plateaus, scores.objective.metric),
                )
        self._trainer.set_rate_multiplier(self._progress.rate_multiplier * self._of_plateaus)
