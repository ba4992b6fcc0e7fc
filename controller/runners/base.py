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
from controller.types import Json, Model, Nest, Optimizer, ShouldStop

MAX_CELLS = 128 * 128  # The largest matrix that counts as a metric. Each cell becomes a curve.

Tensors = Mapping[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A trainer's state at one step, ready to be saved.

    Attributes:
      write: Writes a TensorFlow checkpoint at a prefix.
      state: The values that go into the manifest.
      is_copy: Whether training may go on before `write` has run.
      private: The tensors that hold examples.
    """

    write: Callable[[str], object]
    state: dict[str, Json]
    is_copy: bool
    private: Tensors = dataclasses.field(default_factory=dict)


class Trainer(orbit.AbstractTrainer):
    """Orbit's trainer, which can also be halted, and saved while it trains on.

    A subclass must write `train`, `snapshot` and `restore`. The other methods have defaults for a
    trainer that can tell or do no more.

    Attributes:
      step: The number of steps taken. It is safe to read from any thread, also during a loop.
      summaries: Lets the steps' own `tf.summary` calls through.
      built_from: A checkpoint that was verified already, when its model was loaded.
      unfreeze_at: The step after which its frozen variables train too.
      losses: The loss of each step in the last call of `train`.
      bad_steps: The steps that the last call of `train` took back.
      inexact: What a restart would lose, if anything.
      warm_start: The prefix of the checkpoint that its first weights came from.
      how_to_blame: What a message may tell the user to run, to find the cause of a bad step.
      begins_anew: Whether it has weights of its own, and takes only the checkpoint's step.
      model_began_at: The step at which its model began, if the run has trained others before it.
    """

    step: tf.Variable
    summaries: SummaryGate
    model: Model = None
    optimizer: Optimizer = None
    built_from: Checkpoint | None = None
    unfreeze_at: int | None = None
    losses: Sequence[float] = ()
    bad_steps: Sequence[BadStep] = ()
    inexact: str | None = None
    warm_start: str | None = None
    can_be_replayed = False
    how_to_blame: str | None = None
    begins_anew = False
    model_began_at = 0

    @abc.abstractmethod
    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        """Trains, and returns the averages over this call. `keep_averages` adds earlier calls."""

    def logs(self) -> dict[str, float]:
        """Returns the averages of what the steps themselves report, also right after `restore`."""
        return {}

    def prepare(self) -> None:
        """Does the slow work that belongs to start-up. It is called after any `restore`."""

    def why_outdated(self) -> str | None:
        """Returns what a hook has changed that further steps would ignore, and the remedy."""
        return None

    def count_batches_reread(self) -> int:
        """Returns how many batches `restore` has read, as a sign of life. Any thread may ask."""
        return 0

    def input_wait_secs(self) -> float | None:
        """Returns how long its steps have waited for batches, if known. Any thread may ask."""
        return None

    def steps_per_epoch(self) -> Fraction:
        """Returns the length of an epoch, or raises `UnknownEpoch`."""
        raise UnknownEpoch("the trainer is your own, so pass the Controller steps_per_epoch")

    def set_rate_multiplier(self, multiplier: float) -> None:
        """Scales the learning rate from the next step on."""
        refuse_multiplier(multiplier)

    def rates(self) -> tuple[float, list[float]]:
        """Returns the multiplier, and those of the optimizers' rates that a hook could assign."""
        return 1.0, []

    def digest(self) -> str | None:
        """Returns a checksum of the weights, if it can make one."""
        return None

    def conditions(self) -> dict[str, Json]:
        """Returns what its last bits depend on. A trainer that names nothing keeps no timeline."""
        return {}

    def as_scored(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model has the weights that evaluation uses."""
        return contextlib.nullcontext()

    def variables_restored(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context that undoes whatever is assigned to the step's variables in it."""
        return contextlib.nullcontext()

    def become_as_scored(self) -> None:
        """Gives the model the weights that evaluation uses for good, once training is over."""

    def halt(self) -> None:
        """Asks, from any thread, that `train` return after as few steps as it can."""

    def peek(self) -> tuple[dict[str, float], float | None]:
        """Returns the averages that are safe to read, and the examples in a step.

        Any thread may ask.
        """
        return {}, None

    @abc.abstractmethod
    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        """Returns the state to be saved. It raises if a weight is not finite.

        Args:
          extra: The arrays of Keras callbacks, which only a Task's trainer has.
        """

    @abc.abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up the state that `snapshot` gave for this checkpoint."""


class Evaluator(orbit.AbstractEvaluator):
    """Orbit's evaluator, which can also be stopped part way, and say what it scores.

    Attributes:
      summaries: Lets the steps' own `tf.summary` calls through.
      batches_scored: How many it has scored in all, if it counts them. The watchdog reads it.
    """

    summaries: SummaryGate
    batches_scored: int | None = None

    def describe_data(self, eval_steps: int | None) -> str | None:
        """Returns a digest of a sample of its examples, as format 2 recorded it too."""
        return None

    def describe_scoring(self, eval_steps: int | None) -> Scoring | None:
        """Returns what it scores and by what code, if it can tell."""
        return None

    @abc.abstractmethod
    def evaluate(
        self, num_steps: int | tf.Tensor, *, step: int | None = None, should_stop: ShouldStop = bool
    ) -> dict[str, float] | None:
        """Returns the metrics, or None if it stopped part way.

        Args:
          num_steps: How many batches to score. -1 scores all.
          step: The step of the evaluator's own `tf.summary` calls. None drops them.
          should_stop: Asked between batches. The default never stops, since `bool()` is False.
        """


class Tester(Protocol):
    """Scores the test splits.

    Attributes:
      writers: The summary writer of each split.
      evaluators: The `Evaluator` of each split, once they have been built.
    """

    writers: dict[str, tf.summary.SummaryWriter]
    evaluators: dict[str, Any]

    def holding(
        self, checkpoint: Checkpoint
    ) -> contextlib.AbstractContextManager[Mapping[str, Evaluator]]:
        """Returns a context that yields evaluators, by split, of the checkpoint's weights."""


def refuse_multiplier(multiplier: float) -> None:
    """Stands in for `set_rate_multiplier` where the learning rate is not ours to scale."""
    if multiplier != 1:
        raise ConfigError(
            "PlateauHook and set_rate_multiplier need a Task. Your own trainer sets its own rate."
        )


def flatten_metrics(metrics: Mapping[str, Nest] | None, prefix: str = "") -> dict[str, float]:
    """Returns the metrics as one flat dict of floats.

    Nested dicts become `outer/inner`, a vector `name/0`, and a matrix `name/0/0`. Text, and a
    matrix of more than MAX_CELLS, are left out.
    """
    flat = {}
    for key, value in (metrics or {}).items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            flat.update(flatten_metrics(value, f"{name}/"))
            continue
        array = np.asarray(value)
        is_numeric = array.dtype.kind in "biufV"  # The kind of bfloat16 is "V".
        if is_numeric and (array.ndim < 2 or array.size <= MAX_CELLS):
            for index, cell in np.ndenumerate(array):
                flat["/".join(map(str, [name, *index]))] = float(cell)
    return flat
