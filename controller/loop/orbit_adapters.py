"""Adapts hand-written Orbit trainers and evaluators to the Controller."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import orbit
import tensorflow as tf

from controller.checkpoints import nests
from controller.checkpoints.manifest import Checkpoint
from controller.compat.variables import tf_variable
from controller.errors import ConfigError
from controller.records.checkpoint_state import CheckpointState
from controller.runners import finite
from controller.runners.base import Evaluator, Snapshot, Trainer, flatten_metrics
from controller.runners.summaries import SummaryGate
from controller.support import layout


def managed_trainer(trainer: Any, step: Any, checkpoint: tf.train.Checkpoint | None) -> Trainer:
    if isinstance(trainer, Trainer):
        return trainer
    if step is None or checkpoint is None:
        raise ConfigError(
            "With a trainer of your own, Controller needs `global_step`, the variable that counts "
            "its steps, and `checkpoint`, a tf.train.Checkpoint of all its state."
        )
    return _PlainTrainer(trainer, tf_variable(step), checkpoint)


def managed_evaluators(evaluators: Mapping[str, Any]) -> dict[str, Evaluator]:
    """Leaves out a split that another process scores."""
    for split in evaluators:
        check_split_name(split)
    return {
        split: each if isinstance(each, Evaluator) else _PlainEvaluator(each)
        for split, each in evaluators.items()
        if each is not None
    }


def check_split_name(split: Any) -> None:
    if (
        not isinstance(split, str)
        or not re.fullmatch(r"\w[\w .+-]*", split)
        or len(split.encode()) > 255
    ):
        raise ConfigError(f"An evaluation split names a folder, which {split!r} cannot.")
    if layout.is_taken(split):
        raise ConfigError(
            f"The run directory already uses the name {split!r}. "
            f"Call that evaluation split something else, such as 'eval_{split}'."
        )


class _PlainTrainer(Trainer):
    """Averages what each loop returns, weighted by the loop's length."""

    def __init__(
        self, trainer: orbit.AbstractTrainer, step: tf.Variable, checkpoint: tf.train.Checkpoint
    ) -> None:
        self.step = step
        self.summaries = SummaryGate(step)
        self._trainer, self.optimizer = trainer, getattr(trainer, "optimizer", None)
        self._checkpoint = checkpoint
        self._finite = finite.FiniteCheck(_variables_in(checkpoint))
        self._totals: dict[str, tuple[float, int]] = {}

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        first, count = int(self.step), int(num_steps)
        with self.summaries.gating():
            logs = flatten_metrics(self._trainer.train(num_steps))
        if (last := int(self.step)) != first + count:
            raise ConfigError(
                f"train({count}) took global_step from {first} to {last}. "
                "It must add one for each step."
            )
        if not math.isfinite(logs.get("loss", 0.0)):
            raise finite.diverged("the loss", finite.during(first, last))
        self._finite.require(finite.during(first, last))
        self._totals = self._totals if keep_averages else {}
        for name, value in logs.items():
            total, steps = self._totals.get(name, (0.0, 0))
            self._totals[name] = (total + value * count, steps + count)
        return {name: total / steps for name, (total, steps) in self._totals.items()}

    def snapshot(self, extra: Any = None) -> Snapshot:
        self._finite.require(f"by step {int(self.step)}")
        state = {"totals": nests.encode(self._totals, "averages")}
        return Snapshot(self._checkpoint.write, state, is_frozen=False)

    def restore(self, checkpoint: Checkpoint) -> None:
        state = CheckpointState.of(checkpoint).trainer
        if not state or "totals" not in state:
            raise ConfigError(f"{checkpoint.prefix} was not saved from a hand-written trainer.")
        try:
            self._checkpoint.read(checkpoint.prefix).assert_existing_objects_matched()
        except (AssertionError, ValueError) as error:
            raise ConfigError(f"{checkpoint.prefix} does not fit: {error}") from error
        self.step.assign(checkpoint.step)
        self._totals = nests.decode(state["totals"])


class _PlainEvaluator(Evaluator):
    def __init__(self, evaluator: orbit.AbstractEvaluator) -> None:
        self._evaluator = evaluator
        self.summaries = SummaryGate()

    def evaluate(
        self, num_steps: Any, *, step: int | None = None, should_stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        self.summaries.step.assign(step or 0)
        with self.summaries.recording_now():
            return flatten_metrics(self._evaluator.evaluate(tf.constant(num_steps, tf.int32)))


def _variables_in(checkpoint: tf.train.Checkpoint) -> dict[str, tf.Variable]:
    found = map(tf_variable, tf.train.TrackableView(checkpoint).descendants())
    variables = [each for each in found if isinstance(each, tf.Variable)]
    return {f"variable {index} ({each.name})": each for index, each in enumerate(variables)}
