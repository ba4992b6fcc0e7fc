"""One training step: a global batch, cut into a microbatch for each replica and accumulation step.

`TrainStep._take_step` is the step. It leads to `_train_on_microbatch`, which calls the Task's own
`train_step`. A subclass says which optimizers that is given, and how its logs are added up.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from controller.cluster import devices
from controller.cluster.replicas import Replicas
from controller.cluster.workers import Channel
from controller.compat import (
    eager_private,
    keras_compat,
    lookups,
    optimizers_private,
    tf_private,
)
from controller.compat.variables import handles_of, tf_variable
from controller.engine import microbatches
from controller.engine.inputs.reader import TrainingReader
from controller.engine.kernels import choice
from controller.engine.kernels.choice import Kernels
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.engine.step import freezing
from controller.engine.step.first_steps import FreezeHistory
from controller.engine.step.metric_accumulator import MetricAccumulator
from controller.engine.step.unused_settings import UnusedSettings
from controller.engine.tracer import Argument, Surroundings, Tracer, with_state_made_aside
from controller.errors import ConfigError
from controller.exact import scatters, step_draws
from controller.runners.summaries import SummaryGate
from controller.solver import late_start, weighted
from controller.solver.gradient_norm import GradientNorm
from controller.solver.rate_multiplier import RateMultiplier
from controller.solver.updater import Updater, is_kernel
from controller.task import Task
from controller.types import Batch, BatchSpec, ConcreteFunction, Logs, Metric, Model, Optimizer

_SEEDS_APART = 1_000_003

# The optimizer that a Task's train_step is given: an Updater, or a dict of them.
GivenOptimizer = Updater | Mapping[str, Updater]
TaskFunction = Callable[[Batch, Model, GivenOptimizer], Logs]
# Takes a step on a batch, and returns the loss.
Update = Callable[[Batch], tf.Tensor]
# Traces a function of a batch, and of any further `Argument`s.
_Trace = Callable[..., ConcreteFunction]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptimizers:
    """The optimizers of a step.

    Attributes:
      for_hooks: The Keras optimizer, or the dict of them, that hooks see.
      for_task: What the Task's `train_step` is given.
      updaters: By the suffix of their keys and curves: "" for a lone optimizer, else "/<name>".
      norms: The averages of their gradient norms, by the same suffixes, if those are logged.
    """

    for_hooks: Optimizer | Mapping[str, Optimizer]
    for_task: GivenOptimizer
    updaters: dict[str, Updater]
    norms: dict[str, GradientNorm]


class Traces(NamedTuple):
    """The traced step, and the same for the steps before `Solver.unfreeze_at`, if that is set."""

    usual: ConcreteFunction
    while_frozen: ConcreteFunction

    def pick(self, *, is_frozen: bool) -> ConcreteFunction:
        return self.while_frozen if is_frozen else self.usual


class _Microbatch(NamedTuple):
    """What one replica trains on at once, with its size and its share of the global batch."""

    batch: Batch
    size: tf.Tensor
    share: tf.Tensor


class TrainStep(abc.ABC):
    """A step that is traced when it is made, so that a broken one fails before anything is written.

    Args:
      frozen: The keys of the variables that `Solver.freeze` names.
      history: When each variable began to train, if the run goes on from a checkpoint.
      seed: Decides what `tf.random` draws in the step.
      tracer: Makes the step's functions, which are graphs unless the step runs eagerly.
      kernels: Those that it is traced and run with.

    Attributes:
      count: The number of steps taken.
      draws: The generator that `tf.random` draws from in the step.
      function: Takes this worker's batch. It returns this worker's part of the mean loss, and
        whether the batch's ids were in range, which TensorFlow works out only if it is used.
      while_frozen: The same, for the steps before `Solver.unfreeze_at`.
      optimizers: Every Keras optimizer, also those that the model or the Task holds.
      first_steps: By key, the step after which each variable first trains, unless that is 0.
      weighted_losses: How many of its losses are divided by a sum of weights.
    """

    def __init__(
        self,
        *,
        task: Task,
        model: Model,
        reader: TrainingReader,
        replicas: Replicas,
        frozen: Collection[str],
        history: FreezeHistory,
        seed: int,
        tracer: Tracer,
        kernels: Kernels,
    ) -> None:
        self.tracer = tracer
        self.kernels = kernels
        self._seed = seed
        self._task = task
        self._model = model
        self._reader = reader
        self._replicas = replicas
        self._rules = task.solver.rules
        self._frozen = frozen
        self._always_frozen = frozen if task.solver.unfreeze_at is None else ()
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)
        with replicas.scope():
            self.draws = tf.random.Generator.from_seed(seed)
        self.summaries = SummaryGate(self.count)
        self.accumulator = self._make_accumulator()
        self.accumulation_steps = self._rules.accumulation_steps
        self.parts = ModelParts(model, task)
        shared_seeds = filter(keras_compat.is_shared_seed, self.parts.variables.values())
        self._shared_seeds = list(shared_seeds) if replicas.count > 1 else []
        self.first_steps = history.going_on(self.parts, frozen, task.solver.unfreeze_at)

        with freezing.frozen(self.parts, self._always_frozen):
            built = self._build_optimizers()
        self.optimizer = built.for_hooks
        self.updaters = built.updaters
        self.norms = built.norms
        self._given_optimizer = built.for_task
        ours = [updater.keras_optimizer for updater in self.updaters.values()]
        self.optimizers = [*ours, *self.parts.optimizers.values()]
        self.rate_multiplier = RateMultiplier(self.optimizers)

        self.weighted_losses = 0  # Tracing counts them.
        self._kept_alive: list[Sequence[tf.Variable]] = []  # A function's hold on them is weak.
        unused = UnusedSettings(model)
        with unused.watching():
            self.function, self.while_frozen = self.traced()
        self.accumulator.drop_idle_metrics(self.function, "train_step")
        task.solver.losses.require_produced(type(task).__name__)
        unused.warn(task, self.function)
        if keras_compat.recurrent_states(model) and replicas.count * self.accumulation_steps > 1:
            raise ConfigError(
                "A stateful RNN keeps one state, which replicas and accumulation steps would use "
                "for other examples. Train it on one replica, with no accumulation."
            )

    @property
    @abc.abstractmethod
    def metrics(self) -> Sequence[Metric]:
        """The metrics that it reports."""

    @property
    @abc.abstractmethod
    def is_stock(self) -> bool:
        """Whether it is the library's own step, whose gradients follow from its loss."""

    @property
    @abc.abstractmethod
    def gives_own_loss(self) -> bool:
        """Whether the loss that `function` returns is that of its batch alone."""

    @abc.abstractmethod
    def ema_decay(self) -> float | None:
        """Returns the decay of the moving average that Epicycle keeps of the weights, if any."""

    @abc.abstractmethod
    def _make_accumulator(self) -> MetricAccumulator:
        """Returns what adds up the logs and metrics of the steps."""

    @abc.abstractmethod
    def _build_optimizers(self) -> StepOptimizers:
        """Makes the optimizers and their slots."""

    @abc.abstractmethod
    def _charted_optimizers(self) -> dict[str, Optimizer]:
        """Returns the optimizers whose learning rates are curves, by the curve's suffix."""

    def why_not_compiled_on_gpu(self) -> str | None:
        """Returns any reason that the user has given against XLA, other than our own setting."""
        return None

    def traced(
        self,
        batch_spec: BatchSpec = None,
        *,
        for_xla: bool = False,
        train_step: TaskFunction | None = None,
    ) -> Traces:
        """Traces the step anew.

        Args:
          batch_spec: In place of the reader's.
          for_xla: A recurrent layer traces differently for XLA.
          train_step: In place of the Task's.
        """
        self._train_step = train_step or self._task_function()
        batch = Argument.batch_of(self._reader)
        if batch_spec is not None:
            batch = batch._replace(spec=batch_spec)

        def trace(function: Callable[..., object], *others: Argument) -> ConcreteFunction:
            if self._is_first_trace_final():
                function = with_state_made_aside(function)
            return self.tracer.trace(function, batch, *others, jit_compile=for_xla or None)

        usual = while_frozen = self._traced_without(self._always_frozen, trace)
        if self._frozen and not self._always_frozen:
            while_frozen = self._traced_without(self._frozen, trace)
        self._kept_alive += [usual.variables, while_frozen.variables]
        return Traces(usual, while_frozen)

    @functools.cached_property
    def refusing_function(self) -> ConcreteFunction:
        """The step in a form that raises for an id or a label that is out of range.

        On a CPU that is `function` itself. A GPU needs assertions, too slow to train with.
        """
        if self._replicas.kind != "GPU":
            return self.function
        task_function = self._task_function()

        def refusing(batch: Batch, model: Model, optimizer: GivenOptimizer) -> Logs:
            logs = task_function(batch, model, optimizer)
            lookups.refuse_out_of_range(logs)
            return logs

        return self.traced(train_step=refusing).usual

    def lasting_variables(self) -> list[tf.Variable]:
        """Returns those that the step uses and that carry over to the next, in order of use."""
        sums = [total for updater in self.updaters.values() for total in updater.accumulators]
        passing = handles_of([*sums, self.summaries.open_steps, self.rate_multiplier.variable])
        used = tf_private.variables_used_by(self.function)
        return [self._replicas.whole_variable(v) for v in used if id(v.handle) not in passing]

    def optimizer_that_only_calls(self, function: Callable[..., None]) -> GivenOptimizer:
        """Returns an optimizer for `train_step` that hands the gradients to `function` instead."""
        return tf.nest.map_structure(
            lambda updater: updater.with_gradients_sent_to(function), self._given_optimizer
        )

    def rates_and_scales(self) -> dict[str, tf.Tensor]:
        """Returns the learning rates and the loss scales, by the names of their curves."""
        settings: dict[str, tf.Tensor] = {}
        for suffix, optimizer in self._charted_optimizers().items():
            rate = tf.multiply(keras_compat.learning_rate(optimizer), self.rate_multiplier.variable)
            settings.setdefault("learning_rate", rate)
            settings[f"learning_rate{suffix}"] = rate
        for suffix, updater in self.updaters.items():
            if updater.loss_scale:
                settings[f"loss_scale{suffix}"] = updater.loss_scale.scale.read_value()
        return settings

    def _task_function(self) -> TaskFunction:
        """Returns the function that trains on one microbatch."""
        return tf_private.with_autograph(self._task.train_step)

    def _is_first_trace_final(self) -> bool:
        """Returns whether the trace that makes the slots and the metrics is as a second would be.

        That is not so with Keras's LossScaleOptimizer, whose scale is a constant until it is built.
        """

        def is_plain(optimizer: Optimizer) -> bool:
            is_wrapper = keras_compat.parts_of(optimizer) != [optimizer]
            return keras_compat.is_stock_class(type(optimizer)) and not is_wrapper

        return self.is_stock and all(map(is_plain, self.optimizers))

    def _steps_taken(self, optimizer: Optimizer) -> tf.Tensor:
        # Our own optimizers count the steps, and on each replica's device.
        if any(optimizer is updater.keras_optimizer for updater in self.updaters.values()):
            return tf.cast(tf.convert_to_tensor(keras_compat.iterations(optimizer)), tf.int64)
        return self.count - 1

    @contextlib.contextmanager
    def _settings(self, frozen: Collection[str]) -> Iterator[None]:
        """Within it, a step follows the run's settings and leaves the `frozen` variables alone."""
        variables = self.parts.variables
        for updater in self.updaters.values():
            updater.freeze_variables(variables[key] for key in frozen)
        first_steps = {
            handle: step
            for key, step in self.first_steps.items()
            if step and key in variables
            for handle in handles_of([variables[key]])
        }
        with (
            self.summaries.gating(),
            self.rate_multiplier.scaling_schedules(),
            scatters.in_order() if devices.is_on_cpu() else contextlib.nullcontext(),
            choice.tracing_with(self.kernels, self.optimizers),
            late_start.counting_from(first_steps, self.optimizers, self._steps_taken),
            freezing.frozen(self.parts, frozen),
        ):
            yield

    def _may_write(self, frozen: Collection[str]) -> list[tf.Variable]:
        """Returns what a step may train, although the one that was tried took another branch."""
        left_alone = handles_of(self.parts.variables[key] for key in frozen)
        trainable = self._model.trainable_variables if self._model.built else []
        variables = [each for each in trainable if left_alone.isdisjoint(handles_of([each]))]
        compiled = getattr(self._model, "optimizer", None)
        for optimizer in self.optimizers:
            is_built = eager_private.is_built(optimizer)
            if is_built and optimizer is not compiled:
                variables += optimizers_private.optimizer_variables(optimizer)
        return list(map(tf_variable, variables))

    def _traced_without(self, frozen: Collection[str], trace: _Trace) -> ConcreteFunction:
        """Traces a step that leaves the `frozen` variables alone."""
        variables = self.parts.variables
        surroundings = Surroundings(
            settings=functools.partial(self._settings, frozen),
            draws=self.draws,
            seed=self._seed >> 128,
            position=lambda: int(self.count),
            may_write=functools.partial(self._may_write, frozen),
        )
        with surroundings.settings():
            function = self.tracer.within(self._trace_whole_step(trace), surroundings)
        if frozen:
            written = tf_private.variables_used_by(function, written=True)
            thawed = (v for key, v in variables.items() if v.trainable and key not in frozen)
            if handles_of(written).isdisjoint(handles_of(thawed)):
                raise ConfigError("Solver.freeze leaves nothing to train.", setting="Solver.freeze")
        return function

    def _trace_whole_step(self, trace: _Trace) -> ConcreteFunction:
        def with_metrics(function: ConcreteFunction) -> ConcreteFunction:
            is_replicated = self._replicas.count > 1
            return self.accumulator.around(function, self._model, is_replicated=is_replicated)

        if self.accumulation_steps == 1:
            return with_metrics(trace(self._take_step))
        # A loop's body may not make variables, so the bodies are traced by themselves first.
        index = Argument.like(tf.constant(0))
        examples = Argument.like(tf.constant(self._reader.batch_size, tf.float64))
        # Their number is not known yet, so in a trial each microbatch goes by its own weights.
        weights = Argument(tf.TensorSpec([None], tf.float32), lambda: None)
        self._accumulate = with_metrics(trace(self._accumulate_once, index, examples, weights))
        if self.weighted_losses:
            self._weigh = trace(self._weigh_microbatches, index)
        return trace(self._take_accumulating_step)

    def _take_step(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes one step. It returns the loss, and whether the batch's ids were in range."""
        step = self.count.assign_add(1)
        by_replica = self._microbatches(batch, 0, self._global_size(batch))
        ratios: list[list[weighted.Ratio]] = []
        train = functools.partial(self._train_on_microbatch, None, ratios)
        all_logs = self._replicas.run(train, by_replica)
        loss = self._add_up(all_logs, ratios, by_replica, is_first=True)
        return self._end_step(step, loss)

    def _take_accumulating_step(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Works like `_take_step`, but adds up the gradients of several microbatches in a row."""
        step = self.count.assign_add(1)
        examples = self._global_size(batch)
        weights = self._weights_of_step(batch)
        loss = self._summed_over_accumulation(
            lambda index: self._accumulate(batch, index, examples, weights),
            tf.constant(0, tf.float64),
        )
        self._replicas.run(self._apply_accumulated, [0] * self._replicas.local_count)
        return self._end_step(step, loss)

    def _accumulate_once(
        self, batch: Batch, index: tf.Tensor, examples: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        """Trains each replica on its microbatch, and returns their part of the step's loss.

        Args:
          index: Which accumulation step this is.
          examples: The size of the global batch.
          weights: The step's sum of weights for each weighted loss.
        """
        by_replica = self._microbatches(batch, index, examples)
        ratios: list[list[weighted.Ratio]] = []
        train = functools.partial(self._train_on_microbatch, weights, ratios)
        with self.summaries.only_if(index == 0):
            all_logs = self._replicas.run(train, by_replica)
        return self._add_up(all_logs, ratios, by_replica, is_first=index == 0)

    def _microbatches(
        self, batch: Batch, index: tf.Tensor, examples: tf.Tensor
    ) -> list[_Microbatch]:
        """Returns each replica's microbatch of accumulation step `index`."""
        return [
            _Microbatch(batch=microbatch, size=size, share=tf.cast(size, tf.float64) / examples)
            for microbatch, size in self._cut(batch, index)
        ]

    def _train_on_microbatch(
        self,
        weights: tf.Tensor | None,
        all_ratios: list[list[weighted.Ratio]],
        microbatch: _Microbatch,
    ) -> Logs:
        """Calls the Task's `train_step` on one replica.

        Args:
          weights: Under accumulation, the step's sum of weights for each weighted loss.
          all_ratios: It appends its weighted losses. The replicas are traced in order.
        """

        def divisor(number: int, own_weight: tf.Tensor) -> tf.Tensor:
            """Returns what makes the microbatches' losses, averaged by share, the step's loss."""
            part = tf.cast(microbatch.share, tf.float32)
            if weights is not None:
                return weights[number] * part
            context = tf.distribute.get_replica_context()
            return context.all_reduce("SUM", own_weight * tf.sign(part)) * part

        is_whole = self._replicas.count * self.accumulation_steps == 1
        optimizer = tf.nest.map_structure(
            lambda updater: updater.for_microbatch(None if is_whole else microbatch.share),
            self._given_optimizer,
        )
        penalty = self._weight_penalty()
        with self._own_seeds(), weighted.collecting(None if is_whole else divisor) as ratios:
            logs = self._train_step(microbatch.batch, self._model, optimizer)
        all_ratios.append(ratios)
        if penalty is not None and isinstance(logs, Mapping) and "loss" in logs:
            total = tf.cast(logs["loss"], tf.float32) + penalty
            logs = {**logs, "loss": total, "weight_decay": penalty}
        return logs

    def _add_up(
        self,
        all_logs: Sequence[Logs],
        ratios: list[list[weighted.Ratio]],
        by_replica: list[_Microbatch],
        is_first: tf.Tensor | bool,
    ) -> tf.Tensor:
        """Adds each replica's logs to the metrics, and returns their part of the step's loss."""
        self.weighted_losses = len(ratios[0])
        may_be_empty = len(by_replica) * self.accumulation_steps > 1
        losses = []
        for replica, (logs, microbatch) in enumerate(zip(all_logs, by_replica, strict=True)):
            opens_step = replica == 0 and self._replicas.workers.is_chief and is_first
            scalars = self.accumulator.add(
                logs, ratios[replica], microbatch.size, opens_step, may_be_empty=may_be_empty
            )
            if "loss" not in scalars:
                raise ConfigError(
                    f"{type(self._task).__name__}.train_step must return a scalar 'loss', such as "
                    f"the sum of its losses. Its scalars are {sorted(scalars)}."
                )
            losses.append(scalars["loss"] * microbatch.share)
        return tf.add_n(losses)

    def _end_step(self, step: tf.Tensor, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # A step counts once, whether it skipped an optimizer's update or made two.
        for updater in self.updaters.values():
            keras_compat.iterations(updater.keras_optimizer).assign(step)
        if self._replicas.kind == "GPU":
            return loss, lookups.all_ids_are_in_range(loss)
        return loss, lookups.ids_are_in_range(loss)

    def _apply_accumulated(self, _: int) -> None:
        for updater in self.updaters.values():
            updater.apply_accumulated()

    def _summed_over_accumulation(
        self, function: Callable[[tf.Tensor], tf.Tensor], zero: tf.Tensor
    ) -> tf.Tensor:
        _, total = tf.while_loop(
            lambda index, _: index < self.accumulation_steps,
            lambda index, total: (index + 1, total + function(index)),
            (0, zero),
            parallel_iterations=1,
        )
        return total

    def _weights_of_step(self, batch: Batch) -> tf.Tensor:
        """Returns the sum of the weights of each weighted loss, over the whole step.

        The first microbatch needs that before the last has been run, so all are rehearsed.
        TensorFlow skips whatever the sums do not depend on, if it has no effect.
        """
        zero = tf.zeros(self.weighted_losses)
        if not self.weighted_losses:
            return zero
        with Rollback(self._weigh).undoing():
            own = self._summed_over_accumulation(functools.partial(self._weigh, batch), zero)
        return self._replicas.workers.total(own, Channel.LOSS_WEIGHTS)

    def _weigh_microbatches(self, batch: Batch, index: tf.Tensor) -> tf.Tensor:
        """Returns the sum of the weights of each weighted loss, in accumulation step `index`."""

        def weigh(microbatch: Batch) -> tf.Tensor:
            optimizer = self.optimizer_that_only_calls(lambda grads_and_vars: None)
            with self._own_seeds(), weighted.collecting(None) as ratios:
                self._train_step(microbatch, self._model, optimizer)
            return tf.stack([ratio.weight for ratio in ratios])

        cuts = self._cut(batch, index)
        with tf.summary.record_if(False):
            weights = self._replicas.run(weigh, [microbatch for microbatch, _ in cuts])
        pairs = zip(weights, cuts, strict=True)
        return tf.add_n([sums * tf.cast(size > 0, tf.float32) for sums, (_, size) in pairs])

    def _global_size(self, batch: Batch) -> tf.Tensor:
        workers = self._replicas.workers
        size = microbatches.size_of(batch)
        if not tf.is_tensor(size):
            return tf.constant(size * workers.count, tf.float64)
        return workers.total(tf.cast(size, tf.float64), Channel.BATCH_SIZE)

    def _cut(self, batch: Batch, index: tf.Tensor) -> list[tuple[Batch, tf.Tensor]]:
        places = self._replicas.devices
        return microbatches.for_replicas(batch, places, index, self.accumulation_steps)

    def _weight_penalty(self) -> tf.Tensor | None:
        """Returns the weight decay's loss, for the curves. The Updater adds its gradient."""
        if not self._rules.weight_decay:
            return None
        kernels = filter(is_kernel, self._model.trainable_variables)
        halves = [tf.cast(tf.nn.l2_loss(kernel), tf.float32) for kernel in kernels]
        return self._rules.weight_decay * tf.add_n([tf.constant(0.0), *halves])

    @contextlib.contextmanager
    def _own_seeds(self) -> Iterator[None]:
        """Gives this replica its own seeds, or Keras 3 would draw one dropout mask on them all."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        offsets = [tf.cast([replica * _SEEDS_APART, 0], seed.dtype) for seed in self._shared_seeds]
        for seed, offset in zip(self._shared_seeds, offsets, strict=True):
            seed.assign_add(offset)
        with step_draws.drawing_from(self.draws):
            yield
        for seed, offset in zip(self._shared_seeds, offsets, strict=True):
            seed.assign_sub(offset)
