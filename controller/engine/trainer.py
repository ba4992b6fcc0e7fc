"""The Orbit trainer for a Task."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.cluster import determinism
from controller.cluster.replicas import Replicas
from controller.compat import graphs, keras_compat
from controller.engine import (
    bad_input,
    compilation,
    divergence,
    ema,
    format_1,
    read_errors,
    threads,
    tpu,
)
from controller.engine.compilation import Mode
from controller.engine.device_loop import DeviceLoop
from controller.engine.feeds import Feed
from controller.engine.graph_loop import GraphLoop, Loop, Update
from controller.engine.loader import ModelLoader
from controller.engine.state import TrainingState
from controller.engine.traced_constants import TracedConstants
from controller.engine.xla_choice import XlaChoice
from controller.errors import ConfigError, Diverged, RunError
from controller.runners import finite
from controller.runners.base import Snapshot, Tensors, Trainer
from controller.support.abandoning import Abandoned

_log = logging.getLogger("epicycle")

_MAX_SECS_REPLAYED = 10


class TaskTrainer(Trainer):
    """Traces everything when it is made, so that a broken step fails before anything is written."""

    def __init__(self, loader: ModelLoader, replicas: Replicas, jit_compile: Any) -> None:
        self.built_from, self.optimizer = loader.loaded, loader.step.optimizer
        self.loader, self._step = loader, loader.step
        _warn_of_unsaved_state(self._step.function)
        self.model, self.step, self.summaries = loader.model, self._step.count, self._step.summaries
        self.feed: Feed = loader.batches
        self.tally, self.workers, self._replicas = self._step.tally, replicas.workers, replicas
        if replicas.kind == "TPU":
            tpu.require_runnable(self._step.function, self.feed, replicas.devices)
        if replicas.kind == "GPU" and self.workers.is_chief:
            determinism.warn_if_off()
        solver, parts = loader.task.solver, loader.parts()
        self._ema = ema.of_step(self._step, parts)
        self.state = TrainingState(self._step, parts, self._ema)
        self.rate_multiplier = self._step.rate_multiplier
        self._epoch, self.unfreeze_at = loader.builder.epoch, solver.unfreeze_at
        self.constants = TracedConstants(parts)
        self._probe = loader.probe
        self._probe.choose_inputs(self.feed.sample)
        with tf.device("cpu:0"):
            self._is_halted = tf.Variable(False, trainable=False)
        self._rewinder = divergence.Rewinder(self.state.saved.values())
        self._weights_check = finite.FiniteCheck(self.state.weights)
        self._state_check = finite.FiniteCheck(self.state.weights | self.state.optimizers.variables)
        self._xla = XlaChoice(jit_compile, self._step, self.feed, replicas)
        self._mode: Mode | None = None  # Until a checkpoint or `prepare` decides.
        self._loops: dict[bool, Loop] = {}  # By whether it is before `unfreeze_at`.
        self._rates: dict[str, float] = {}
        self._logs: dict[str, float] | None = None
        self._data, self._first_threads = loader.builder.data, threads.count()

    def prepare(self) -> None:
        if not self._loops:
            self._mode = self._xla.choose(began_with=self._mode)
            if self._frozen_steps_left() and self.workers.is_chief:
                _log.info("Solver.freeze holds up to step %s.", f"{self.unfreeze_at:,}")
            self._loop(is_frozen=self._frozen_steps_left() > 0)

    def train(self, num_steps: tf.Tensor, *, keep_averages: bool = False) -> dict[str, float]:
        norms = self._step.norms
        if not keep_averages:
            self.tally.reset()
            for norm in norms.values():
                norm.reset()
        self.take_steps(int(num_steps))
        self._logs = self.tally.results()
        means = {f"gradient_norm{suffix}": each.result() for suffix, each in norms.items()}
        return self._logs | self._rates | {k: v for k, v in means.items() if v is not None}

    def logs(self) -> dict[str, float]:
        return self.tally.results() if self._logs is None else self._logs

    def count_batches_reread(self) -> int:
        return self.feed.count_batches_reread()

    def steps_per_epoch(self) -> Fraction:
        return self._epoch.steps()

    def set_rate_multiplier(self, multiplier: float) -> None:
        self.rate_multiplier.set(multiplier)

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
        if self._mode is Mode.STEP:
            update = compilation.compiled(update)
        parts = update, self._step, self.feed
        if self._replicas.kind == "GPU":
            return DeviceLoop(*parts, self._replicas, self._is_halted)
        return GraphLoop(*parts, self.workers, self._is_halted, in_blocks=self._mode is Mode.BLOCK)

    def _run(self, loop: Loop, num_steps: int) -> bool:
        """Returns whether it took them all."""
        self.constants.warn_of_changes()
        wait = self.feed.wait
        if wait.was_left:
            raise RunError("This trainer's input hung, and it cannot go on. Launch again.")
        if wait.is_hurried and not self._is_halted:  # That was for an earlier run.
            wait.relax()
        can_replay = self.feed.can_seek and self._rewinder.is_affordable and self.workers.count == 1
        if is_marked := can_replay and num_steps > 1:
            self._rewinder.mark()
        began = time.monotonic()
        try:
            first, last, loss = self._call(loop, num_steps)
        except Abandoned:
            self._rates = {name: float(x) for name, x in self._step.rates_and_scales().items()}
            return False
        if fault := self._fault(first, last, loss):
            if self._mode is not Mode.OFF and not math.isfinite(loss):
                self._explain_failure()  # XLA gives NaN for a label or an id that is out of range.
            if is_marked and time.monotonic() - began < _MAX_SECS_REPLAYED and not self._is_halted:
                fault = self._first_fault(loop, first, last) or fault
            raise fault
        if last - first < num_steps:  # The halt has been obeyed, and must not slow a later run.
            self._is_halted.assign(False)
        return last - first == num_steps

    def _call(self, loop: Loop, num_steps: int) -> tuple[int, int, float]:
        """Returns the step before, the step after, and the last loss. Raises Abandoned."""
        try:
            with read_errors.explained("train"):
                first, last, loss, self._rates = loop(num_steps)
        except tf.errors.OpError:
            self._explain_failure()
            if self._mode is Mode.BLOCK:
                self.feed.name_unreadable(int(self.step))
            raise
        return first, last, loss

    def _fault(self, first: int, last: int, loss: float) -> Diverged | None:
        if not math.isfinite(loss):
            return finite.diverged("the loss", f"at step {last}")
        weight = self._weights_check.first_non_finite()
        return finite.diverged(weight, finite.during(first, last)) if weight else None

    def _first_fault(self, loop: Loop, first: int, last: int) -> Diverged | None:
        faults = []

        def train(num_steps: int) -> bool:
            self.feed.seek(int(self.step))
            faults.append(self._fault(*self._call(loop, num_steps)))
            return faults[-1] is None

        self.summaries.close()
        is_found = divergence.replay_to_first_bad_step(self._rewinder, first, last, train)
        return faults[-1] if is_found else None

    def input_wait_secs(self) -> float:
        return float(self.feed.wait.secs)

    def halt(self) -> None:
        self._is_halted.assign(True)
        if self.workers.count == 1:
            self.feed.wait.hurry()

    def peek(self) -> tuple[dict[str, float], float | None]:
        steps, examples = self.tally.counts()
        return self.tally.means(), examples / steps if steps else None

    def snapshot(self, newest: Checkpoint | None = None, extra: Tensors | None = None) -> Snapshot:
        self._state_check.require(f"by step {int(self.step)}")
        tensors = self.constants.tensors | self._data.tensors() | self.input_positions(newest)
        tensors |= {**(extra or {}), **({} if self.feed.wait.was_left else self._probe.record())}
        write = self.state.freeze(tensors)
        state = {
            "data": self._data.fingerprints(),
            "threads": self._first_threads,
            "batch_size": self.feed.batch_size,
            "xla": self._mode,
            "set_by_initialize": self.loader.set_by_initialize,
            **self.state.describe(),
        }
        return Snapshot(write, state, is_frozen=True)

    def input_positions(self, newest: Checkpoint | None) -> dict[str, tf.Tensor]:
        return self.feed.snapshot(int(self.step), newest)

    def restore(self, checkpoint: Checkpoint, state: Any) -> None:
        reader = self.restore_variables(checkpoint, state)
        self._first_threads = state.get("threads", self._first_threads)
        threads.warn_if_not(self._first_threads)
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
            state = format_1.rename_optimizers(reader, state, self.state)
        self.state.restore(reader, state)
        self._mode = Mode(state["xla"] or Mode.OFF)
        self._data.check_for_training()
        return reader

    def _explain_failure(self) -> None:
        for suspect in self.feed.suspects(int(self.step)):
            if self.workers.count == 1:  # A worker cannot take a step by itself.
                bad_input.explain(self._step.function, suspect, self.model, self.feed.sample)


def require_task_state(checkpoint: Checkpoint) -> Any:
    state = checkpoint.read_state().get("trainer")
    if not state or "batch_size" not in state:
        raise ConfigError(f"{checkpoint.prefix} was not saved from a Task.")
    return state


def _warn_of_unsaved_state(update: Any) -> None:
    ops = graphs.ops_in(update)
    if "LookupTableInsertV2" in ops:
        _log.warning(
            "The training step writes to a mutable lookup table, which no checkpoint holds. Keep "
            "that state in a variable."
        )
    if found := sorted(ops & graphs.STATEFUL_RANDOM_OPS):
        _log.warning(
            "The training step uses random ops whose state cannot be saved (%s), so after a "
            "restart the weights will differ from an unbroken run's. To resume exactly, draw from "
            "a tf.random.Generator or a keras.random.SeedGenerator kept on the model or the Task.",
            ", ".join(found),
        )
