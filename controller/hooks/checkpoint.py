"""When checkpoints are saved, and which stay."""

import dataclasses
from collections.abc import Sequence

import gin

from controller.hooks.base import Hook
from controller.policy import durations
from controller.policy.cadence import UNSET, Cadence
from controller.policy.durations import StepConverter
from controller.policy.retention import Retention
from controller.support import checks

DEFAULT_EVERY_SECS = 600.0  # Otherwise slow steps could put hours of work at risk.


@gin.configurable
class CheckpointHook(Hook):
    """Saves `ckpt-<step>`. A checkpoint stays while any of the rules below keeps it.

    With no cadence it saves every 1000 steps, and every ten minutes.

    Args:
      max_to_keep: Keep this many of the newest. None keeps all.
      keep_best: Keep this many of the best by `Experiment.best_metric`.
      keep_every_steps: Keep the first at or after each multiple of this.
      keep_every_secs: Keep one for each stretch of this many seconds.
      keep_unevaluated: Keep up to this many that a continuous evaluator has yet to score.
      background: Go on training while a snapshot is written.
    """

    def __init__(
        self,
        *,
        every_steps: int | str | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int | str] | None = None,
        max_to_keep: int | None = 5,
        keep_best: int = 1,
        keep_every_steps: int | str | None = None,
        keep_every_secs: float | None = None,
        keep_unevaluated: int = 20,
        background: bool = True,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs, at_steps=at_steps)
        self._keep_every = durations.optional("CheckpointHook.keep_every_steps", keep_every_steps)
        self.retention = Retention(
            max_to_keep=checks.optional_integer(
                "CheckpointHook.max_to_keep", max_to_keep, hint="To keep all, write None."
            ),
            keep_best=checks.integer("CheckpointHook.keep_best", keep_best, minimum=0),
            # A period in epochs or percent is filled in by `_count_steps`.
            keep_every_steps=self._keep_every if isinstance(self._keep_every, int) else None,
            keep_every_secs=checks.optional_positive(
                "CheckpointHook.keep_every_secs", keep_every_secs
            ),
            keep_unevaluated=checks.integer(
                "CheckpointHook.keep_unevaluated", keep_unevaluated, minimum=0
            ),
        )
        self.background = checks.boolean("CheckpointHook.background", background)

    def _count_steps(self, scale: StepConverter) -> Cadence:
        if isinstance(self._keep_every, durations.Duration):
            period = scale.period(self._keep_every)
            self.retention = dataclasses.replace(self.retention, keep_every_steps=period)
        cadence = super()._count_steps(scale)
        if self._cadence is UNSET:
            return dataclasses.replace(cadence, every_secs=DEFAULT_EVERY_SECS)
        return cadence
