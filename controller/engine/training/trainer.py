"""The Orbit trainer for a Task."""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.positions import PRIVATE
from controller.checkpoints.tensors import TensorReader
from controller.cluster import determinism
from controller.cluster.replicas import Replicas
from controller.compat import graphs, keras_compat, tf_private
from controller.compat.variables import handles_of
from controller.engine import checksums
from controller.engine.inputs import read_errors
from controller.engine.inputs.feeds import Feed
from controller.engine.model import computations
from controller.engine.model.loader import ModelLoader
from controller.engine.model.probe import Probe
from controller.engine.model.training_state import TrainingState
from controller.engine.step import compilation, ema, guard
from controller.engine.step.compilation import Mode
from controller.engine.training import conditions, op_threads, recent_losses, tpu
from controller.engine.training.device_loop import DeviceLoop
from controller.engine.training.example_ranking import Examiner
from controller.engine.training.faults import Faults
from controller.engine.training.graph_loop import GraphLoop, Loop, Taken, Update
from controller.engine.training.traced_constants import TracedConstants
from controller.engine.training.xla_choice import XlaChoice
from controller.errors import ConfigError, RunError
from controller.migration import format_1_tensors
from controller.records.timeline import BadStep
from controller.runners import finite
from controller.runners.base import Snapshot, Tensors, Trainer
from controller.support.abandoning import Abandoned

_log = logging.getLogger("epicycle")


