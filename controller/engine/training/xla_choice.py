"""Chooses how a step is run: as a plain graph, or compiled whole, in blocks or in part."""

import functools
import logging
import math

import tensorflow as tf

from controller.cluster import devices
from controller.cluster.replicas import Replicas
from controller.compat import graphs
from controller.engine import microbatches
from controller.engine.inputs import blocks
from controller.engine.inputs.reader import TrainingReader
from controller.engine.step import compilation, vectorising
from controller.engine.step.compilation import Mode
from controller.engine.step.compiled_gradients import REPLICAS_MEET, CompiledGradients
from controller.engine.step.train_step import Traces, TrainStep, Update
from controller.support import tf_errors
from controller.task import overrides
from controller.types import Batch

_log = logging.getLogger("epicycle")


class XlaChoice:
    """Decides how XLA is used, and then gives the trace of the step that goes with that.

    Args:
      setting: `Experiment.jit_compile`.
      goes_past_nan: Whether training goes on after a bad step has ended a loop.
    """

    def __init__(
        self,
        *,
        setting: bool | str,
        step: TrainStep,
        reader: TrainingReader,
        replicas: Replicas,
        goes_past_nan: bool,
    ) -> None:
        self._setting = setting
        self._step = step
        self._reader = reader
        self._replicas = replicas
        # A block that ends early drops the batches that were read for it.
        self._gives_blocks = reader.gives_blocks and (reader.can_seek or not goes_past_nan)
        self._mode = Mode.OFF
        self._spec = reader.spec
        if replicas.kind == "GPU":
            self._spec = microbatches.split_spec(reader.spec, replicas.local_count)
        self._traces_for_xla = Traces(step.function, step.while_frozen)

    def choose(self, began_with: Mode | None) -> Mode:
        """Returns the mode and logs it. Under "auto", a run keeps the mode that it `began_with`."""
        if self._step.tracer.is_eager:
            _log.info("The steps run eagerly, with no graph and no XLA.")
            return Mode.OFF
        if self._setting is False or self._replicas.kind == "TPU":  # A TPU compiles by itself.
            return Mode.OFF
        is_auto = self._setting == "auto"
        mode, why_not = self._best_mode()
        if not is_auto:
            why_not = None  # The user has asked for XLA, whether it helps or not.
        elif began_with:
            mode, why_not = _as_it_began(began_with, mode, why_not)
        is_in_part = mode is Mode.GRADIENTS
        if not why_not:
            why_not = self._try_in_part() if is_in_part else self._try_whole()
        if why_not:
            _log.log(logging.INFO if is_auto else logging.WARNING, "XLA is off: %s.", why_not)
            return Mode.OFF
        what = "each replica's forward pass and gradients" if is_in_part else "the training step"
        _log.info("XLA is on: it compiles %s, for speed.", what)
        compilation.skip_announcement()
        self._mode = mode
        return mode

    def step_function(self, *, is_frozen: bool) -> Update:
        """Returns what takes a step. Where a CPU would refuse an id, its loss is NaN."""
        if self._mode is Mode.OFF:
            plain = self._plain_traces.pick(is_frozen=is_frozen)
            if self._replicas.kind == "GPU":
                return lambda batch: _nan_unless_in_range(*plain(batch))
            return lambda batch: plain(batch)[0]
        for_xla = self._traces_for_xla.pick(is_frozen=is_frozen)
        if devices.is_on_cpu() and self._mode is not Mode.GRADIENTS:
            for_xla = vectorising.with_copies_of_weights(for_xla, self._step.count)

        def take_step(batch: Batch) -> tf.Tensor:
            # A batch of an odd size fits in no block, and is taken without XLA.
            is_odd = self._mode is Mode.BLOCK and blocks.may_vary(batch)
            step = self._plain_traces.pick(is_frozen=is_frozen) if is_odd else for_xla
            return _nan_unless_in_range(*step(batch))

        return take_step

    @functools.cached_property
    def _plain_traces(self) -> Traces:
        if isinstance(self._spec, microbatches.ReplicaBatches):
            return self._step.traced(self._spec)
        return Traces(self._step.function, self._step.while_frozen)

    def _best_mode(self) -> tuple[Mode, str | None]:
        """Returns the way to compile the step, and any reason why that would not help."""
        reader = self._reader
        function = self._step.function
        is_replicated = self._replicas.count > 1
        if self._replicas.kind == "GPU":
            unsuited = compilation.why_unsuited_on_gpu(function, reader.spec)
            mode = Mode.GRADIENTS if is_replicated else Mode.STEP
            return mode, self._step.why_not_compiled_on_gpu() or unsuited
        if is_replicated:
            return Mode.GRADIENTS, "across replicas it is chosen unasked only on GPUs"
        unsuited = compilation.why_unsuited(function, reader.spec, reader.batch_size)
        mode = Mode.BLOCK if self._gives_blocks and not unsuited else Mode.STEP
        return mode, unsuited

    def _try_whole(self) -> str | None:
        """Gets the whole step ready for XLA, and returns why it cannot be compiled, if so."""
        if graphs.has_recurrence(self._step.function):
            self._traces_for_xla = self._step.traced(for_xla=True)
        return compilation.why_uncompilable(self._traces_for_xla.usual, self._reader.sample)

    def _try_in_part(self) -> str | None:
        """Traces a step with compiled gradients, and returns why they cannot be compiled, if so."""
        step = self._step
        if overrides(step.parts.task, "train_step"):
            return "across replicas it cannot compile a train_step of your own"
        if step.weighted_losses:
            return "across replicas it cannot compile a weighted loss"
        train_step = CompiledGradients(step.parts)
        try:
            self._traces_for_xla = step.traced(self._spec, train_step=train_step)
        except RuntimeError as error:
            if not tf_errors.is_of_a_merge_call(error):
                raise
            return REPLICAS_MEET
        count = self._replicas.local_count * step.accumulation_steps
        microbatch, _ = microbatches.cut(self._reader.sample, 0, count)
        return train_step.why_uncompilable(microbatch)


def _nan_unless_in_range(loss: tf.Tensor, is_in_range: tf.Tensor) -> tf.Tensor:
    return tf.where(is_in_range, loss, math.nan)


def _as_it_began(began_with: Mode, mode: Mode, unsuited: str | None) -> tuple[Mode, str | None]:
    """Bends the best mode, and the reason against it, to what a resumed run began with."""
    if began_with is Mode.OFF:
        return mode, "the run began without it"
    if began_with is Mode.STEP and mode is Mode.BLOCK:
        return Mode.STEP, None
    compiles_the_same_part = (began_with is Mode.GRADIENTS) == (mode is Mode.GRADIENTS)
    return mode, None if compiles_the_same_part else unsuited
