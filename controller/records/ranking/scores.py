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
    """The current measure is `objective`, with the data and the code of its latest score.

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
        self.objective, self.revision, self._within = objective, 0, within
        self._directory, self._journal = directory, journal
        self.listed = best.read(directory)
        objectives = [objective, journal.objective, *journal.earlier_objectives]
        objectives += [each.measure.objective for each in self.listed]
        self._objectives = [each for each in dict.fromkeys(objectives) if each]
        self._splits = {*journal.eval_splits, *(each.split for each in self._objectives)}
        self._versions: list[object] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Picks up what another process has recorded."""
        paths = (metrics_path(self._directory, split) for split in self._splits)
        if (versions := list[object](map(files.version, paths))) == self._versions:
            return
        self._versions = versions
        self._rows: dict[str, dict[int, Row]] = {split: {} for split in self._splits}
        self._scores: dict[Measure, dict[int, float]] = collections.defaultdict(dict)
        self._latest_data: dict[Objective, str | None] = {}
        self._names = {split: MeasureNames() for split in self._splits}
        self.revision += 1
        found: list[tuple[int, str, Row | Best]] = [
            (row.step, split, row)
            for split in self._splits
            for row in curves.read(self._directory, split, self._journal)
            if self._journal.still_stands(row.step, row.launch)
        ]
        found += [(each.step, "", each) for each in self.listed]
        for step, split, each in sorted(found, key=lambda entry: entry[:2]):
            if self._within is not None and step not in self._within:
                continue
            if isinstance(each, Row):
                self.add(split, each)
            elif each.score is not None:
                self._note(each.measure, each.step, each.score)

    def add(self, split: str, row: Row) -> None:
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
        """The objective's, for each version of the evaluation data and code."""
        return [each for by, each in self._scores.items() if by.objective == self.objective]

    def would_compete(self, data: str | None, scoring: Scoring | None) -> bool:
        """Returns whether such an evaluation would compete with those in `history`."""
        if self.objective is None:
            return False
        name = self._names[self.objective.split].name_for(data, scoring)
        latest = self._latest_data.get(self.objective)
        return None in (name, latest) or name == latest

    def latest_row(self) -> Row | None:
        """Returns the last evaluation of the objective's split."""
        rows = self._rows[self.objective.split] if self.objective else {}
        return next(reversed(rows.values()), None)

    def at(self, step: int) -> dict[str, float]:
        """Every metric recorded for `step`, named `<split>/<name>`."""
        listed = {b.metric: b.score for b in self.listed if b.step == step and b.score is not None}
        splits = dict.fromkeys([*self._journal.eval_splits, *sorted(self._splits)])
        return listed | {
            f"{split}/{name}": value
            for split in splits
            if step in self._rows[split]
            for name, value in self._rows[split][step].metrics.items()
        }

    def latest(self) -> dict[str, float]:
        """The objective comes first, since a progress line has room for only a few."""
        metrics = self.at(self._reached())
        chosen = self.objective.metric if self.objective else None
        return dict(sorted(metrics.items(), key=lambda item: item[0] != chosen))

    def missing_splits(self, step: int) -> list[str]:
        return [split for split in self._journal.eval_splits if step not in self._rows[split]]

    def unevaluated(self, steps: Iterable[int]) -> list[int]:
        """Those of `steps` that an evaluator, which never goes back, has yet to reach."""
        reached = self._reached()
        return sorted(step for step in steps if step > reached)

    def rank(self, steps: Iterable[int]) -> list[int]:
        return self.objective.rank(steps, self.history) if self.objective else []

    def reasons(
        self, retention: Retention, times: Mapping[int, float], unevaluated: Iterable[int] = ()
    ) -> dict[int, list[str]]:
        """Why each of these checkpoints stays, as `Retention.reasons` gives it."""
        once_best: dict[str, list[int]] = collections.defaultdict(list)
        for measure, scores in self._scores.items():
            if measure != self._measure:
                why = f"best by {measure.objective.metric}"
                if self.objective and measure.objective.metric == self.objective.metric:
                    is_same = measure.objective == self.objective
                    why += " before a change" if is_same else f" ({measure.objective.mode})"
                once_best[why] += measure.objective.rank(times, scores)[: retention.keep_best]
        if retention.keep_best:
            once_best["may be best: scores lost"] = self.maybe_best(times)
        return retention.reasons(times, self.rank(times), list(unevaluated), once_best)

    def maybe_best(self, steps: Iterable[int]) -> list[int]:
        """Those that were there when every record of their scores was lost."""
        steps, objective = sorted(steps), self._journal.objective
        if self.listed or not objective or self._rows[objective.split]:
            unknown = {each.step for each in self.listed if each.score is None}
            return [step for step in steps if step in unknown and step not in self.history]
        return steps if self._had_scores(objective.split, steps) else []

    def list_best(self, launches: Mapping[int, int], keep_best: int) -> list[Best]:
        """What best.json should hold. `launches` has the one that saved each checkpoint."""
        found = [
            (measure, step, scores[step])
            for measure, scores in self._scores.items()
            for step in measure.objective.rank(launches, scores)[:keep_best]
        ]
        listed = [
            Best(step, launches[step], each.objective.metric, each.objective.mode, each.data, score)
            for each, step, score in found
        ]
        for step in self.maybe_best(launches) if keep_best else ():
            goal = self._objectives[0]
            listed.append(Best(step, launches[step], goal.metric, goal.mode, None, None))
        self.listed = listed
        return listed

    def _had_scores(self, split: str, steps: list[int]) -> bool:
        record = self._journal
        if record.last_rows is not None and split in record.last_rows:
            return record.last_rows[split] >= 0
        if record.last_rows is None and record.launches and record.launches[-1].evaluates:
            return record.has_ended or not files.exists(os.path.join(self._directory, split))
        # A separate evaluator leaves no other trace than an old checkpoint that no rule explains.
        rules = record.retention
        if (
            not (record.has_ended and rules)
            or rules.keep_every_secs
            or claim.exists(self._directory)
        ):
            return False
        return not all(rules.reasons(dict.fromkeys(steps, 0.0)).values())

    def _note(self, measure: Measure, step: int, score: float) -> None:
        """Format 1 does not say what data a score was on, so it counts as on the next known."""
        objective = measure.objective
        if measure.data is None:
            measure = Measure(objective, self._latest_data.get(objective))
        elif (unknown := Measure(objective, None)) in self._scores:
            self._scores[measure] = self._scores.pop(unknown)
        self._scores[measure][step], self._latest_data[objective] = score, measure.data

    @property
    def _measure(self) -> Measure | None:
        goal = self.objective
        return Measure(goal, self._latest_data.get(goal)) if goal else None

    def _reached(self) -> int:
        """The last step that every split has a score for."""
        splits = self._journal.eval_splits
        return min((next(reversed(self._rows[split]), -1) for split in splits), default=-1)
