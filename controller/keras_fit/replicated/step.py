"""Cuts a call's batches among its workers and replicas as Keras does.

Keras weighs each replica's mean loss alike, so where a batch is short the cut shapes the update.
"""

import dataclasses
from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.engine import microbatches
from controller.engine.microbatches import Integer
from controller.engine.parts import ModelParts
from controller.keras_fit.readers.shares import Shares
from controller.keras_fit.step import KerasStep
from controller.types import Batch

if TYPE_CHECKING:
    from controller.keras_fit.keras_task import KerasTask


def shares_of(task: "KerasTask", replicas: Replicas) -> Shares:
    """Returns how the task's batches are shared out among these replicas."""
    layers = ModelParts(task.build_model(), task).layers.values()
    has_batch_norm = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
    # Workers average their statistics, and in Keras 3 those of no rows are NaN.
    may_be_empty = not (has_batch_norm and replicas.workers.count > 1)
    return Shares(replicas=replicas.count, may_be_empty=may_be_empty)


class ReplicatedStep(KerasStep):
    """Gives each replica the rows that Keras would."""

    _task: "KerasTask"

    def _cut(self, batch: Batch, index: tf.Tensor) -> list[tuple[Batch, Integer]]:
        if isinstance(batch, microbatches.ReplicaBatches):  # It has been cut evenly, for GPUs.
            return super()._cut(batch, index)
        assert self._task.call
        count = self._replicas.local_count
        shares = dataclasses.replace(self._task.call.shares, replicas=count)
        return [shares.part(batch, first=replica, count=1) for replica in range(count)]
