"""One step of a Task: a global batch, over all replicas and accumulation steps."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.cluster.workers import Line
from controller.compat import keras_compat, tf_private
from controller.compat.variables import VariableNamer
from controller.engine import pieces
from controller.engine.state import name_weights
from controller.engine.tally import Tally
from controller.errors import ConfigError
from controller.runners import steps
from controller.runners.summaries import SummaryGate
from controller.solver.updater import Updater, is_kernel
from controller.task import Task

_log = logging.getLogger("epicycle")

_SEEDS_APART = 1_000_003


class TaskStep:
    """Traced when it is made, so that a broken step fails before anything is written.

    Attributes:
      function: Takes this worker's batch, and returns this worker's part of the mean loss.
      updaters: By the suffix of their keys and curves: "" for a lone optimizer, else "/<name>".
    """

    def __init__(self, task: Task, model: Any, batch_spec: Any, replicas: Replicas) -> None:
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.summaries = SummaryGate(self.count)
        self.tally = Tally(task.build_metrics(training=True))
        self._task, self._model, self._replicas = task, model, replicas
        self._rules = task.solver.rules
        weights = name_weights(model, task, VariableNamer())
        shared_seeds = filter(keras_compat.is_shared_seed, weights.values())
        self._seeds = list(shared_seeds) if replicas.count > 1 else []
        with replicas.scope():
            optimizer = task.build_optimizer(model)
            if isinstance(optimizer, Mapping):
                self._optimizer: Any = {name: self._wrap(each) for name, each in optimizer.items()}
                self.updaters = {f"/{name}": each for name, each in self._optimizer.items()}
            else:
                self._optimizer = self._wrap(optimizer)
                self.updaters = {"": self._optimizer}
                if model.built:
                    of_task = [
                        v for k, v in weights.items() if k.startswith("task/") and v.trainable
                    ]
                    variables = [*model.trainable_variables, *of_task]
                    keras_compat.build_optimizer(self._optimizer.keras_optimizer, variables)
        with self.summaries.gating():
            if self._rules.accumulation_steps > 1:
                # Traced by itself first, since a loop's body may not make variables.
                self._accumulate = tf.function(
                    self._run_pieces, autograph=False
                ).get_concrete_function(
                    batch_spec, tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float64)
                )
            self.function = tf.function(self._trace, autograph=False).get_concrete_function(
                batch_spec
            )
        self.tally.drop_idle_metrics(self.function, "train_step")
        task.solver.require_settings_used(type(task).__name__)
        self._warn_of_idle_rules()

    def lasting_variables(self) -> list[tf.Variable]:
        """Those that the step uses and that carry over to the next."""
        passing = [total for each in self.updaters.values() for total in each.accumulators]
        passing_ids = {id(each) for each in [*passing, self.summaries.open_steps]}
        used = map(self._replicas.whole_variable, self.function.variables)
        return [variable for variable in used if id(variable) not in passing_ids]

    def _wrap(self, optimizer: Any) -> Updater:
        backbone = functools.partial(self._task.backbone_variables, self._model)
        return Updater(optimizer, self._rules, self._model, backbone)

    def _warn_of_idle_rules(self) -> None:
        if not any(updater.is_used for updater in self.updaters.values()):
            _log.warning(
                "train_step never applies the optimizer that it is given, so the Solver's settings "
                "have no effect, and the learning_rate curve is not that of the run."
            )
        elif any(updater.lacks_scaling for updater in self.updaters.values()):
            _log.warning(
                "train_step does not take the gradients of optimizer.scale_loss(loss), so small "
                "ones will vanish in float16."
            )
        decays = self._rules.weight_decay or self._rules.adamw_weight_decay
        if decays and not any(map(is_kernel, self._model.trainable_variables)):
            _log.warning("Weight decay has no effect: no variable has 'kernel' in its name.")

    def _trace(self, batch: Any) -> tf.Tensor:
        step = self.count.assign_add(1)
        examples = self._global_size(batch)
        if self._rules.accumulation_steps == 1:
            loss = self._run_pieces(batch, 0, examples)
        else:
            _, loss = tf.while_loop(
                lambda turn, _: turn < self._rules.accumulation_steps,
                lambda turn, loss: (turn + 1, loss + self._accumulate(batch, turn, examples)),
                (0, tf.constant(0, tf.float64)),
                parallel_iterations=1,
            )
            self._replicas.run(self._apply_accumulated, [0] * self._replicas.local_count)
        # A step counts once, whether it skipped an optimizer's update or made two.
        for updater in self.updaters.values():
            keras_compat.iterations(updater.keras_optimizer).assign(step)
        return loss

    def _global_size(self, batch: Any) -> tf.Tensor:
        workers = self._replicas.workers
        if size := pieces.static_size(batch):
            return tf.constant(size * workers.count, tf.float64)
        return workers.total(tf.cast(steps.count_examples(batch), tf.float64), Line.BATCH_SIZE)

    def _run_pieces(self, batch: Any, turn: Any, examples: tf.Tensor) -> tf.Tensor:
        turns, replicas = self._rules.accumulation_steps, self._replicas
        cuts = [
            pieces.cut(batch, replica * turns + turn, replicas.local_count * turns)
            for replica in range(replicas.local_count)
        ]
        shares = [tf.cast(size, tf.float64) / examples for _, size in cuts]
        arguments = [(piece, share) for (piece, _), share in zip(cuts, shares, strict=True)]
        with self.summaries.only_if(turn == 0):
            all_logs = replicas.run(self._train_on_piece, arguments)
        losses = []
        for replica, ((_, size), logs) in enumerate(zip(cuts, all_logs, strict=True)):
            opens_step = replica == 0 and replicas.workers.is_chief and turn == 0
            scalars = self.tally.add(logs, size, opens_step, may_be_empty=len(cuts) * turns > 1)
            if "loss" not in scalars:
                raise ConfigError(
                    f"{type(self._task).__name__}.train_step must return a scalar 'loss', such as "
                    f"the sum of its losses. Its scalars are {sorted(scalars)}."
                )
            losses.append(scalars["loss"] * shares[replica])
        return tf.add_n(losses)

    def _train_on_piece(self, argument: tuple[Any, tf.Tensor]) -> Any:
        piece, share = argument
        is_whole = self._replicas.count * self._rules.accumulation_steps == 1
        optimizer = tf.nest.map_structure(
            lambda updater: updater.for_piece(None if is_whole else share), self._optimizer
        )
        penalty = self._weight_penalty()
        with self._own_seeds():
            logs = tf_private.with_autograph(self._task.train_step)(piece, self._model, optimizer)
        if penalty is not None and isinstance(logs, Mapping) and "loss" in logs:
            total = tf.cast(logs["loss"], tf.float32) + penalty
            logs = {**logs, "loss": total, "weight_decay": penalty}
        return logs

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
