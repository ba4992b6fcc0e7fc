"""Lays out a call's epochs over its data, by the rules of the model's Keras library."""

import dataclasses
import logging
import math

import tensorflow as tf

from controller.exact import stages
from controller.keras_fit import inputs
from controller.keras_fit.epochs import AfterTheEnd, CallEpochs
from controller.keras_fit.inputs import SplitData
from controller.policy.durations import OPEN_ENDED

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """What decides the lengths of a call's epochs.

    Attributes:
      data: The training data.
      num_epochs: How many epochs the call asks for.
    """

    data: SplitData
    batch_size: int
    steps_per_epoch: int | None
    steps_per_execution: int
    num_epochs: int
    is_keras3: bool

    @property
    def steps_in_whole_epoch(self) -> int | None:
        """`steps_per_epoch` as Keras obeys it. Keras 3 takes whole executions, even beyond it."""
        if not (self.steps_per_epoch and self.is_keras3):
            return self.steps_per_epoch
        executions = math.ceil(self.steps_per_epoch / self.steps_per_execution)
        return executions * self.steps_per_execution

    def epochs(self, *, first_step: int, first: int) -> CallEpochs:
        """Returns the epochs from number `first` on. This may read all the data, to count it."""
        batches = inputs.count_batches(self.data, self.batch_size)
        epochs = CallEpochs(
            steps=self.steps_in_whole_epoch or batches or OPEN_ENDED,
            first_step=first_step,
            first=first,
            steps_per_execution=self.steps_per_execution,
            batches=batches or None,  # If the data is empty, its reader says so.
            hides_length=inputs.may_end_unannounced(self.data),
            is_one_pass_each=not self.steps_per_epoch,
        )
        if epochs.is_open_ended and isinstance(self.data, tf.data.Dataset):
            epochs.steps = epochs.batches = _count_by_reading(self.data) or 1
        if not self.is_keras3:
            self._follow_tf_keras(epochs)
        elif inputs.is_generator(self.data):
            epochs.after_the_end = AfterTheEnd.REPEAT_PEEKED
        return epochs

    def ends_by_num_epochs(self, epochs: CallEpochs) -> bool:
        """Returns whether the data runs out at a step that more epochs would put off."""
        runs_out = epochs.after_the_end == AfterTheEnd.STOP and epochs.batches is not None
        return runs_out and inputs.is_arrays(self.data)

    def _follow_tf_keras(self, epochs: CallEpochs) -> None:
        """Applies tf_keras's rules. It reads some data anew for each epoch, and other data once."""
        is_one_pass_each = epochs.steps == epochs.batches
        if is_one_pass_each:
            return
        epochs.after_the_end = AfterTheEnd.STOP
        if inputs.is_arrays(self.data):  # It reads them once for each epoch that was asked for.
            in_all = (epochs.batches or 0) * self.num_epochs
            epochs.batches = in_all if in_all < epochs.steps * self.num_epochs else None
        elif inputs.is_py_dataset(self.data) and epochs.steps < (epochs.batches or math.inf):
            epochs.batches = None


def _count_by_reading(dataset: tf.data.Dataset) -> int:
    _log.info("Counting the dataset's batches. To save that pass, give steps_per_epoch.")
    # Training reads such a copy too, so the script's own cache would be filled in vain.
    return sum(1 for _ in stages.made_exact(dataset, seed="counting"))
