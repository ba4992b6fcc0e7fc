"""The Orbit trainer for a Task."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.errors import ConfigError
from controller.runners import finite, graphs, keras_compat
from controller.runners.base import Snapshot, Trainer
from controller.runners.feeds import Feed
from controller.runners.state import TrainingState
from controller.runners.summaries import SummaryGate
from controller.runners.tally import Tally
from controller.task import Task

_log = logging.getLogger("epicycle")

# A larger weight is checked for NaN once a loop, and not after every step.
_MAX_ELEMENTS_CHECKED_EACH_STEP = 1 << 20


class TaskTrainer(Trainer):
    """Traces everything when it is made, so that a broken step fails before anything is written."""

    def __init__(self, task: Task, model: Any, feed: Feed, batch_size: int) -> None:
        self.model = model
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.summaries = SummaryGate(self.step)
        self._task, self._feed, self._batch_size = task, feed, batch_size
        self._optimizer = task.build_optimizer(model)
        if isinstance(self._optimizer, Mapping):
            self._optimizers = {f"/{name}": each for name, each in self._optimizer.items()}
        else:
            self._optimizers = {"": self._optimizer}
            if model.built:
                keras_compat.build_optimizer(self._optimizer, model.trainable_variables)
        self._tally = Tally(task.build_metrics(training=True))
        with tf.device("cpu:0"):
            self._is_halted = tf.Variable(False, trainable=False)
        self._last_loss = tf.Variable(0.0, dtype=tf.float64, trainable=False)

        with self.summaries.gating():
            self._update = tf.function(self._trace_update).get_concrete_function(feed.spec)
        _warn_of_stateful_randomness(self._update)
        self._tally.drop_idle_metrics(self._update, "train_step")
        self.state = TrainingState(
            self.step,
            model,
            task,
            self._optimizers,
            self._tally,
            used=[each for each in self._update.variables if each is not self.summaries.open_steps],
        )
        self._weights_check = finite.FiniteCheck(self.state.weights)
        self._state_check = finite.FiniteCheck(self.state.weights | self.state.of_optimizers)
        self._loop = tf.function(self._trace_loop, autograph=False).get_concrete_function(
            feed.iterator, tf.TensorSpec([], tf.int64)
        )

    def advance(self, num_steps: int) -> int:
        try:
            first, last, loss, looks_finite = self._loop(
                self._feed.iterator, tf.constant(num_steps, tf.int64)
            )
        except tf.errors.OpError:
            self._feed.explain_failure(self.read_step())
            raise
        first, last = int(first), int(last)
        if not looks_finite:
            if not math.isfinite(loss):
                raise finite.diverged("the loss", f"at step {last}")
            finite.require_finite(self._checked_each_step(), f"at step {last}")
            self._weights_check.require(finite.during(first, last))
        return last - first

    def halt(self) -> None:
        self._is_halted.assign(True)

    def averages(self) -> dict[str, float]:
        if not self.has_averages():
            return {}
        rates = {
            f"learning_rate{suffix}": float(keras_compat.learning_rate(optimizer))
            for suffix, optimizer in self._optimizers.items()
        }
        return {**self._tally.results(), "learning_rate": next(iter(rates.values())), **rates}

    def peek_averages(self) -> dict[str, float]:
        return self._tally.means()

    def has_averages(self) -> bool:
        return self._tally.counts()[0] > 0

    def reset_averages(self) -> None:
        self._tally.reset()

    def examples_per_step(self) -> float:
        steps, examples = self._tally.counts()
        return examples / steps

    def snapshot(self) -> Snapshot:
        self._state_check.require(f"by step {self.read_step()}")
        write = self.state.freeze(self._feed.snapshot())
        state = {"batch_size": self._batch_size, **self.state.describe()}
        return Snapshot(write, state, is_frozen=True)

    def restore(self, checkpoint: Checkpoint, state: Any) -> None:
        if not state or "batch_size" not in state:
            raise ConfigError(f"{checkpoint.prefix} was not saved from a Task.")
        reader = TensorReader(checkpoint.prefix)
        self.state.restore(reader, state)
        self._feed.restore(reader, checkpoint.step, state["batch_size"])

    def _trace_update(self, inputs: Any) -> tf.Tensor:
        step = self.step.assign_add(1)
        logs = self._task.train_step(inputs, self.model, self._optimizer)
        # A step counts once, whether it skipped an optimizer's update or made two.
        for optimizer in self._optimizers.values():
            keras_compat.iterations(optimizer).assign(step)
        scalars = self._tally.add(inputs, logs)
        if "loss" not in scalars:
            raise ConfigError(
                f"{type(self._task).__name__}.train_step must return a scalar 'loss', such as "
                f"the sum of its losses. Its scalars are {sorted(scalars)}."
            )
        return scalars["loss"]

    def _trace_loop(self, iterator: Any, num_steps: tf.Tensor) -> list[tf.Tensor]:
        def take_step(inputs: Any) -> tf.Tensor:
            loss = self._last_loss.assign(self._update(inputs))
            is_finite = finite.sums_are_finite([loss, *self._checked_each_step().values()])
            return is_finite & ~self._is_halted

        first = self.step.read_value()
        self._feed.loop(iterator, first, first + num_steps, take_step)
        loss = self._last_loss.read_value()
        looks_finite = finite.sums_are_finite([loss, *self._weights_check.watched.values()])
        return [first, self.step.read_value(), loss, looks_finite]

    def _checked_each_step(self) -> dict[str, tf.Variable]:
        return {
            name: weight
            for name, weight in self._weights_check.watched.items()
            if weight.shape.num_elements() <= _MAX_ELEMENTS_CHECKED_EACH_STEP
        }


def _warn_of_stateful_randomness(update: Any) -> None:
    if found := sorted(graphs.ops_in(update) & graphs.STATEFUL_RANDOM_OPS):
        _log.warning(
            "The training step uses random ops whose state cannot be saved (%s), so after a "
            "restart the weights will differ from an unbroken run's. To resume exactly, draw from "
            "a tf.random.Generator or a keras.random.SeedGenerator kept on the model or the Task.",
            ", ".join(found),
        )
