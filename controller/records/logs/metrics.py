"""A split's metrics.jsonl: strict JSON, with each step once and in order."""

import dataclasses
import json
import math
import os
import time
from collections.abc import Mapping
from typing import TypeVar

from controller.policy.spikes import Spike
from controller.support import files
from controller.types import Json, MetricValues

TRAIN_SPLIT = "train"

_Item = TypeVar("_Item")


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
    """One step's summary of training, or its evaluation on one split.

    Attributes:
      launch: The launch that saved the checkpoint, if a separate evaluator scored it.
      data: For an evaluation, a digest of a sample of its source.
      digest: For training, a checksum of the weights.
      spike: For training, the step since the last row whose loss rose most.
      scoring: For an evaluation, what it scored and with what code, if that is known.
    """

    step: int
    metrics: MetricValues
    time: float = dataclasses.field(default_factory=time.time)
    launch: int | None = None
    data: str | None = None
    digest: str | None = None
    spike: Spike | None = None
    scoring: Scoring | None = None

    def line(self) -> bytes:
        """Returns the row's line of metrics.jsonl."""
        content = {"step": self.step, "time": self.time, "metrics": strict(self.metrics)}
        optional = {name: getattr(self, name) for name in ("launch", "data", "digest", "spike")}
        content |= {name: value for name, value in optional.items() if value is not None}
        if self.scoring:
            content["scoring"] = dataclasses.asdict(self.scoring)
        return json.dumps(content, allow_nan=False).encode() + b"\n"


def strict(metrics: MetricValues) -> dict[str, float | None]:
    """Replaces NaN and infinity with None, since strict JSON has neither."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def metrics_path(directory: str, split: str) -> str:
    return os.path.join(directory, split, "metrics.jsonl")


def read_rows(path: str, *, at_most: int | None = None) -> tuple[list[Row], bool]:
    """Returns the rows, thinned to `at_most`, and whether there were some and all were readable."""
    if not files.exists(path):
        return [], False
    # What follows the last newline is still being written, or was cut short.
    *lines, rest = files.read(path).split(b"\n")
    parsed = [parse(line) for line in thinned(lines, at_most) if line.strip()]
    is_whole = bool(parsed) and all(parsed) and not rest
    return [row for row in parsed if row], is_whole


def thinned(items: list[_Item], at_most: int | None) -> list[_Item]:
    """Returns no more than `at_most` of the items, at even intervals that end on the last."""
    if not at_most or not items:
        return items
    stride = math.ceil(len(items) / at_most)
    return items[::-stride][::-1]


def parse(line: bytes | str) -> Row | None:
    """Returns the row on a line of metrics.jsonl, or None if the line is unreadable."""
    try:
        content = json.loads(line)
        metrics = {
            name: math.nan if value is None else float(value)
            for name, value in content["metrics"].items()
        }
        return Row(
            step=int(content["step"]),
            metrics=metrics,
            time=content["time"],
            launch=content.get("launch"),
            data=content.get("data"),
            digest=content.get("digest"),
            spike=Spike(*content["spike"]) if "spike" in content else None,
            scoring=_parse_scoring(content["scoring"]) if "scoring" in content else None,
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _parse_scoring(content: Mapping[str, Json]) -> Scoring:
    return Scoring(**{field.name: content[field.name] for field in dataclasses.fields(Scoring)})
