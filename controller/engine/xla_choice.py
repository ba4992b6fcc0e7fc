"""How a trainer runs its step: as a plain graph, compiled, or compiled in blocks."""

import logging
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.compat import graphs
from controller.engine import blocks, compilation
from controller.engine.compilation import Mode
from controller.engine.feeds import Feed
from controller.engine.task_step import TaskStep

_log = logging.getLogger("epicycle")


class XlaChoice:
    def __init__(self, setting: Any, step: TaskStep, feed: Feed, *, is_replicated: bool) -> None:
        self._setting, self._step, self._feed = setting, step, feed
        self._is_replicated, self._mode = is_replicated, Mode.OFF
        self._traces = self._traces_for_xla = step.function, step.while_frozen

    def choose(self, began_with: Mode | None) -> Mode:
        if self._setting is False:
            return Mode.OFF
        feed, is_auto = self._feed, self._setting == "auto"
        unsuited = compilation.why_unsuited(self._step.function, feed.spec, feed.batch_size)
        mode = Mode.BLOCK if feed.gives_blocks and not unsuited else Mode.STEP
        why_not = unsuited if is_auto else None
        if is_auto and began_with:
            why_not = "the run began without it" if began_with is Mode.OFF else None
            mode = Mode.STEP if began_with is Mode.STEP else mode
        if self._is_replicated:
            why_not = "it cannot compile across replicas"
        if why_not := why_not or self._why_uncompilable():
            _log.log(logging.INFO if is_auto else logging.WARNING, "XLA is off: %s.", why_not)
            return Mode.OFF
        _log.info("XLA is on: it compiles the training step, for speed.")
        compilation.skip_announcement()
        self._mode = mode
        return mode

    def loss_function(self, *, is_frozen: bool) -> Callable[[Any], tf.Tensor]:
        """Takes a step. Where TensorFlow would have refused an id, XLA's loss is NaN."""

        def take_step(batch: Any) -> tf.Tensor:
            is_odd = self._mode is Mode.BLOCK and blocks.may_vary(batch)
            traces = self._traces if self._mode is Mode.OFF or is_odd else self._traces_for_xla
            loss, is_in_range = traces[is_frozen](batch)
            if self._mode is Mode.OFF or not compilation.is_on_cpu():
                return loss
            return tf.where(is_in_range, loss, math.nan)

        return take_step

    def _why_uncompilable(self) -> str | None:
        if graphs.has_recurrence(self._step.function):
            self._traces_for_xla = self._step.traced(for_xla=True)
        return compilation.why_uncompilable(self._traces_for_xla[0], self._feed.sample)
