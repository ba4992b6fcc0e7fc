"""Judges early stopping from the recorded scores."""

import dataclasses
from collections.abc import Mapping

from controller.hooks.early_stopping import EarlyStoppingHook
from controller.records.ranking.scores import Scores
from controller.runners.base import Evaluator, Trainer


@dataclasses.dataclass(frozen=True)
class Patience:
    """One launch's rule for stopping early."""

    rule: EarlyStoppingHook
    trainer: Trainer
    evaluators: Mapping[str, Evaluator]
    eval_steps: int | None

    def why_stop(self, scores: Scores) -> str | None:
        """Returns the reason to stop now, if there is one."""
        if self.rule.patience is None or scores.objective is None:
            return None
        history = self._history(scores)
        waited = scores.objective.evaluations_without_gain(history, self.rule.min_delta)
        if waited < self.rule.patience:
            return None
        return (
            f"{scores.objective.metric} has not improved in {waited} evaluations "
            f"(EarlyStoppingHook.patience = {self.rule.patience})"
        )

    def would_have_stopped_sooner(self, scores: Scores) -> bool:
        """Returns whether this rule would have ended the run before its last evaluation."""
        if self.rule.patience is None or scores.objective is None:
            return False
        earlier = self._history(scores)[:-1]
        return bool(
            scores.objective.count_plateaus(earlier, self.rule.patience, self.rule.min_delta)
        )

    def _history(self, scores: Scores) -> list[float]:
        """Returns the scores that count. It is empty if this launch scores in another way."""
        assert scores.objective
        if evaluator := self.evaluators.get(scores.objective.split):
            data = evaluator.describe_data(self.eval_steps)
            scoring = evaluator.describe_scoring(self.eval_steps)
            if not scores.would_compete(data, scoring):
                return []
        # A head that has stopped improving is how a frozen phase is meant to end.
        thawed_at = self.trainer.unfreeze_at or 0
        return [score for step, score in scores.history.items() if step >= thawed_at]
