"""When training curves are written."""

import gin

from controller.hooks.base import Hook


@gin.configurable
class SummaryHook(Hook):
    """When the averages since the last summary go to TensorBoard and `train/metrics.jsonl`."""
