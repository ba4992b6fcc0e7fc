"""Seekable input: the batch at a step depends only on the seed and the step."""

from controller.data.arrays import from_arrays
from controller.data.source import Source

__all__ = ["Source", "from_arrays"]
