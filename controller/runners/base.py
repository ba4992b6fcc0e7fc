"""What the Controller asks of a trainer and an evaluator, beyond Orbit's one method each."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orbit
import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.runners.summaries import SummaryGate

MAX_CELLS = 128 * 128  # Each is a curve.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    write: Callable[[str], object]  # Writes a TensorFlow checkpoint at a prefix.
    state: dict[str, Any]  # JSON values that go into the manifest.
    is_frozen: bool  # Whether training may go on before `write` has run.


class Trainer(orbit.AbstractTrainer):
    step: tf.Variable
    summaries: SummaryGate
    model: Any = None
    built_from: Checkpoint | None = None  # Verified already, when its model was loaded.

    def train(self, num_steps: tf.Tensor) -> dict[str, float]:
        self.advance(int(num_steps))
        return self.averages()

    def read_step(self) -> int:
        """Safe from any thread, also during a loop."""
        return int(self.step.numpy())

    def prepare(self) -> None:
        """Called after any `restore`, for slow work that belongs to start-up."""

    @abc.abstractmethod
    def advance(self, num_steps: int) -> int:
        """Returns the number of steps taken, which `halt` can lower. Raises on divergence."""

    def halt(self) -> None:
        """Asks, from any thread, that the loop end as soon as it can."""

    @abc.abstractmethod
    def averages(self) -> dict[str, float]:
        """Losses and metrics since `reset_averages`."""

    def peek_averages(self) -> dict[str, float]:
        """Those of the averages that are safe to read from any thread, also during a loop."""
        return {}

    @abc.abstractmethod
    def has_averages(self) -> bool: ...

    @abc.abstractmethod
    def reset_averages(self) -> None: ...

    def examples_per_step(self) -> float | None:
        return None

    @abc.abstractmethod
    def snapshot(self) -> Snapshot:
        """Raises rather than return non-finite weights."""

    @abc.abstractmethod
    def restore(self, checkpoint: Checkpoint, state: Any) -> None: ...


class Evaluator(orbit.AbstractEvaluator):
    summaries: SummaryGate

    def evaluate(self, num_steps: tf.Tensor) -> dict[str, float] | None:
        return self.score(None if int(num_steps) < 0 else int(num_steps))

    @abc.abstractmethod
    def score(
        self,
        num_steps: int | None,
        *,
        record_at: int | None = None,
        should_stop: Callable[[], bool] = bool,
    ) -> dict[str, float] | None:
        """Returns the metrics, or None if it stopped part way.

        Args:
          num_steps: How many batches to score. None scores all.
          record_at: The step for the evaluator's own `tf.summary` calls. None drops them.
          should_stop: Asked between batches.
        """


def flatten_metrics(metrics: Mapping[str, Any] | None, prefix: str = "") -> dict[str, float]:
    """Nested dicts become `outer/inner`, a vector `name/0`, and a matrix `name/0/0`.

    Text, and a matrix of more than MAX_CELLS, are no metrics.
    """
    flat = {}
    for key, value in (metrics or {}).items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            flat.update(flatten_metrics(value, f"{name}/"))
            continue
        array = np.asarray(value)
        is_numeric = array.dtype.kind in "biufV"  # V: bfloat16
        if is_numeric and (array.ndim < 2 or array.size <= MAX_CELLS):
            for index, cell in np.ndenumerate(array):
                flat["/".join(map(str, [name, *index]))] = float(cell)
    return flat
