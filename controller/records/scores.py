"""The recorded evaluations that count towards best and patience."""

from collections.abc import Iterable, Mapping

from controller.policy.objective import Objective
from controller.records.journal import Journal
from controller.records.metrics import metrics_path, read_rows
from controller.support import files


class Scores:
    def __init__(self, directory: str, journal: Journal, objective: Objective | None) -> None:
        self.objective = objective
        self._journal = journal
        self._paths = {split: metrics_path(directory, split) for split in journal.eval_splits}
        self._versions: list[object] | None = None
        self._by_split: dict[str, dict[int, Mapping[str, float]]] = {}
        self.history: dict[int, float] = {}  # The objective's value by step, in order.
        self.revision = 0  # Changes whenever the scores do.
        self.refresh()

    def refresh(self) -> None:
        """Picks up what another process has recorded."""
        versions: list[object] = [files.version(path) for path in self._paths.values()]
        if versions == self._versions:
            return
        self._versions = versions
        self._by_split = {split: {} for split in self._paths}
        self.history = {}
        self.revision += 1
        for split, path in self._paths.items():
            for row in read_rows(path):
                if self._journal.still_stands(row.step, row.launch):
                    self.add(split, row.step, row.metrics)

    def add(self, split: str, step: int, metrics: Mapping[str, float]) -> None:
        self._by_split[split][step] = metrics
        self.revision += 1
        if self.objective:
            wanted_split, _, name = self.objective.metric.partition("/")
            if split == wanted_split and name in metrics:
                self.history[step] = metrics[name]

    def at(self, step: int) -> dict[str, float]:
        """Every metric recorded for `step`, named `<split>/<name>`."""
        return {
            f"{split}/{name}": value
            for split, rows in self._by_split.items()
            for name, value in rows.get(step, {}).items()
        }

    def latest(self) -> dict[str, float]:
        """The objective comes first, since a progress line has room for only a few."""
        metrics = self.at(self._reached())
        chosen = self.objective.metric if self.objective else None
        return dict(sorted(metrics.items(), key=lambda item: item[0] != chosen))

    def missing_splits(self, step: int) -> list[str]:
        return [split for split, rows in self._by_split.items() if step not in rows]

    def unevaluated(self, steps: Iterable[int]) -> list[int]:
        """Those of `steps` that an evaluator, which never goes back, has yet to reach."""
        reached = self._reached()
        return sorted(step for step in steps if step > reached)

    def rank(self, steps: Iterable[int]) -> list[int]:
        return self.objective.rank(steps, self.history) if self.objective else []

    def _reached(self) -> int:
        """The last step that every split has a score for."""
        return min((next(reversed(rows), -1) for rows in self._by_split.values()), default=-1)
