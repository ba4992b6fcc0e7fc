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
    """Orbit's trainer, which can also be halted, and saved while it trains on.

    Attributes:
      step: Safe to read from any thread, also during a loop.
      built_from: A checkpoint that was verified already, when its model was loaded.
    """

    step: tf.Variable
    summaries: SummaryGate
    model: Any = None
    optimizer: Any = None
    built_from: Checkpoint | None = None

    @abc.abstractmethod
    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        """Returns this call's averages, or with `keep_averages` those of earlier calls too."""

    def prepare(self) -> None:
        """Called after any `restore`, for slow work that belongs to start-up."""

    def halt(self) -> None:
        """Asks, from any thread, that `train` return after as few steps as it can."""

    def peek(self) -> tuple[dict[str, float], float | None]:
        """From any thread: those averages that are safe to read, and the examples a step."""
        return {}, None

    @abc.abstractmethod
    def snapshot(self, newest: Checkpoint | None = None) -> Snapshot:
        """Raises rather than return non-finite weights. `newest` is the run's last checkpoint."""

    @abc.abstractmethod
    def restore(self, checkpoint: Checkpoint, state: Any) -> None: ...


class Evaluator(orbit.AbstractEvaluator):
    summaries: SummaryGate
    batches_scored = 0  # In all. Another thread reads it, to see that evaluation moves.

    def describe_data(self, eval_steps: int | None) -> str | None:
        """Equal for evaluations of the same examples. None if that cannot be told."""
        return None

    @abc.abstractmethod
    def evaluate(
        self, num_steps: Any, *, step: int | None = None, should_stop: Callable[[], bool] = bool
    ) -> dict[str, float] | None:
        """Returns the metrics, or None if it stopped part way.

        Args:
          num_steps: How many batches to score. -1 scores all.
          step: For the evaluator's own `tf.summary` calls. None drops them.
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
