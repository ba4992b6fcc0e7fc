"""What the Controller asks of a trainer and an evaluator, beyond Orbit's one method each."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
import orbit
import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.policy.durations import UnknownEpoch
from controller.records.logs.metrics import Scoring
from controller.records.timeline import BadStep
from controller.runners.summaries import SummaryGate

MAX_CELLS = 128 * 128  # Each is a curve.

Tensors = Mapping[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    write: Callable[[str], object]  # Writes a TensorFlow checkpoint at a prefix.
    state: dict[str, Any]  # JSON values that go into the manifest.
    is_frozen: bool  # Whether training may go on before `write` has run.
    private: Tensors = dataclasses.field(default_factory=dict)  # Those that hold examples.


class Trainer(orbit.AbstractTrainer):
    """Orbit's trainer, which can also be halted, and saved while it trains on.

    Attributes:
      step: Safe to read from any thread, also during a loop.
      built_from: A checkpoint that was verified already, when its model was loaded.
      losses, bad_steps: Of the last call of `train`: each step's, and the steps that it took back.
      inexact: What a restart would lose, if anything.
      warm_start: The prefix of the checkpoint that its first weights came from.
      begins_anew: Whether it has weights of its own, and takes only the checkpoint's step.
      model_began_at: The step at which its model began, if the run has trained others before it.
    """

    step: tf.Variable
    summaries: SummaryGate
    model: Any = None
    optimizer: Any = None
    built_from: Checkpoint | None = None
    unfreeze_at: int | None = None
    losses: Sequence[float] = ()
    bad_steps: Sequence[BadStep] = ()
    inexact: str | None = None
    warm_start: str | None = None
    can_be_replayed = False
    begins_anew = False
    model_began_at = 0

    @abc.abstractmethod
    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        """Returns this call's averages, or with `keep_averages` those of earlier calls too."""

    def logs(self) -> dict[str, float]:
        """The averages of what the steps themselves report, also right after `restore`."""
        return {}

    def prepare(self) -> None:
        """Called after any `restore`, for slow work that belongs to start-up."""

    def count_batches_reread(self) -> int:
        """From any thread: those that `restore` has read, which shows that it moves."""
        return 0

    def input_wait_secs(self) -> float | None:
        """From any thread: how long its steps have waited for batches, if it can tell."""
        return None

    def steps_per_epoch(self) -> Fraction:
        raise UnknownEpoch("the trainer is your own, so pass the Controller steps_per_epoch")

    def set_rate_multiplier(self, multiplier: float) -> None:
        refuse_multiplier(multiplier)

    def rates(self) -> tuple[float, list[float]]:
        """The multiplier, and those of the optimizers' rates that a hook could assign to."""
        return 1.0, []

    def digest(self) -> str | None:
        """A checksum of the weights."""
        return None

    def conditions(self) -> dict[str, Any]:
        """What its last bits depend on. A trainer that names nothing keeps no timeline."""
        return {}

    def as_scored(self) -> contextlib.AbstractContextManager[None]:
        """Within it the model has the weights that evaluation uses."""
        return contextlib.nullcontext()

    def variables_restored(self) -> contextlib.AbstractContextManager[Any]:
        """Whatever is assigned to the step's variables within it is undone."""
        return contextlib.nullcontext()

    def become_as_scored(self) -> None:
        """For good, once training is over."""

    def halt(self) -> None:
        """Asks, from any thread, that `train` return after as few steps as it can."""

    def peek(self) -> tuple[dict[str, float], float | None]:
        """From any thread: those averages that are safe to read, and the examples a step."""
        return {}, None

    @abc.abstractmethod
    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        """Raises rather than return non-finite weights.

        Args:
          extra: The arrays of Keras callbacks, which only a Task's trainer has.
        """

    @abc.abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up the state that `snapshot` gave for this checkpoint."""


class Evaluator(orbit.AbstractEvaluator):
    summaries: SummaryGate
    batches_scored: int | None = None  # In all, if it counts them. The watchdog reads it.

    def describe_data(self, eval_steps: int | None) -> str | None:
        """Returns a digest of a sample of its examples, as format 2 recorded it too."""
        return None

    def describe_scoring(self, eval_steps: int | None) -> Scoring | None:
        """Returns what it scores and by what code, if it can tell."""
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


class Tester(Protocol):
    """Scores the test splits. `writers` are their summary writers, by split."""

    writers: dict[str, Any]
    evaluators: dict[str, Any]

    def holding(
        self, checkpoint: Checkpoint
    ) -> contextlib.AbstractContextManager[Mapping[str, Evaluator]]: ...


def refuse_multiplier(multiplier: float) -> None:
    if multiplier != 1:
        raise ConfigError(
            "PlateauHook and set_rate_multiplier need a Task. Your own trainer sets its own rate."
        )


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
