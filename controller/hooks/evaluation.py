"""When the model is evaluated, and on how much."""

from collections.abc import Sequence

import gin

from controller.hooks.base import Hook
from controller.support import checks


@gin.configurable
class EvalHook(Hook):
    """Scores the model on each evaluation split.

    Args:
      throttle_secs: The least time between the starts of two evaluations.
      max_time_share: The largest fraction of wall time to spend evaluating.
      eval_steps: How many batches of each split to score. None scores all.
      continuous_timeout_secs: How long `--mode=continuous_eval` waits for a new checkpoint.
    """

    def __init__(
        self,
        *,
        every_steps: int | str | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int | str] | None = None,
        throttle_secs: float = 0,
        max_time_share: float | None = None,
        eval_steps: int | None = None,
        continuous_timeout_secs: float | None = None,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs, at_steps=at_steps)
        self.throttle_secs = checks.number("EvalHook.throttle_secs", throttle_secs)
        self.max_time_share = checks.optional_positive(
            "EvalHook.max_time_share", max_time_share, at_most=1
        )
        self.eval_steps = checks.optional_integer(
            "EvalHook.eval_steps", eval_steps, hint="To score all the data, write None."
        )
        self.continuous_timeout_secs = checks.optional_positive(
            "EvalHook.continuous_timeout_secs", continuous_timeout_secs
        )
