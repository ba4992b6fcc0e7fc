"""Decides from the recorded scores which evaluation is best, and when patience has run out."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from controller.errors import ConfigError
from controller.support import checks

DEFAULT_BEST_METRIC = "validation/loss"


@dataclasses.dataclass(frozen=True)
class Objective:
    """The metric by which one evaluation is better than another.

    Attributes:
      metric: Its name, as "<split>/<name>".
      mode: "min" or "max".
    """

    metric: str
    mode: str

    @classmethod
    def checked(cls, metric: object, mode: object, splits: Sequence[str]) -> "Objective | None":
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
        if mode is None:
            mode = "min"
        return cls(metric, checks.choice("Experiment.best_mode", mode, ("min", "max")))

    @property
    def split(self) -> str:
        return self.metric.partition("/")[0]

    def require_among(self, metrics: Collection[str]) -> None:
        """Raises a ConfigError unless the metric is one of those that evaluation reports."""
        if self.metric not in metrics:
            raise ConfigError(
                f"Experiment.best_metric is {self.metric!r}, but evaluation reports "
                f"{', '.join(sorted(metrics)) or 'nothing'}. Name one of those, or None.",
                setting="Experiment.best_metric",
            )

    def rank(self, steps: Iterable[int], scores: Mapping[int, float]) -> list[int]:
        """Returns those of `steps` with a finite score, best first. The earlier wins a tie."""
        scored = [step for step in steps if math.isfinite(scores.get(step, math.nan))]
        return sorted(scored, key=lambda step: (self._cost(scores[step]), step))

    def evaluations_without_gain(self, scores: Iterable[float], min_delta: float) -> int:
        """Counts the scores after the last that beat the best by more than `min_delta`."""
        waits = list(self._waits(scores, min_delta))
        return waits[-1] if waits else 0

    def count_plateaus(self, scores: Iterable[float], patience: int, min_delta: float) -> int:
        """Counts how often `patience` scores in a row had no gain, starting afresh each time."""
        waits = self._waits(scores, min_delta)
        return sum(waited > 0 and waited % patience == 0 for waited in waits)

    def _waits(self, scores: Iterable[float], min_delta: float) -> Iterator[int]:
        """Yields, after each score, how many scores there have been since the last gain."""
        best = math.inf
        waited = 0
        for score in scores:
            if math.isfinite(score) and self._cost(score) < best - min_delta:
                best = self._cost(score)
                waited = 0
            else:
                waited += 1
            yield waited

    def _cost(self, score: float) -> float:
        return score if self.mode == "min" else -score


@dataclasses.dataclass(frozen=True)
class Measure:
    """An objective and the evaluation data. Scores compete only if they have both in common."""

    objective: Objective
    data: str | None
