"""Which evaluation is best, and when patience has run out: functions of the recorded scores."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from controller.errors import ConfigError
from controller.support import checks

DEFAULT_BEST_METRIC = "validation/loss"


@dataclasses.dataclass(frozen=True)
class Objective:
    metric: str  # "<split>/<name>"
    mode: str  # "min" or "max"

    @classmethod
    def checked(cls, metric: Any, mode: Any, splits: Sequence[str]) -> "Objective | None":
        """Builds the objective from the user's settings. None means that nothing is best."""
        if metric is None or (metric == DEFAULT_BEST_METRIC and not splits):
            return None
        metric = checks.text("Experiment.best_metric", metric)
        if metric == DEFAULT_BEST_METRIC and "validation" not in splits:
            metric = f"{splits[0]}/loss"
        if mode is None and not metric.endswith("loss"):
            raise ConfigError(
                f"Set Experiment.best_mode to 'max' or 'min': is a higher {metric!r} better?",
                setting="Experiment.best_metric",
            )
        mode = checks.choice(
            "Experiment.best_mode", "min" if mode is None else mode, ("min", "max")
        )
        return cls(metric, mode)

    @property
    def split(self) -> str:
        return self.metric.partition("/")[0]

    def require_among(self, metrics: Collection[str]) -> None:
        if self.metric not in metrics:
            raise ConfigError(
                f"Experiment.best_metric is {self.metric!r}, but evaluation reports "
                f"{', '.join(sorted(metrics)) or 'nothing'}. Name one of those, or None.",
                setting="Experiment.best_metric",
            )

    def rank(self, steps: Iterable[int], scores: Mapping[int, float]) -> list[int]:
        """Those of `steps` with a finite score, best first. The earlier step wins a tie."""
        scored = [step for step in steps if math.isfinite(scores.get(step, math.nan))]
        return sorted(scored, key=lambda step: (self._cost(scores[step]), step))

    def evaluations_without_gain(self, scores: Iterable[float], min_delta: float) -> int:
        """How many scores came after the last that beat the best by more than `min_delta`."""
        return [0, *self._waits(scores, min_delta)][-1]

    def count_plateaus(self, scores: Iterable[float], patience: int, min_delta: float) -> int:
        """How often `patience` scores in a row had no gain. The count starts again each time."""
        return sum(bool(n) and n % patience == 0 for n in self._waits(scores, min_delta))

    def _waits(self, scores: Iterable[float], min_delta: float) -> Iterator[int]:
        best, waited = math.inf, 0
        for score in scores:
            if math.isfinite(score) and self._cost(score) < best - min_delta:
                best, waited = self._cost(score), 0
            else:
                waited += 1
            yield waited

    def _cost(self, score: float) -> float:
        return score if self.mode == "min" else -score


@dataclasses.dataclass(frozen=True)
class Measure:
    """Scores compete only if they are by one objective, on the same evaluation data."""

    objective: Objective
    data: str | None
