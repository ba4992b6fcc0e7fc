"""Decides which checkpoints stay, and why."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction


@dataclasses.dataclass(frozen=True)
class Retention:
    """The rules for keeping checkpoints. One stays if any rule keeps it, as does the latest.

    Attributes:
      max_to_keep: How many of the latest to keep. None keeps all.
      keep_best: How many of the best to keep.
      keep_every_steps: Keeps one checkpoint for each multiple of this many steps.
      keep_every_secs: Keeps checkpoints that were saved at least this long apart.
      keep_unevaluated: How many to keep for an attached evaluator that has yet to score them.
    """

    max_to_keep: int | None
    keep_best: int
    keep_every_steps: int | Fraction | None
    keep_every_secs: float | None
    keep_unevaluated: int

    def reasons(
        self,
        times: Mapping[int, float],
        ranked: Sequence[int] = (),
        unevaluated: Sequence[int] = (),
        once_best: Mapping[str, Sequence[int]] | None = None,
    ) -> dict[int, list[str]]:
        """Maps each step to the reasons to keep it. A step with none is to be deleted.

        Args:
          times: When each checkpoint was saved, by step.
          ranked: The steps that have a score, best first.
          unevaluated: The steps that an attached evaluator has yet to score, oldest first.
          once_best: The steps that are best by other measures, under the reason to give.
        """
        steps = sorted(times)
        num_recent = self.max_to_keep or len(steps)
        kept_by = {
            "latest": steps[-1:],
            "best": ranked[: min(1, self.keep_best)],
            "keep_best": ranked[1 : self.keep_best],
            **(once_best or {}),
            "max_to_keep": steps[-num_recent:-1],
            "keep_every_steps": self._step_milestones(steps),
            "keep_every_secs": self._time_milestones(steps, times),
            # The oldest stay, so that the one being scored is still there if it turns out best.
            "keep_unevaluated": unevaluated[: self.keep_unevaluated],
        }
        reasons: dict[int, list[str]] = {step: [] for step in steps}
        for reason, kept in kept_by.items():
            for step in kept:
                reasons[step].append(reason)
        return reasons

    def _step_milestones(self, steps: Sequence[int]) -> Iterator[int]:
        """Yields the first checkpoint at or after each multiple, as saves may never land on one."""
        if self.keep_every_steps:
            reached = 0
            for step in steps:
                if step // self.keep_every_steps > reached:
                    reached = step // self.keep_every_steps
                    yield step

    def _time_milestones(self, steps: Sequence[int], times: Mapping[int, float]) -> Iterator[int]:
        """Yields the first checkpoint, and each saved `keep_every_secs` after the last one kept."""
        if self.keep_every_secs:
            last_kept = None
            for step in steps:
                if last_kept is None or times[step] - last_kept >= self.keep_every_secs:
                    last_kept = times[step]
                    yield step
