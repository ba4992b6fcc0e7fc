"""A split's metrics.jsonl: strict JSON, with each step once and in order."""

import dataclasses
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from controller.policy.spikes import Spike
from controller.support import files

TRAIN_SPLIT = "train"


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What an evaluation's scores were taken on, and by what code.

    Attributes:
      examples, labels: Digests of the examples that it scored, and of their labels alone.
      code: A digest of the model, the loss, the metrics and the preparation of the data.
      platform: A digest of the libraries and devices. `code` compares only where this is the same.
      model_began_at: The step at which the model began, if `fit` has trained others before it.
    """

    examples: str
    labels: str
    code: str
    platform: str
    model_began_at: int = 0


@dataclasses.dataclass(frozen=True)
class Row:
    step: int
    metrics: Mapping[str, float]
    time: float = dataclasses.field(default_factory=time.time)
    # Set by a separate evaluator: the launch that saved the checkpoint which it scored.
    launch: int | None = None
    data: str | None = None  # Of an evaluation: a digest of a sample of its source.
    digest: str | None = None  # Of training: a checksum of the weights.
    spike: Spike | None = None  # The step since the last row whose loss rose most.
    scoring: Scoring | None = None  # Of an evaluation, since format 3.

    def line(self) -> bytes:
        content = {"step": self.step, "time": self.time, "metrics": strict(self.metrics)}
        optional = {name: getattr(self, name) for name in ("launch", "data", "digest", "spike")}
        content |= {name: value for name, value in optional.items() if value is not None}
        if self.scoring:
            content["scoring"] = dataclasses.asdict(self.scoring)
        return json.dumps(content, allow_nan=False).encode() + b"\n"


def strict(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def metrics_path(directory: str, split: str) -> str:
    return os.path.join(directory, split, "metrics.jsonl")


def read_rows(path: str, *, at_most: int | None = None) -> tuple[list[Row], bool]:
    """The rows, or about `at_most` of them evenly spread, and whether all of it was readable."""
    if not files.exists(path):
        return [], False
    # What follows the last newline is still being written, or was cut short.
    *lines, rest = files.read(path).split(b"\n")
    if at_most and lines:
        lines = lines[:: -math.ceil(len(lines) / at_most)][::-1]
    rows = [parse(line) for line in lines if line.strip()]
    return [row for row in rows if row], bool(rows) and all(rows) and not rest


def parse(line: bytes | str) -> Row | None:
    try:
        content = json.loads(line)
        metrics = {
            name: math.nan if value is None else float(value)
            for name, value in content["metrics"].items()
        }
        optional = [content.get(name) for name in ("launch", "data", "digest")]
        optional.append(Spike(*content["spike"]) if "spike" in content else None)
        optional.append(_parse_scoring(content["scoring"]) if "scoring" in content else None)
        return Row(int(content["step"]), metrics, content["time"], *optional)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _parse_scoring(content: Mapping[str, Any]) -> Scoring:
    return Scoring(**{field.name: content[field.name] for field in dataclasses.fields(Scoring)})
