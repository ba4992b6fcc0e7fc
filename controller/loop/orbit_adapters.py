"""Adapts hand-written Orbit trainers and evaluators to the Controller."""

import math
import re
from collections.abc import Mapping

import orbit
import tensorflow as tf

from controller.checkpoints import nests
from controller.checkpoints.manifest import Checkpoint, readable_prefix
from controller.compat.variables import tf_variable
from controller.errors import ConfigError
from controller.records.checkpoint_state import CheckpointState
from controller.runners import finite
from controller.runners.base import Evaluator, Snapshot, Tensors, Trainer, flatten_metrics
from controller.runners.summaries import SummaryGate
from controller.support import layout
from controller.types import ShouldStop, Variable

_MAX_FOLDER_NAME_BYTES = 255


def managed_trainer(
    trainer: orbit.AbstractTrainer, step: Variable | None, checkpoint: tf.train.Checkpoint | None
) -> Trainer:
    """Returns a trainer that the loop can save and restore, wrapping a hand-written one."""
    if isinstance(trainer, Trainer):
        return trainer
    if step is None or checkpoint is None:
        raise ConfigError(
            "With a trainer of your own, Controller needs `global_step`, the variable that counts "
            "its steps, and `checkpoint`, a tf.train.Checkpoint of all its state."
        )
    return _PlainTrainer(trainer, tf_variable(step), checkpoint)


def managed_evaluators(
    evaluators: Mapping[str, orbit.AbstractEvaluator | None],
) -> dict[str, Evaluator]:
    """Wraps the hand-written evaluators, and leaves out a split that another process scores."""
    for split in evaluators:
        check_split_name(split)
    return {
        split: evaluator if isinstance(evaluator, Evaluator) else _PlainEvaluator(evaluator)
        for split, evaluator in evaluators.items()
        if evaluator is not None
    }


def check_split_name(split: object) -> None:
    """Raises a ConfigError unless the split can have a folder of its name in the run directory."""
    if (
        not isinstance(split, str)
        or not re.fullmatch(r"\w[\w .+-]*", split)
        or len(split.encode()) > _MAX_FOLDER_NAME_BYTES
    ):
        raise ConfigError(f"An evaluation split names a folder, which {split!r} cannot.")
    if layout.is_taken(split):
        raise ConfigError(
            f"The run directory already uses the name {split!r}. "
            f"Call that evaluation split something else, such as 'eval_{split}'."
        )


class _PlainTrainer(Trainer):
    """Wraps a hand-written trainer, and averages what its loops return by their lengths."""

    def __init__(
        self, trainer: orbit.AbstractTrainer, step: tf.Variable, checkpoint: tf.train.Checkpoint
    ) -> None:
        self.step = step
        self.summaries = SummaryGate(step)
        self.optimizer = getattr(trainer, "optimizer", None)
        self._trainer = trainer
        self._checkpoint = checkpoint
        self._finite = finite.FiniteCheck(_variables_in(checkpoint))
        # For each metric, its sum over the steps and the number of those steps.
        self._totals: dict[str, tuple[float, int]] = {}

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        first = int(self.step)
        count = int(num_steps)
        with self.summaries.gating():
            logs = flatten_metrics(self._trainer.train(num_steps))
        last = int(self.step)
        if last != first + count:
            raise ConfigError(
                f"train({count}) took global_step from {first} to {last}. "
                "It must add one for each step."
            )
        if not math.isfinite(logs.get("loss", 0.0)):
            raise finite.diverged("the loss", finite.during(first, last))
        self._finite.require(finite.during(first, last))
        if not keep_averages:
            self._totals = {}
        for name, value in logs.items():
            total, steps = self._totals.get(name, (0.0, 0))
            self._totals[name] = (total + value * count, steps + count)
        return {name: total / steps for name, (total, steps) in self._totals.items()}

    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        self._finite.require(f"by step {int(self.step)}")
        state = {"totals": nests.encode(self._totals, "averages")}
        return Snapshot(self._checkpoint.write, state, is_copy=False)

    def restore(self, checkpoint: Checkpoint) -> None:
        state = CheckpointState.of(checkpoint).trainer
        if not state or "totals" not in state:
            raise ConfigError(f"{checkpoint.prefix} was not saved from a hand-written trainer.")
        try:
            prefix = readable_prefix(checkpoint.prefix)
            self._checkpoint.read(prefix).assert_existing_objects_matched()
        except (AssertionError, ValueError) as error:
            raise ConfigError(f"{checkpoint.prefix} does not fit: {error}") from error
        self.step.assign(checkpoint.step)
        self._totals = nests.decode(state["totals"])


class _PlainEvaluator(Evaluator):
    """Wraps a hand-written evaluator, which cannot be stopped part way."""

    def __init__(self, evaluator: orbit.AbstractEvaluator) -> None:
        self._evaluator = evaluator
        self.summaries = SummaryGate()

    def evaluate(
        self, num_steps: int, *, step: int | None = None, should_stop: ShouldStop = bool
    ) -> dict[str, float]:
        self.summaries.step.assign(step or 0)
        with self.summaries.recording_now():
            return flatten_metrics(self._evaluator.evaluate(tf.constant(num_steps, tf.int32)))


def _variables_in(checkpoint: tf.train.Checkpoint) -> dict[str, tf.Variable]:
    """Returns the checkpoint's variables, by the name that a message would give each."""
    trackables = map(tf_variable, tf.train.TrackableView(checkpoint).descendants())
    variables = [trackable for trackable in trackables if isinstance(trackable, tf.Variable)]
    return {
        f"variable {index} ({variable.name})": variable for index, variable in enumerate(variables)
    }
