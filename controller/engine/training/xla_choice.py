"""How a trainer runs its step: as a plain graph, or compiled whole, in blocks or in part."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import graphs
from controller.engine import microbatches
from controller.engine.inputs import blocks
from controller.engine.inputs.reader import TrainingReader
from controller.engine.step import compilation, vectorising
from controller.engine.step.compilation import Mode
from controller.engine.step.compiled_gradients import REPLICAS_MEET, CompiledGradients
from controller.engine.step.train_step import TrainStep
from controller.support import tf_errors
from controller.task import overrides

_log = logging.getLogger("epicycle")


class XlaChoice:
    def __init__(
        self,
        setting: Any,
        step: TrainStep,
        reader: TrainingReader,
        replicas: Replicas,
        *,
        goes_past_nan: bool,
    ) -> None:
        # A block that ends early drops the batches that were read for it.
        self._gives_blocks = reader.gives_blocks and (reader.can_seek or not goes_past_nan)
        self._setting, self._step, self._reader, self._replicas = setting, step, reader, replicas
        self._mode, self._spec = Mode.OFF, reader.spec
        if replicas.kind == "GPU":
            self._spec = microbatches.split_spec(reader.spec, replicas.local_count)
        self._traces_for_xla = step.function, step.while_frozen

    def choose(self, began_with: Mode | None) -> Mode:
        if self._setting is False or self._replicas.kind == "TPU":  # Which compiles by itself.
            return Mode.OFF
        is_auto, (mode, unsuited) = self._setting == "auto", self._fitting()
        why_not = unsuited if is_auto else None
        if is_auto and began_with:
            if began_with is Mode.OFF:
                why_not = "the run began without it"
            elif (began_with is Mode.GRADIENTS) == (mode is Mode.GRADIENTS):
                why_not = None
            mode = Mode.STEP if (began_with, mode) == (Mode.STEP, Mode.BLOCK) else mode
        is_in_part = mode is Mode.GRADIENTS
        if why_not := why_not or (self._why_not_in_part if is_in_part else self._why_not_whole)():
            _log.log(logging.INFO if is_auto else logging.WARNING, "XLA is off: %s.", why_not)
            return Mode.OFF
        what = "each replica's forward pass and gradients" if is_in_part else "the training step"
        _log.info("XLA is on: it compiles %s, for speed.", what)
        compilation.skip_announcement()
        self._mode = mode
        return mode

    def loss_function(self, *, is_frozen: bool) -> Callable[[Any], tf.Tensor]:
        """Takes a step. Where TensorFlow would have refused an id, XLA's loss is NaN."""
        if self._mode is Mode.OFF:
            plain = self._plain_traces[is_frozen]
            return lambda batch: plain(batch)[0]
        usual, is_on_cpu = self._traces_for_xla[is_frozen], compilation.is_on_cpu()
        if is_on_cpu and self._mode is not Mode.GRADIENTS:
            usual = vectorising.with_copies_of_weights(usual, self._step.count)

        def take_step(batch: Any) -> tf.Tensor:
            is_odd = self._mode is Mode.BLOCK and blocks.may_vary(batch)
            loss, is_in_range = (self._plain_traces[is_frozen] if is_odd else usual)(batch)
            return tf.where(is_in_range, loss, math.nan) if is_on_cpu else loss

        return take_step

    @functools.cached_property
    def _plain_traces(self) -> tuple[Any, Any]:
        if isinstance(self._spec, microbatches.ReplicaBatches):
            return self._step.traced(self._spec)
        return self._step.function, self._step.while_frozen

    def _fitting(self) -> tuple[Mode, str | None]:
        """The way to compile it, and why that would not help, if so."""
        reader, function, is_replicated = (
            self._reader,
            self._step.function,
            self._replicas.count > 1,
        )
        if self._replicas.kind == "GPU":
            unsuited = compilation.why_unsuited_on_gpu(function, reader.spec)
            unsuited = self._step.why_not_compiled_on_gpu() or unsuited
            return Mode.GRADIENTS if is_replicated else Mode.STEP, unsuited
        if is_replicated:
            return Mode.GRADIENTS, "across replicas it is chosen unasked only on GPUs"
        unsuited = compilation.why_unsuited(function, reader.spec, reader.batch_size)
        return Mode.BLOCK if self._gives_blocks and not unsuited else Mode.STEP, unsuited

    def _why_not_whole(self) -> str | None:
        if graphs.has_recurrence(self._step.function):
            self._traces_for_xla = self._step.traced(for_xla=True)
        return compilation.why_uncompilable(self._traces_for_xla[0], self._reader.sample)

    def _why_not_in_part(self) -> str | None:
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
        piece, _ = microbatches.cut(
            self._reader.sample, 0, self._replicas.local_count * step.accumulation_steps
        )
        return train_step.why_uncompilable(piece)
