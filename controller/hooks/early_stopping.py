"""Ends a run that no longer improves."""

import gin

from controller.hooks.base import BuiltinHook, Stage, State
from controller.support import checks


@gin.configurable
class EarlyStoppingHook(BuiltinHook):
    """Judges from the recorded evaluations, so patience survives a restart.

    Args:
      patience: Stop after this many evaluations in a row without a gain. None never stops.
      min_delta: A gain is an improvement of `Experiment.best_metric` by more than this.
    """

    stage = Stage.EARLY_STOPPING

    def __init__(self, *, patience: int | None = None, min_delta: float = 0.0) -> None:
        self.patience = checks.optional_integer(
            "EarlyStoppingHook.patience", patience, hint="To never stop early, write None."
        )
        self._min_delta = checks.number("EarlyStoppingHook.min_delta", min_delta)

    def on_start(self, state: State) -> None:
        self._judged_revision = -1

    def at_boundary(self, due: bool) -> None:
        scores = self.run.scores
        if self.patience is None or scores.objective is None:
            return
        self.run.refresh_scores()
        if scores.revision == self._judged_revision:
            return
        self._judged_revision = scores.revision
        waited = scores.objective.evaluations_without_gain(scores.history.values(), self._min_delta)
        if waited >= self.patience:
            self.run.request_stop(
                f"{scores.objective.metric} has not improved in {waited} evaluations "
                f"(EarlyStoppingHook.patience = {self.patience})"
            )

    def stop_settings(self) -> str:
        return f"{self.patience} {self._min_delta} {self.run.scores.objective}"
