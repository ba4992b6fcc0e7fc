"""The inner loop in Python, for steps that take far longer than a call from Python does.

A loop in a graph has to pass every variable through, which takes seconds to trace and to optimise
for a large model, and would save it nothing.
"""

import functools
import math

import numpy as np
import tensorflow as tf

from controller.engine.inputs.reader import TrainingReader
from controller.engine.step.train_step import TrainStep, Update
from controller.engine.training.graph_loop import LoopResult
from controller.types import Batch


class PythonLoop:
    """An inner loop that calls each step by itself. It ends early on a NaN loss, or on `is_halted`.

    A read that may hang is made on another thread, so that a stop can leave it.

    Args:
      update: Takes one step on a batch, and returns the loss.
    """

    def __init__(
        self, *, update: Update, step: TrainStep, reader: TrainingReader, is_halted: tf.Variable
    ) -> None:
        self._update = update
        self._step = step
        self._reader = reader
        self._is_halted = is_halted
        read = tf.function(lambda *arguments: reader.read(*arguments), autograph=False)
        self._read = read.get_concrete_function(reader.iterator, tf.TensorSpec([], tf.int64))

    def __call__(self, num_steps: int) -> LoopResult:
        """Takes up to `num_steps` steps. It raises Abandoned if a stop comes while input hangs."""
        first = int(self._step.count)
        losses = []
        for step in range(first + 1, first + num_steps + 1):
            loss = self._take_step(step, self._batch_for(step))
            losses.append(loss)
            if not math.isfinite(loss) or self._is_halted or self._reader.pauses_after(step):
                break
        rates = {name: float(rate) for name, rate in self._step.rates_and_scales().items()}
        return LoopResult(
            first=first,
            last=first + len(losses),
            loss=losses[-1] if losses else 0.0,
            losses=np.array(losses, np.float64),
            rates=rates,
        )

    def _batch_for(self, step: int) -> Batch:
        reader = self._reader
        read = functools.partial(self._read, reader.iterator, tf.constant(step - 1, tf.int64))
        if reader.is_in_memory:
            batch = read()
        else:
            batch = reader.wait.finish_read(reader.wait.start_read(read), can_be_abandoned=True)
        reader.remember(batch)
        return batch

    def _take_step(self, step: int, batch: Batch) -> float:
        """Takes the step with this number, and returns its loss."""
        return float(self._update(batch))
