"""Calls a Task's build methods, each from the same seed, and checks what they return."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import keras_compat
from controller.compat.keras_compat import PY_DATASETS
from controller.data.pipelines import Stream
from controller.data.sampling import Sampler
from controller.data.source import Source, is_in_memory, order_of
from controller.engine import microbatches
from controller.engine.inputs import sharding
from controller.engine.inputs.data_record import DataRecord
from controller.engine.inputs.dataset_feed import DatasetFeed
from controller.engine.inputs.epoch import Epoch
from controller.engine.inputs.feeds import Feed
from controller.engine.inputs.passes import Pass, make_pass
from controller.engine.inputs.py_dataset_feed import PyDatasetFeed
from controller.engine.inputs.source_feeds import BlockFeed, StreamFeed
from controller.engine.step.first_steps import History
from controller.engine.step.task_step import TaskStep
from controller.errors import ConfigError
from controller.keras_fit.array_epochs import InEpochs
from controller.keras_fit.epochs_feed import EpochsFeed
from controller.keras_fit.keras_task import KerasTask
from controller.keras_fit.step import KerasStep
from controller.solver import steps
from controller.task import InputContext, Task

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Builder:
    task: Task
    replicas: Replicas
    sampler: Sampler
    seed: int
    precision: str
    batch_size: int
    eval_batch_size: int
    epoch: Epoch
    data: DataRecord
    may_compile: bool = False  # Whether evaluation may use XLA.
    devices: Sequence[str] = ()  # This process's, for evaluation and prediction.
    first_step: int = 0  # After which the training data begins.
    model_began_at: int = 0  # Later than 0 if `fit` has trained other models in the run.

    def inputs(self, split: str) -> Any:
        self._seed_afresh()
        context = sharding.WatchedContext(**vars(self._context(split)))
        with self.data.holdouts.in_force():
            inputs = self.task.build_inputs(split, context)
        if not isinstance(inputs, (Source, InEpochs, tf.data.Dataset, *PY_DATASETS)):
            raise ConfigError(
                f"{type(self.task).__name__}.build_inputs must return a tf.data.Dataset, a "
                "keras.utils.PyDataset or a source such as controller.data.from_arrays(x, y), "
                f"not {type(inputs).__name__}."
            )
        if isinstance(inputs, Source) and len(inputs) == 0:
            raise ConfigError(f"The {split!r} data set is empty.")
        self.data.note(split, inputs.source if isinstance(inputs, InEpochs) else inputs)
        return self._for_this_worker(inputs, context) if split == "train" else inputs

    def _for_this_worker(self, inputs: Any, context: sharding.WatchedContext) -> Any:
        workers = self.replicas.workers
        is_dealt = (
            workers.count > 1
            and not isinstance(inputs, Source | InEpochs)
            and sharding.is_same_everywhere(
                inputs, self.data.fingerprint("train"), context, workers
            )
        )
        self.epoch.note(inputs, workers, is_dealt=is_dealt)
        return sharding.dealt(inputs, workers) if is_dealt else inputs

    def feed(self, inputs: Any) -> Feed:
        if isinstance(inputs, InEpochs):
            self.sampler.require_default("a KerasTask takes each example once an epoch")
            return EpochsFeed(inputs, self.first_step)
        return _make_feed(inputs, self._context("train"), self.sampler, self.first_step)

    def one_pass(self, split: str, inputs: Any) -> Pass:
        inputs = inputs.source if isinstance(inputs, InEpochs) else inputs
        return make_pass(split, inputs, self._context(split).batch_size)

    def model(self) -> Any:
        self._seed_afresh()
        with keras_compat.computing_in(self.precision), self.replicas.scope():
            model = self.task.build_model()
        keras_compat.require_model(model)
        if self.precision not in ("float32", model.compute_dtype):
            _log.warning("Experiment.precision has no effect: the model has a dtype of its own.")
        return model

    def call_once(self, model: Any, sample: Any) -> None:
        """Makes the variables of a model that has none yet."""
        microbatch, _ = microbatches.cut(sample, 0, self.task.solver.rules.accumulation_steps)
        features, _, _ = steps.split_inputs(microbatch)
        with keras_compat.computing_in(self.precision), self.replicas.scope():
            steps.call_model(model, features, training=False)
        for state in keras_compat.recurrent_states(model):
            state.assign(tf.zeros_like(state))
        for metric in model.metrics:
            if metric.variables:  # Keras 3 lists those that `compile` has yet to build.
                metric.reset_state()

    def step(self, model: Any, feed: Feed, frozen: Collection[str], history: History) -> TaskStep:
        with keras_compat.computing_in(self.precision):
            if isinstance(self.task, KerasTask):
                # Its optimizer is the model's own, and a script that thaws a layer compiles anew.
                return KerasStep(self.task, model, feed, self.replicas, frozen, History())
            return TaskStep(self.task, model, feed.spec, self.replicas, frozen, history)

    def _seed_afresh(self) -> None:
        """For each part, so that leaving out evaluation changes nothing else."""
        keras_compat.seed_everything(self.seed)

    def _context(self, split: str) -> InputContext:
        if split != "train":  # Whole batches are dealt out, so the pipeline need not shard.
            return InputContext(batch_size=self.eval_batch_size, seed=self.seed)
        workers = self.replicas.workers
        return InputContext(
            batch_size=self.batch_size // workers.count,
            seed=self.seed,
            shard_index=workers.index,
            num_shards=workers.count,
            training=True,
        )


def _make_feed(inputs: Any, context: InputContext, sampler: Sampler, first_step: int) -> Feed:
    """A pipeline or a PyDataset gives its first batch after `first_step` steps."""
    if not isinstance(inputs, Source):
        is_pipeline = isinstance(inputs, tf.data.Dataset)
        kind = "tf.data.Dataset" if is_pipeline else "PyDataset"
        sampler.require_default(f"build_inputs returns a {kind}, not a source")
        return (DatasetFeed if is_pipeline else PyDatasetFeed)(inputs, context, first_step)
    shard = (context.shard_index, context.num_shards)
    stream = Stream(inputs, order_of(inputs, sampler), context.batch_size, context.seed, *shard)
    return (BlockFeed if is_in_memory(inputs) else StreamFeed)(stream)
