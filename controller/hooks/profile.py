"""Captures a trace for TensorBoard's profiler."""

import contextlib
import logging
import os

import gin
import tensorflow as tf

from controller.hooks.base import Hook, State
from controller.policy import durations
from controller.policy.cadence import Cadence
from controller.policy.durations import StepConverter
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.support import checks, files

_log = logging.getLogger("epicycle")


@gin.configurable
class ProfileHook(Hook):
    """Traces the steps after `start_step`, up to and including `stop_step`."""

    # `_count_steps` works these out from `_range`.
    _start: int
    _stop: int

    def __init__(self, start_step: int | str = 10, stop_step: int | str = 20) -> None:
        self._range = [
            durations.checked("ProfileHook.start_step", start_step, minimum=0),
            durations.checked("ProfileHook.stop_step", stop_step),
        ]
        self._is_tracing = False
        self._staging = contextlib.ExitStack()
        super().__init__(at_steps=[start_step, stop_step])
        if all(isinstance(bound, int) for bound in self._range):
            self._count_steps(StepConverter(None))  # Plain steps can be checked at once.

    def _count_steps(self, scale: StepConverter) -> Cadence:
        self._start, stop = map(scale.steps, self._range)
        self._stop = checks.integer("ProfileHook.stop_step", stop, minimum=self._start + 1)
        return super()._count_steps(scale)

    def __call__(self, state: State) -> None:
        self._trace(state, self._start <= state.step < self._stop)

    def on_start(self, state: State) -> None:
        self(state)  # A run may resume inside the range.

    def on_end(self, state: State) -> None:
        self._trace(state, False)

    def _trace(self, state: State, wanted: bool) -> None:
        """Starts or stops the profiler, unless it is already as wanted."""
        folder = os.path.join(state.model_dir, TRAIN_SPLIT)
        if wanted and not self._is_tracing:
            local_folder = self._staging.enter_context(files.writable_folder(folder))
            tf.profiler.experimental.start(local_folder)
        elif self._is_tracing and not wanted:
            with self._staging:
                tf.profiler.experimental.stop()
            _log.info("Saved a profile up to step %d in %s.", state.step, folder)
        self._is_tracing = wanted
