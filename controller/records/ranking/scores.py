"""The recorded evaluations that count towards best and patience."""

import collections
import os
from collections.abc import Iterable, Mapping

from controller.policy.objective import Measure, Objective
from controller.policy.retention import Retention
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import Row, Scoring, metrics_path
from controller.records.ranking import best, claim
from controller.records.ranking.best import Best
from controller.records.ranking.measures import MeasureNames
from controller.support import files


class Scores:
    """A run's scores under each measure that it has had, read from its logs and best.json.

    The current measure is `objective`, with the data and the code of its latest score.

    Args:
      within: The steps whose scores count, if not all do.

    Attributes:
      revision: Changes whenever the scores do.
      listed: What best.json holds.
    """

    def __init__(
        self,
        directory: str,
        journal: Journal,
        objective: Objective | None,
        within: range | None = None,
    ) -> None:
        self.objective = objective
        self.revision = 0
        self.listed = best.read(directory)
        self._directory = directory
        self._journal = journal
        self._within = within
        objectives = [objective, journal.objective, *journal.earlier_objectives]
        objectives += [entry.measure.objective for entry in self.listed]
        self._objectives = list(filter(None, dict.fromkeys(objectives)))
        self._splits = {*journal.eval_splits, *(known.split for known in self._objectives)}

        # `refresh` fills these in.
        self._file_versions: list[object] | None = None
        self._rows: dict[str, dict[int, Row]] = {}  # By split and step.
        self._scores: dict[Measure, dict[int, float]] = {}  # By measure and step.
        self._latest_data: dict[Objective, str | None] = {}
        self._names: dict[str, MeasureNames] = {}  # By split.
        self.refresh()

    def refresh(self) -> None:
        """Picks up what another process has recorded."""
        versions: list[object] = [
            files.version(metrics_path(self._directory, split)) for split in self._splits
        ]
        if versions == self._file_versions:
            return
        self._file_versions = versions
        self._rows = {split: {} for split in self._splits}
        self._scores = collections.defaultdict(dict)
        self._latest_data = {}
        self._names = {split: MeasureNames() for split in self._splits}
        self.revision += 1
        for split, entry in self._read_in_order():
            if self._within is not None and entry.step not in self._within:
                continue
            if isinstance(entry, Row):
                self.add(split, entry)
            elif entry.score is not None:
                self._note(entry.measure, entry.step, entry.score)

    def add(self, split: str, row: Row) -> None:
        """Takes in an evaluation that has been recorded."""
        self._rows[split][row.step] = row
        self.revision += 1
        data = self._names[split].note(row.data, row.scoring)
        for objective in self._objectives:
            name = objective.metric.partition("/")[2]
            if split == objective.split and name in row.metrics:
                self._note(Measure(objective, data), row.step, row.metrics[name])

    @property
    def history(self) -> Mapping[int, float]:
        """The current measure's values by step, in order."""
        return self._scores.get(self._measure, {}) if self._measure else {}

    def histories(self) -> list[Mapping[int, float]]:
        """Returns the objective's history for each version of the evaluation data and code."""
        return [
            scores
            for measure, scores in self._scores.items()
            if measure.objective == self.objective
        ]

    def would_compete(self, data: str | None, scoring: Scoring | None) -> bool:
        """Returns whether such an evaluation would compete with those in `history`."""
        if self.objective is None:
            return False
        name = self._names[self.objective.split].name_for(data, scoring)
        latest = self._latest_data.get(self.objective)
        return name is None or latest is None or name == latest

    def latest_row(self) -> Row | None:
        """Returns the last evaluation of the objective's split."""
        rows = self._rows[self.objective.split] if self.objective else {}
        return next(reversed(rows.values()), None)

    def at(self, step: int) -> dict[str, float]:
        """Returns every metric recorded for `step`, named `<split>/<name>`."""
        metrics = {
            entry.metric: entry.score
            for entry in self.listed
            if entry.step == step and entry.score is not None
        }
        for split in dict.fromkeys([*self._journal.eval_splits, *sorted(self._splits)]):
            if row := self._rows[split].get(step):
                metrics |= {f"{split}/{name}": value for name, value in row.metrics.items()}
        return metrics

    def latest(self) -> dict[str, float]:
        """Returns the metrics of the last step that every split has a score for.

        The objective comes first, since a progress line has room for only a few.
        """
        metrics = self.at(self._last_scored_step())
        chosen = self.objective.metric if self.objective else None
        return dict(sorted(metrics.items(), key=lambda item: item[0] != chosen))

    def missing_splits(self, step: int) -> list[str]:
        """Returns the evaluation splits that have no score for `step`."""
        return [split for split in self._journal.eval_splits if step not in self._rows[split]]

    def unevaluated(self, steps: Iterable[int]) -> list[int]:
        """Returns those of `steps` that an evaluator, which never goes back, has yet to reach."""
        reached = self._last_scored_step()
        return sorted(step for step in steps if step > reached)

    def rank(self, steps: Iterable[int]) -> list[int]:
        """Returns those of `steps` that have a score by the current measure, best first."""
        return self.objective.rank(steps, self.history) if self.objective else []

    def reasons(
        self, retention: Retention, times: Mapping[int, float], unevaluated: Iterable[int] = ()
    ) -> dict[int, list[str]]:
        """Returns why each checkpoint stays. `times` has when each was saved, by its step."""
        once_best: dict[str, list[int]] = collections.defaultdict(list)
        for measure, scores in self._scores.items():
            if measure != self._measure:
                ranked = measure.objective.rank(times, scores)
                once_best[self._why_once_best(measure.objective)] += ranked[: retention.keep_best]
        if retention.keep_best:
            once_best["may be best: scores lost"] = self.maybe_best(times)
        return retention.reasons(times, self.rank(times), list(unevaluated), once_best)

    def maybe_best(self, steps: Iterable[int]) -> list[int]:
        """Returns those of `steps` that were there when every record of their scores was lost."""
        steps = sorted(steps)
        objective = self._journal.objective
        if objective and not self.listed and not self._rows[objective.split]:
            return steps if self._had_scores(objective.split, steps) else []
        unknown = {entry.step for entry in self.listed if entry.score is None}
        return [step for step in steps if step in unknown and step not in self.history]

    def list_best(self, launches: Mapping[int, int], keep_best: int) -> list[Best]:
        """Sets `listed` to what best.json should hold, and returns that.

        Args:
          launches: The launch that saved each checkpoint, by its step.
        """

        def entry(step: int, measure: Measure, score: float | None) -> Best:
            return Best(
                step=step,
                launch=launches[step],
                metric=measure.objective.metric,
                mode=measure.objective.mode,
                data=measure.data,
                score=score,
            )

        listed = []
        for measure, scores in self._scores.items():
            for step in measure.objective.rank(launches, scores)[:keep_best]:
                listed.append(entry(step, measure, scores[step]))
        if keep_best:
            for step in self.maybe_best(launches):
                listed.append(entry(step, Measure(self._objectives[0], None), score=None))
        self.listed = listed
        return listed

    def _read_in_order(self) -> list[tuple[str, Row | Best]]:
        """Returns the rows that stand, with their splits. At each step best.json's come first."""
        found: list[tuple[str, Row | Best]] = [
            (split, row)
            for split in self._splits
            for row in curves.read(self._directory, split, self._journal)
            if self._journal.still_stands(row.step, row.launch)
        ]
        found += [("", entry) for entry in self.listed]
        return sorted(found, key=lambda pair: (pair[1].step, pair[0]))

    def _why_once_best(self, earlier: Objective) -> str:
        reason = f"best by {earlier.metric}"
        if earlier == self.objective:
            return f"{reason} before a change"
        if self.objective and earlier.metric == self.objective.metric:
            return f"{reason} ({earlier.mode})"
        return reason

    def _had_scores(self, split: str, steps: list[int]) -> bool:
        """Returns whether there is a sign that a split which has no rows once had some."""
        record = self._journal
        if record.last_rows is not None and split in record.last_rows:
            return record.last_rows[split] >= 0
        if record.last_rows is None and record.launches and record.launches[-1].evaluates:
            return record.has_ended or not files.exists(os.path.join(self._directory, split))
        # A separate evaluator leaves no other trace than an old checkpoint that no rule explains.
        rules = record.retention
        if not record.has_ended or not rules:
            return False
        if rules.keep_every_secs or claim.exists(self._directory):
            return False
        return not all(rules.reasons(dict.fromkeys(steps, 0.0)).values())

    def _note(self, measure: Measure, step: int, score: float) -> None:
        """Files a score. One on unknown data counts as on the last known, or else on the next."""
        objective = measure.objective
        on_unknown_data = Measure(objective, None)
        if measure.data is None:
            measure = Measure(objective, self._latest_data.get(objective))
        elif on_unknown_data in self._scores:
            self._scores[measure] = self._scores.pop(on_unknown_data)
        self._scores[measure][step] = score
        self._latest_data[objective] = measure.data

    @property
    def _measure(self) -> Measure | None:
        if not self.objective:
            return None
        return Measure(self.objective, self._latest_data.get(self.objective))

    def _last_scored_step(self) -> int:
        """Returns the last step that every split has a score for, or -1."""
        last_steps = [next(reversed(self._rows[split]), -1) for split in self._journal.eval_splits]
        return min(last_steps, default=-1)
