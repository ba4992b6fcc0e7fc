"""When training curves are written."""

from collections.abc import Sequence

import gin

from controller.hooks.base import Hook


@gin.configurable
class SummaryHook(Hook):
    """When the averages since the last summary go to TensorBoard and `train/metrics.jsonl`."""

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int] | None = None,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs, at_steps=at_steps)
