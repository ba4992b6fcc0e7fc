"""A split's metrics.jsonl: strict JSON, with each step once and in order."""

import dataclasses
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping

from controller.support import files

TRAIN_SPLIT = "train"

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Row:
    step: int
    metrics: Mapping[str, float]
    time: float = dataclasses.field(default_factory=time.time)
    # Set by a separate evaluator: the launch that saved the checkpoint which it scored.
    launch: int | None = None

    def line(self) -> bytes:
        content = {"step": self.step, "time": self.time, "metrics": strict(self.metrics)}
        if self.launch is not None:
            content["launch"] = self.launch
        return json.dumps(content, allow_nan=False).encode() + b"\n"


def strict(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def metrics_path(directory: str, split: str) -> str:
    return os.path.join(directory, split, "metrics.jsonl")


def read_rows(path: str, *, at_most: int | None = None) -> list[Row]:
    """The rows, or about `at_most` of them evenly spread, the last included."""
    if not files.exists(path):
        return []
    # What follows the last newline is still being written, or was cut short by a crash.
    lines = files.read(path).split(b"\n")[:-1]
    if at_most and lines:
        lines = lines[:: -math.ceil(len(lines) / at_most)][::-1]
    return list(_parse(path, lines))


def _parse(path: str, lines: list[bytes]) -> Iterator[Row]:
    for line in filter(bytes.strip, lines):
        try:
            content = json.loads(line)
            metrics = {
                name: math.nan if value is None else float(value)
                for name, value in content["metrics"].items()
            }
            yield Row(int(content["step"]), metrics, content["time"], content.get("launch"))
        except (ValueError, KeyError, TypeError, AttributeError):
            _log.warning("Passing over an unreadable line of %s: %r", path, line[:80])
