"""Calls a Task's build methods, each from the same seed, and checks what they return."""

import dataclasses
from collections.abc import Collection, Sequence

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import keras_compat
from controller.data.sampling import Sampler
from controller.engine import microbatches
from controller.engine.eager.tracer import EagerTracer, require_one_thread
from controller.engine.inputs import kinds, sharding
from controller.engine.inputs.base import Input
from controller.engine.inputs.data_record import DataRecord
from controller.engine.inputs.epoch import Epoch
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.engine.kernels import choice
from controller.engine.kernels.choice import Kernels
from controller.engine.step.factory import StepFactory
from controller.engine.step.first_steps import FreezeHistory
from controller.engine.step.train_step import TrainStep
from controller.engine.tracer import Tracer
from controller.errors import ConfigError
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.solver import steps
from controller.task import InputContext, Task
from controller.types import Batch, Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Builder:
    """Makes a Task's inputs, model and steps, with an Experiment's settings.

    Attributes:
      epoch, data: These are told of the inputs, each time that they are built.
      may_compile: Whether evaluation may use XLA.
      fast_kernels: `Experiment.fast_kernels`.
      devices: This process's devices for evaluation and prediction.
      eager: Whether the steps run without a graph, whatever the model asks for.
      reseeds: Whether the global seeds are set before each part is built, so that leaving out
        one part, such as evaluation, changes no other.
      first_step: The step after which the training data begins.
      model_began_at: The step at which this model began, if the run has trained others before it.
    """

    task: Task
    step_factory: StepFactory
    replicas: Replicas
    sampler: Sampler
    seed: int
    precision: str
    batch_size: int
    eval_batch_size: int
    epoch: Epoch
    data: DataRecord
    may_compile: bool
    fast_kernels: bool | str
    devices: Sequence[str]
    eager: bool = False
    reseeds: bool = True
    first_step: int = 0
    model_began_at: int = 0

    def inputs(self, split: str) -> Input:
        """Calls `build_inputs`. Of the training data, it returns this worker's share."""
        self._reseed()
        context = sharding.WatchedContext(**vars(self._context(split)))
        with self.data.holdouts.in_force():
            value = self.task.build_inputs(split, context)
        inputs = kinds.as_input(value)
        if inputs is None:
            raise ConfigError(
                f"{type(self.task).__name__}.build_inputs must return a tf.data.Dataset, a "
                "keras.utils.PyDataset or a source such as controller.data.from_arrays(x, y), "
                f"not {type(value).__name__}."
            )
        if inputs.source is not None and len(inputs.source) == 0:
            raise ConfigError(f"The {split!r} data set is empty.")
        self.data.note(split, inputs)
        return self._for_this_worker(inputs, context) if split == TRAIN_SPLIT else inputs

    def training_reader(self, inputs: Input) -> TrainingReader:
        """Returns an endless reader of the training inputs, which begins after `first_step`."""
        return inputs.for_training(self._context(TRAIN_SPLIT), self.sampler, self.first_step)

    def one_pass(self, split: str, inputs: Input) -> PassReader:
        """Returns a reader of one pass over a split, for evaluation or prediction."""
        return inputs.one_pass(split, self._context(split).batch_size)

    def model(self) -> Model:
        """Calls `build_model`."""
        self._reseed()
        with keras_compat.computing_in(self.precision), self.replicas.scope():
            model = self.task.build_model()
        keras_compat.require_model(model)
        return model

    def tracer(self, model: Model) -> Tracer:
        """Returns what makes the model's steps: graphs, unless they are to run eagerly."""
        is_asked_for = self.eager or tf.config.functions_run_eagerly()
        if not (is_asked_for or self.step_factory.runs_eagerly(model)):
            return Tracer()
        require_one_thread(self.replicas)
        return EagerTracer(task=self.task, model=model, precision=self.precision)

    def kernels(self, model: Model, began_with: Kernels | None = None) -> Kernels:
        """Returns the kernels for a model that is built, which are any that its run began with."""
        if began_with:
            return choice.going_on(began_with)
        is_wanted = self.fast_kernels
        if is_wanted == "auto":
            is_wanted = self.step_factory.suits_fast_kernels(model)
        return choice.quickest() if is_wanted else Kernels.STOCK

    def call_once(self, model: Model, sample: Batch) -> None:
        """Makes the variables of a model that has none yet, and undoes what else the call did."""
        microbatch, _ = microbatches.cut(sample, 0, self.task.solver.rules.accumulation_steps)
        features, _, _ = steps.split_inputs(microbatch)
        rehearsing = self.tracer(model).rehearsing()
        with rehearsing, keras_compat.computing_in(self.precision), self.replicas.scope():
            steps.call_model(model, features, training=False)
        for state in keras_compat.recurrent_states(model):
            state.assign(tf.zeros_like(state))
        for metric in model.metrics:
            if metric.variables:  # Keras 3 lists those that `compile` has yet to build.
                metric.reset_state()

    def make_train_step(
        self,
        model: Model,
        reader: TrainingReader,
        *,
        frozen: Collection[str],
        history: FreezeHistory,
        began_with: Kernels | None,
    ) -> TrainStep:
        """Traces the training step, with any kernels that the run `began_with`."""
        with keras_compat.computing_in(self.precision):
            return self.step_factory.make_train_step(
                model=model,
                reader=reader,
                replicas=self.replicas,
                frozen=frozen,
                history=history,
                # A generator counts up from its seed, so this goes above the counter's 128 bits.
                seed=(self.first_step << 32 | self.seed) << 128,
                tracer=self.tracer(model),
                kernels=self.kernels(model, began_with),
            )

    def _for_this_worker(self, inputs: Input, context: sharding.WatchedContext) -> Input:
        workers = self.replicas.workers
        is_dealt = False
        if workers.count > 1 and inputs.source is None:
            fingerprint = self.data.fingerprint(TRAIN_SPLIT)
            is_dealt = sharding.is_same_everywhere(inputs, fingerprint, context, workers)
        self.epoch.note(inputs, workers, is_dealt=is_dealt)
        return inputs.shard_for_worker(workers) if is_dealt else inputs

    def _reseed(self) -> None:
        if self.reseeds:
            keras_compat.seed_everything(self.seed)

    def _context(self, split: str) -> InputContext:
        if split != TRAIN_SPLIT:  # Whole batches are dealt out, so the pipeline need not shard.
            return InputContext(batch_size=self.eval_batch_size, seed=self.seed)
        workers = self.replicas.workers
        return InputContext(
            batch_size=self.batch_size // workers.count,
            seed=self.seed,
            shard_index=workers.index,
            num_shards=workers.count,
            training=True,
        )
