"""When training curves are written."""

import gin

from controller.hooks.base import Hook


@gin.configurable
class SummaryHook(Hook):
    """Sets when the averages since the last summary go to TensorBoard and `train/metrics.jsonl`."""