class TaskTrainer(Trainer):
    """Traces everything when it is made, so that a broken step fails before anything is written."""

    can_be_replayed = True
    losses: list[float]
    bad_steps: list[BadStep]

    def __init__(
        self, loader: ModelLoader, replicas: Replicas, jit_compile: Any, limits: guard.BadStepLimits
    ) -> None:
        self.built_from, self.optimizer = loader.loaded, loader.step.optimizer
        self.loader, self._step, self.warm_start = loader, loader.step, loader.warm_started_from
        self.inexact = _warn_of_unsaved_state(self._step.function) or loader.batches.inexact
        self.model, self.step, self.summaries = loader.model, self._step.count, self._step.summaries
        self.feed: Feed = loader.batches
        self.model_began_at = loader.builder.model_began_at
        self.accumulator, self.workers, self._replicas = (
            self._step.accumulator,
            replicas.workers,
            replicas,
        )
        if replicas.kind == "TPU":
            tpu.require_runnable(self._step.function, self.feed, replicas.devices)
        if replicas.kind == "GPU" and self.workers.is_chief:
            determinism.warn_if_off()
        solver, parts = loader.task.solver, loader.parts()
        self._ema = ema.of_step(self._step, parts)
        self._guard = guard.for_step(self._step, limits, self.workers)
        of_guard = self._guard.variables if self._guard else {}
        self.state = TrainingState(self._step, parts, self._ema, of_guard)
        self._written = handles_of(tf_private.variables_used_by(self._step.function, written=True))
        averages = self._ema.variables.values() if self._ema else ()
        trained = (v for v in self.state.weights.values() if self._written & handles_of([v]))
        self._digest, self.examiner = (
            checksums.Checksum([*trained, *averages]),
            Examiner(self._step),
        )
        self.rate_multiplier = self._step.rate_multiplier
        self._epoch, self.unfreeze_at = loader.builder.epoch, solver.unfreeze_at
        self.constants = TracedConstants(parts)
        self._probe = loader.probe
        self._probe.offer(self.feed.sample)
        with tf.device("cpu:0"):
            self._is_halted = tf.Variable(False, trainable=False)
        can_rewind = self.feed.can_seek and not self._guard
        self._faults = Faults(
            loader, self.state, self.examiner, can_rewind=can_rewind, can_blame=self.can_be_replayed
        )
        self._state_check = finite.FiniteCheck(self.state.weights | self.state.optimizers.variables)
        self._xla = XlaChoice(
            jit_compile, self._step, self.feed, replicas, goes_past_nan=bool(limits)
        )
        self._mode: Mode | None = None  # Until a checkpoint or `prepare` decides.
        self._loops: dict[bool, Loop] = {}  # By whether it is before `unfreeze_at`.
        self._rates: dict[str, float] = {}
        self._logs: dict[str, float] | None = None
        self._data, self._first_threads = loader.builder.data, op_threads.count()

    def prepare(self) -> None:
        self.feed.catch_up()
        if not self._loops:
            self._ready_probe()
            self._mode = self._xla.choose(began_with=self._mode)
            if self._frozen_steps_left() and self.workers.is_chief:
                _log.info("Solver.freeze holds up to step %s.", f"{self.unfreeze_at:,}")
            self._loop(is_frozen=self._frozen_steps_left() > 0)

    def _ready_probe(self) -> Probe:
        if self._probe.has_choice_to_make:
            with self.loader.building():
                self._probe.choose_inputs()
        return self._probe

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        norms = self._step.norms
        if not keep_averages:
            self.accumulator.reset()
            for norm in norms.values():
                norm.reset()
        self.take_steps(int(num_steps))
        self._logs = self.accumulator.results()
        means = {f"gradient_norm{suffix}": each.result() for suffix, each in norms.items()}
        return self._logs | self._rates | {k: v for k, v in means.items() if v is not None}

    def logs(self) -> dict[str, float]:
        return self.accumulator.results() if self._logs is None else self._logs

    def count_batches_reread(self) -> int:
        return self.feed.count_batches_reread()

    def steps_per_epoch(self) -> Fraction:
        return self._epoch.steps()

    def set_rate_multiplier(self, multiplier: float) -> None:
        self.rate_multiplier.set(multiplier)

    def rates(self) -> tuple[float, list[float]]:
        return self.rate_multiplier.value, self.rate_multiplier.own_rates()

    def digest(self) -> str:
        return self._digest()

    def describe_code(self) -> dict[str, str]:
        """Returns a digest of what each part of training computes, by its subject."""
        checksums = computations.of_training(self._step, self.state)
        return checksums | {"what the Task's initialize does": self.loader.initialize_digest}

    def conditions(self) -> dict[str, Any]:
        return conditions.describe(self._replicas, self._mode)

    def share_evaluation(self, splits: Sequence[str]) -> None:
        """Has any other workers get ready for these."""

    def as_scored(self) -> contextlib.AbstractContextManager[None]:
        return self._ema.standing_in() if self._ema else contextlib.nullcontext()

    def variables_restored(self) -> contextlib.AbstractContextManager[Any]:
        return keras_compat.variables_restored(self.state.variables.values())

    def become_as_scored(self) -> None:
        if self._ema:
            self._ema.put_in()

    def take_steps(self, num_steps: int) -> None:
        self.prepare()
        self.losses, self.bad_steps = [], []
        frozen_steps = min(self._frozen_steps_left(), num_steps)
        if frozen_steps and not self._run(self._loop(is_frozen=True), frozen_steps):
            return
        if num_steps > frozen_steps:
            if self.unfreeze_at and int(self.step) == self.unfreeze_at and self.workers.is_chief:
                _log.info("Unfreezing after step %s.", f"{self.unfreeze_at:,}")
            self._run(self._loop(is_frozen=False), num_steps - frozen_steps)

    def _frozen_steps_left(self) -> int:
        return max(self.unfreeze_at - int(self.step), 0) if self.unfreeze_at else 0

    def _loop(self, *, is_frozen: bool) -> Loop:
        if is_frozen not in self._loops:
            self._loops[is_frozen] = self._make_loop(self._xla.loss_function(is_frozen=is_frozen))
        return self._loops[is_frozen]

    def _make_loop(self, update: Update) -> Loop:
        update = self.rate_multiplier.scaling_variables(update)
        if self._ema:
            update = self._ema.updating_after(update)
        if self._guard:
            undone = self.state.undone_by_a_bad_step(self._written)
            watched = set(map(id, self._state_check.watched.values()))
            update = self._guard.around(update, undone, [v for v in undone if id(v) in watched])
        if self._mode is Mode.STEP:
            update = compilation.compiled(update)
        parts = update, self._step, self.feed
        if self._replicas.kind == "GPU":
            return DeviceLoop(
                *parts, self._replicas, self._is_halted, may_run_ahead=not self._guard
            )
        return GraphLoop(*parts, self.workers, self._is_halted, in_blocks=self._mode is Mode.BLOCK)

    def _run(self, loop: Loop, num_steps: int) -> bool:
        """Returns whether it took them all."""
        self.constants.warn_of_changes()
        wait = self.feed.wait
        if wait.was_left:
            raise RunError("This trainer's input hung, and it cannot go on. Launch again.")
        if wait.is_hurried and not self._is_halted:  # That was for an earlier run.
            wait.relax()
        while num_steps:
            count = min(num_steps, recent_losses.CAPACITY)
            try:
                taken = self._run_checked(loop, count)
            except Abandoned:
                self._rates = {name: float(x) for name, x in self._step.rates_and_scales().items()}
                return False
            num_steps -= len(taken.losses)
            is_cut_short = len(taken.losses) < count
            if is_cut_short and (math.isfinite(taken.loss) or wait.is_hurried):
                self._is_halted.assign(False)  # It has been obeyed, and must not slow a later run.
                return False
        return True

    def _run_checked(self, loop: Loop, num_steps: int) -> Taken:
        """Raises Abandoned."""
        faults, call = self._faults, functools.partial(self._call, loop)
        faults.before_loop(num_steps)
        taken = call(num_steps)
        self.losses += taken.losses.tolist()
        if self._mode is not Mode.OFF and not math.isfinite(taken.loss):
            faults.blame_input()  # XLA gives NaN for a label or an id that is out of range.
        if self._guard and not math.isfinite(taken.loss):
            self.bad_steps.append(faults.get_past(self._guard, taken.last))
        else:
            faults.require_finite(taken, None if self._is_halted else call)
        return taken

    def _call(self, loop: Loop, num_steps: int) -> Taken:
        """Raises Abandoned."""
        try:
            with read_errors.explained("train"):
                taken = loop(num_steps)
        except tf.errors.OpError:
            self._faults.blame_input()
            if self._mode is Mode.BLOCK:
                self.feed.name_unreadable(int(self.step))
            raise
        self._rates = taken.rates
        return taken

    def input_wait_secs(self) -> float:
        return float(self.feed.wait.secs)

    def halt(self) -> None:
        self._is_halted.assign(True)
        if self.workers.count == 1:
            self.feed.wait.hurry()

    def peek(self) -> tuple[dict[str, float], float | None]:
        steps, examples = self.accumulator.counts()
        return self.accumulator.means(), examples / steps if steps else None

    def snapshot(self, extra: Tensors | None = None) -> Snapshot:
        self._state_check.require(f"by step {int(self.step)}")
        of_input = self.input_positions()
        private = {
            key.removeprefix(PRIVATE): of_input.pop(key)
            for key in list(of_input)
            if key.startswith(PRIVATE)
        }
        tensors = self.constants.tensors | self._data.tensors() | of_input
        tensors |= extra or {}
        tensors |= {} if self.feed.wait.was_left else self._ready_probe().record()
        write = self.state.freeze(tensors)
        state = {
            "data": self._data.outlines(),
            "threads": self._first_threads,
            "batch_size": self.feed.batch_size,
            "xla": self._mode,
            "first_steps": self._step.first_steps,
            "set_by_initialize": self.loader.set_by_initialize,
            **self.state.describe(),
        }
        return Snapshot(write, state, is_frozen=True, private=private)

    def input_positions(self) -> dict[str, tf.Tensor]:
        return self.feed.snapshot(int(self.step))

    def restore(self, checkpoint: Checkpoint, state: Any) -> None:
        reader = self.restore_variables(checkpoint, state)
        self._first_threads = state.get("threads", self._first_threads)
        op_threads.warn_if_not(self._first_threads)
        self.feed.restore(reader, checkpoint.step, state["batch_size"])
        checkpoint.verified.clear()

    def restore_variables(self, checkpoint: Checkpoint, state: Any) -> TensorReader:
        require_task_state(checkpoint)
        if checkpoint != self.built_from:
            self.loader.load(checkpoint)
            if self.loader.step is not self._step:
                raise RunError(f"{checkpoint.prefix} came while the model was built. Launch again.")
        self.built_from = self._logs = None
        reader = TensorReader.of(checkpoint)
        if checkpoint.format == 1:
            state = format_1_tensors.rename_optimizers(reader, state, self.state)
        self.state.restore(reader, state)
        if self._guard:
            self._guard.begin_from(self.accumulator.means().get("loss", 0.0))
        self._mode = Mode(state["xla"] or Mode.OFF)
        self._data.check_for_training()
        return reader


def require_task_state(checkpoint: Checkpoint) -> Any:
    state = checkpoint.read_state().get("trainer")
    if not state or "batch_size" not in state:
        raise ConfigError(f"{checkpoint.prefix} was not saved from a Task.")
    return state


def _warn_of_unsaved_state(update: Any) -> str | None:
    """Returns what a restart would lose, if anything."""
    ops = graphs.ops_in(update)
    if "LookupTableInsertV2" in ops:
        raise ConfigError(
            "The training step writes to a mutable lookup table, which no checkpoint holds, so a "
            "restart and an export would lose it. Keep that state in a variable."
        )
    if found := sorted(ops & graphs.STATEFUL_RANDOM_OPS):
        _log.warning(
            "The training step uses random ops whose state cannot be saved (%s), so after a "
            "restart the weights will differ from an unbroken run's. To resume exactly, draw from "
            "a tf.random.Generator or a keras.random.SeedGenerator kept on the model or the Task.",
            ", ".join(found),
        )
    return f"its step has state that cannot be saved ({', '.join(found)})" if found else None
