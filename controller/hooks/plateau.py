"""Lowers the learning rate of a run that no longer improves."""

from collections.abc import Iterable

import gin

from controller.hooks.base import Hook
from controller.policy.objective import Objective
from controller.support import checks


@gin.configurable
class PlateauHook(Hook):
    """Lowers the learning rate each time that `Experiment.best_metric` stops improving.

    It judges from the recorded evaluations, so a restart changes nothing.

    Args:
      patience: Lower the rate after this many evaluations in a row without a gain. None never does.
      factor: What the rate is multiplied by each time, on top of any schedule.
      min_delta: A gain is an improvement of `Experiment.best_metric` by more than this.
      min_multiplier: The least that all the factors together come to.
    """

    def __init__(
        self,
        *,
        patience: int | None = None,
        factor: float = 0.5,
        min_delta: float = 0.0,
        min_multiplier: float = 0.0,
    ) -> None:
        self.patience = checks.optional_integer(
            "PlateauHook.patience", patience, hint="It counts evaluations. For never, write None."
        )
        self.factor = checks.number("PlateauHook.factor", factor, positive=True)
        if self.factor >= 1:
            raise checks.reject("PlateauHook.factor", factor, "less than 1")
        self.min_delta = checks.number("PlateauHook.min_delta", min_delta)
        self.min_multiplier = checks.number("PlateauHook.min_multiplier", min_multiplier, at_most=1)

    def multiplier(self, objective: Objective, *histories: Iterable[float]) -> float:
        """Returns what the learning rate is multiplied by after all the plateaus so far.

        Each history holds the scores on one set of data. Scores on other data do not compete, but
        the plateaus that they showed still count.
        """
        if self.patience is None:
            return 1.0
        plateaus = sum(
            objective.count_plateaus(scores, self.patience, self.min_delta) for scores in histories
        )
        return max(self.factor**plateaus, self.min_multiplier)
