"""One step of a Task: a global batch, over all replicas and accumulation steps."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.cluster.workers import Line
from controller.compat import keras_compat, lookups, tf_private
from controller.compat.variables import handles_of
from controller.engine import microbatches
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.engine.step import freezing
from controller.engine.step.first_steps import History
from controller.engine.step.metric_accumulator import MetricAccumulator
from controller.engine.step.unused_settings import UnusedSettings
from controller.errors import ConfigError
from controller.runners.summaries import SummaryGate
from controller.solver import late_start, weighted
from controller.solver.gradient_norm import GradientNorm
from controller.solver.rate_multiplier import RateMultiplier
from controller.solver.solver import NO_RULES
from controller.solver.updater import Updater, is_kernel
from controller.task import Task

_log = logging.getLogger("epicycle")

_SEEDS_APART = 1_000_003


class TaskStep:
    """Traced when it is made, so that a broken step fails before anything is written.

    Attributes:
      function: Takes this worker's batch, and returns this worker's part of the mean loss, and
        whether its ids were in range. TensorFlow works that out only where it is used.
      while_frozen: The same, for the steps before `Solver.unfreeze_at`, if that is set.
      updaters: By the suffix of their keys and curves: "" for a lone optimizer, else "/<name>".
      first_steps: By key, the step after which each variable first trains, unless that is 0.
      turns: The accumulation steps in each.
      weighted_losses: How many of its losses are divided by a sum of weights.
    """

    def __init__(
        self,
        task: Task,
        model: Any,
        batch_spec: Any,
        replicas: Replicas,
        frozen: Collection[str],
        history: History,
    ) -> None:
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.summaries = SummaryGate(self.count)
        self._task, self._model, self._replicas = task, model, replicas
        self.accumulator = self._make_accumulator()
        self._rules = task.solver.rules
        self.turns, self.weighted_losses = self._rules.accumulation_steps, 0
        parts = ModelParts(model, task)
        weights = parts.variables
        shared_seeds = filter(keras_compat.is_shared_seed, weights.values())
        self._seeds = list(shared_seeds) if replicas.count > 1 else []
        self.first_steps = history.going_on(parts, frozen, task.solver.unfreeze_at)
        always_frozen = frozen if task.solver.unfreeze_at is None else ()
        with freezing.frozen(parts, always_frozen):
            self._build_optimizers(parts)
        ours = [each.keras_optimizer for each in self.updaters.values()]
        self.optimizers = [*ours, *parts.optimizers.values()]
        self.rate_multiplier = RateMultiplier(self.optimizers)
        unused = UnusedSettings(model)
        self.parts, self._frozen, self._always_frozen = parts, frozen, always_frozen
        self._batch_spec = batch_spec
        self._used: list[Any] = []  # A function holds its variables only weakly.
        with unused.watching():
            self.function, self.while_frozen = self.traced()
        self.accumulator.drop_idle_metrics(self.function, "train_step")
        task.solver.require_settings_used(type(task).__name__)
        unused.warn(task, self.function)
        self._warn_of_idle_rules(unused.has_delegated)
        if keras_compat.recurrent_states(model) and replicas.count * self.turns > 1:
            raise ConfigError(
                "A stateful RNN keeps one state, which replicas and accumulation steps would use "
                "for other examples. Train it on one replica, with no accumulation."
            )

    def traced(
        self, batch_spec: Any = None, *, for_xla: bool = False, train_step: Any = None
    ) -> tuple[Any, Any]:
        """A new `function` and `while_frozen`. A recurrent layer traces differently for XLA."""
        self._train_step = train_step or tf_private.with_autograph(self._task.train_step)
        spec, parts = self._batch_spec if batch_spec is None else batch_spec, self.parts
        trace = functools.partial(_concrete, spec, jit_compile=for_xla or None)
        first_steps = {
            handle: step
            for key, step in self.first_steps.items()
            if step and key in parts.variables
            for handle in handles_of([parts.variables[key]])
        }
        with (
            self.summaries.gating(),
            self.rate_multiplier.scaling_schedules(),
            late_start.counting_from(first_steps, self.optimizers, self._steps_taken),
        ):
            first = later = self._traced_without(parts, self._always_frozen, trace)
            if self._frozen and not self._always_frozen:
                first = self._traced_without(parts, self._frozen, trace)
        self._used += [later.variables, first.variables]
        return later, first

    def lasting_variables(self) -> list[tf.Variable]:
        """Those that the step uses and that carry over to the next, in order of first use."""
        passing = [total for each in self.updaters.values() for total in each.accumulators]
        passing_handles = handles_of(
            [*passing, self.summaries.open_steps, self.rate_multiplier.variable]
        )
        used = tf_private.variables_used_by(self.function)
        lasting = (each for each in used if id(each.handle) not in passing_handles)
        return list(map(self._replicas.whole_variable, lasting))

    def optimizer_that_only_calls(self, function: Callable[[Any], None]) -> Any:
        """For `train_step`. It applies nothing, and hands the gradients to `function`."""
        return tf.nest.map_structure(lambda each: each.only_calling(function), self._optimizer)

    @property
    def gives_own_loss(self) -> bool:
        """Whether the loss that `function` returns is that of its batch alone."""
        return True

    def ema_decay(self) -> float | None:
        """The Solver's, or else that of an optimizer with `use_ema`."""
        optimizers = (part for each in self.optimizers for part in keras_compat.parts_of(each))
        asked = (each.ema_momentum for each in optimizers if getattr(each, "use_ema", False))
        return self._task.solver.ema_decay or next(asked, None)

    def rates_and_scales(self) -> dict[str, tf.Tensor]:
        settings: dict[str, tf.Tensor] = {}
        for suffix, optimizer in self._charted_optimizers().items():
            rate = tf.multiply(keras_compat.learning_rate(optimizer), self.rate_multiplier.variable)
            settings.setdefault("learning_rate", rate)
            settings[f"learning_rate{suffix}"] = rate
        for suffix, updater in self.updaters.items():
            if updater.loss_scale:
                settings[f"loss_scale{suffix}"] = updater.loss_scale.scale.read_value()
        return settings

    def _steps_taken(self, optimizer: Any) -> tf.Tensor:
        """Our own optimizers count them, and on each replica's device."""
        if any(optimizer is each.keras_optimizer for each in self.updaters.values()):
            return tf.cast(tf.convert_to_tensor(keras_compat.iterations(optimizer)), tf.int64)
        return self.count - 1

    def _charted_optimizers(self) -> dict[str, Any]:
        return {suffix: each.keras_optimizer for suffix, each in self.updaters.items()}

    def _make_accumulator(self) -> MetricAccumulator:
        # Elsewhere they are updated between the replicas' runs, and one copy is enough.
        is_tpu = self._replicas.kind == "TPU"
        with self._replicas.scope() if is_tpu else contextlib.nullcontext():
            return MetricAccumulator(self._task.build_metrics(training=True))

    def _build_optimizers(self, parts: ModelParts) -> None:
        model = self._model
        with self._replicas.scope():
            self.optimizer = optimizer = self._task.build_optimizer(model)
        is_several = isinstance(optimizer, Mapping)
        named = {f"/{k}": v for k, v in optimizer.items()} if is_several else {"": optimizer}
        self.norms = {suffix: GradientNorm() for suffix in named if self._rules.logs_norm}
        backbone = functools.partial(self._task.backbone_variables, model)
        with self._replicas.scope():
            self.updaters = {
                suffix: Updater(each, self._rules, model, backbone, self.norms.get(suffix))
                for suffix, each in named.items()
            }
            if is_several:
                self._optimizer: Any = dict(zip(optimizer, self.updaters.values(), strict=True))
                return
            self._optimizer = self.updaters[""]
            if model.built:
                outside = [
                    variable
                    for key, variable in parts.variables.items()
                    if (key.startswith("task/") or key in parts.on_helpers) and variable.trainable
                ]
                variables = [*model.trainable_variables, *outside]
                keras_compat.build_optimizer(self._optimizer.keras_optimizer, variables)

    def _traced_without(self, parts: ModelParts, frozen: Collection[str], trace: Any) -> Any:
        for updater in self.updaters.values():
            updater.leave_alone(parts.variables[key] for key in frozen)
        with freezing.frozen(parts, frozen):
            function = self._traced(trace)
        written = tf_private.variables_used_by(function, written=True) if frozen else []
        thawed = (v for key, v in parts.variables.items() if v.trainable and key not in frozen)
        if frozen and handles_of(written).isdisjoint(handles_of(thawed)):
            raise ConfigError("Solver.freeze leaves nothing to train.", setting="Solver.freeze")
        return function

    def _traced(self, trace: Callable[..., Any]) -> Any:
        def for_one_batch(function: Any) -> Any:
            return self.accumulator.around(
                function, self._model, is_replicated=self._replicas.count > 1
            )

        if self.turns == 1:
            return for_one_batch(trace(self._trace))
        # Traced by themselves first, since a loop's body may not make variables.
        turn, examples = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float64)
        weights = tf.TensorSpec([None], tf.float32)
        self._accumulate = for_one_batch(trace(self._run_pieces, turn, examples, weights))
        if self.weighted_losses:
            self._weigh = trace(self._weigh_pieces, turn)
        return trace(self._trace)

    def _warn_of_idle_rules(self, has_delegated: bool) -> None:
        optimizers = [updater.keras_optimizer for updater in self.updaters.values()]
        if has_delegated and optimizers == [getattr(self._model, "optimizer", None)]:
            if self._rules != NO_RULES:
                _log.warning(
                    "model.train_step applies its optimizer itself, so the Solver's clipping, "
                    "weight decay, backbone rate and gradient norm have no effect, and under "
                    "accumulation each piece makes an update of its own."
                )
        elif not any(updater.is_used for updater in self.updaters.values()):
            _log.warning(
                "train_step never applies the optimizer that it is given, so the Solver's settings "
                "have no effect, and the learning_rate curve is not that of the run."
            )
        elif any(updater.lacks_scaling for updater in self.updaters.values()):
            raise ConfigError(
                "In float16 small gradients vanish unless the loss is scaled. In train_step, take "
                "the gradients of optimizer.scale_loss(loss)."
            )
        decays = self._rules.weight_decay or self._rules.adamw_weight_decay
        if decays and not any(map(is_kernel, self._model.trainable_variables)):
            _log.warning("Weight decay has no effect: no variable has 'kernel' in its name.")

    def _trace(self, batch: Any) -> tuple[tf.Tensor, tf.Tensor]:
        step = self.count.assign_add(1)
        examples = self._global_size(batch)
        if self.turns == 1:
            loss = self._run_pieces(batch, 0, examples, None)
        else:
            weights = self._weights_of_step(batch)
            loss = self._summed_over_turns(
                lambda turn: self._accumulate(batch, turn, examples, weights),
                tf.constant(0, tf.float64),
            )
            self._replicas.run(self._apply_accumulated, [0] * self._replicas.local_count)
        # A step counts once, whether it skipped an optimizer's update or made two.
        for updater in self.updaters.values():
            keras_compat.iterations(updater.keras_optimizer).assign(step)
        return loss, lookups.ids_are_in_range(loss)

    def _summed_over_turns(self, function: Callable[[Any], Any], zero: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(
            lambda turn, _: turn < self.turns,
            lambda turn, total: (turn + 1, total + function(turn)),
            (0, zero),
            parallel_iterations=1,
        )[1]

    def _weights_of_step(self, batch: Any) -> tf.Tensor:
        """Σ w of each weighted loss, which the first piece needs before the last has been run.

        So all are rehearsed. TensorFlow skips whatever Σ w does not depend on, if it has no effect.
        """
        zero = tf.zeros(self.weighted_losses)
        if not self.weighted_losses:
            return zero
        with Rollback(self._weigh).undoing():
            own = self._summed_over_turns(functools.partial(self._weigh, batch), zero)
        return self._replicas.workers.total(own, Line.LOSS_WEIGHTS)

    def _weigh_pieces(self, batch: Any, turn: tf.Tensor) -> tf.Tensor:
        def weigh(piece: Any) -> tf.Tensor:
            optimizer = self.optimizer_that_only_calls(lambda grads_and_vars: None)
            _, ratios = self._call_task(piece, optimizer, None)
            return tf.stack([ratio.weight for ratio in ratios])

        cuts = self._cut(batch, turn)
        with tf.summary.record_if(False):
            weights = self._replicas.run(weigh, [piece for piece, _ in cuts])
        pairs = zip(weights, cuts, strict=True)
        return tf.add_n([each * tf.cast(size > 0, tf.float32) for each, (_, size) in pairs])

    def _global_size(self, batch: Any) -> tf.Tensor:
        workers = self._replicas.workers
        if not tf.is_tensor(size := microbatches.size_of(batch)):
            return tf.constant(size * workers.count, tf.float64)
        return workers.total(tf.cast(size, tf.float64), Line.BATCH_SIZE)

    def _cut(self, batch: Any, turn: Any) -> list[tuple[Any, Any]]:
        return microbatches.for_replicas(batch, self._replicas.devices, turn, self.turns)

    def _run_pieces(self, batch: Any, turn: Any, examples: tf.Tensor, weights: Any) -> tf.Tensor:
        turns, replicas, cuts = self.turns, self._replicas, self._cut(batch, turn)
        shares = [tf.cast(size, tf.float64) / examples for _, size in cuts]
        arguments = [(piece, share) for (piece, _), share in zip(cuts, shares, strict=True)]
        all_ratios: list[list[weighted.Ratio]] = []  # Replicas are traced in order.
        with self.summaries.only_if(turn == 0):
            train = functools.partial(self._train_on_piece, weights, all_ratios)
            all_logs = replicas.run(train, arguments)
        self.weighted_losses, losses = len(all_ratios[0]), []
        for replica, ((_, size), logs) in enumerate(zip(cuts, all_logs, strict=True)):
            opens_step = replica == 0 and replicas.workers.is_chief and turn == 0
            scalars = self.accumulator.add(
                logs, all_ratios[replica], size, opens_step, may_be_empty=len(cuts) * turns > 1
            )
            if "loss" not in scalars:
                raise ConfigError(
                    f"{type(self._task).__name__}.train_step must return a scalar 'loss', such as "
                    f"the sum of its losses. Its scalars are {sorted(scalars)}."
                )
            losses.append(scalars["loss"] * shares[replica])
        return tf.add_n(losses)

    def _train_on_piece(self, weights: Any, all_ratios: list[Any], argument: Any) -> Any:
        piece, share = argument

        def divisor(number: int, own: tf.Tensor) -> tf.Tensor:
            """Such that the pieces' losses, averaged by their shares, are the step's."""
            part = tf.cast(share, tf.float32)
            if weights is not None:
                return weights[number] * part
            return tf.distribute.get_replica_context().all_reduce("SUM", own * tf.sign(part)) * part

        is_whole = self._replicas.count * self.turns == 1
        optimizer = tf.nest.map_structure(
            lambda updater: updater.for_piece(None if is_whole else share), self._optimizer
        )
        penalty = self._weight_penalty()
        logs, ratios = self._call_task(piece, optimizer, None if is_whole else divisor)
        all_ratios.append(ratios)
        if penalty is not None and isinstance(logs, Mapping) and "loss" in logs:
            total = tf.cast(logs["loss"], tf.float32) + penalty
            logs = {**logs, "loss": total, "weight_decay": penalty}
        return logs

    def _call_task(
        self, piece: Any, optimizer: Any, divisor: weighted.Divisor | None
    ) -> tuple[Any, list[weighted.Ratio]]:
        with self._own_seeds(), weighted.collecting(divisor) as ratios:
            logs = self._train_step(piece, self._model, optimizer)
        return logs, ratios

    def _apply_accumulated(self, _: Any) -> None:
        for updater in self.updaters.values():
            updater.apply_accumulated()

    def _weight_penalty(self) -> tf.Tensor | None:
        """For the curves only. The Updater adds its gradient, once a step."""
        if not self._rules.weight_decay:
            return None
        kernels = filter(is_kernel, self._model.trainable_variables)
        halves = [tf.cast(tf.nn.l2_loss(kernel), tf.float32) for kernel in kernels]
        return self._rules.weight_decay * tf.add_n([tf.constant(0.0), *halves])

    @contextlib.contextmanager
    def _own_seeds(self) -> Iterator[None]:
        """Keras 3 would draw one dropout mask on every replica."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        offsets = [tf.cast([replica * _SEEDS_APART, 0], seed.dtype) for seed in self._seeds]
        for seed, offset in zip(self._seeds, offsets, strict=True):
            seed.assign_add(offset)
        yield
        for seed, offset in zip(self._seeds, offsets, strict=True):
            seed.assign_sub(offset)


def _concrete(batch_spec: Any, function: Any, *specs: Any, jit_compile: bool | None) -> Any:
    traceable = tf.function(function, autograph=False, jit_compile=jit_compile)
    return traceable.get_concrete_function(batch_spec, *specs)
