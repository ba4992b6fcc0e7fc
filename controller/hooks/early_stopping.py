"""Ends a run that no longer improves."""

import gin

from controller.hooks.base import Hook
from controller.support import checks


@gin.configurable
class EarlyStoppingHook(Hook):
    """Stops the run once `Experiment.best_metric` no longer improves.

    It judges from the recorded evaluations, so patience survives a restart.

    Args:
      patience: Stop after this many evaluations in a row without a gain. None never stops.
      min_delta: A gain is an improvement of `Experiment.best_metric` by more than this.
    """

    def __init__(self, *, patience: int | None = None, min_delta: float = 0.0) -> None:
        self.patience = checks.optional_integer(
            "EarlyStoppingHook.patience",
            patience,
            hint="It counts evaluations. To never stop early, write None.",
        )
        self.min_delta = checks.number("EarlyStoppingHook.min_delta", min_delta)
