"""Finds out whether a step failed because of its batch, and on which example."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat
from controller.engine import microbatches
from controller.engine.rollback import Rollback
from controller.errors import ConfigError
from controller.solver import steps
from controller.support import tf_errors
from controller.types import Batch, ConcreteFunction, Model

_OTHERS_TRIED = 8


@dataclasses.dataclass(frozen=True)
class Suspect:
    """A batch that a step may have failed on.

    Attributes:
      name: Names the batch in a message.
      name_of_row: Names one of its examples, if the reader knows more of it than its row.
    """

    batch: Batch
    name: str
    name_of_row: Callable[[int], str] | None = None

    def describe_row(self, row: int) -> str:
        """Returns the best name that there is for one of its examples."""
        return self.name_of_row(row) if self.name_of_row else f"row {row} of {self.name}"


class _StepOnRows:
    """Runs a step on chosen rows of a batch, and undoes what it writes."""

    def __init__(self, step: ConcreteFunction, batch: Batch) -> None:
        self._step = step
        self._batch = batch
        self._rollback = Rollback(step)
        self.batch_size = int(steps.count_examples(batch))

    def failure(self, rows: Sequence[int], size: int | None = None) -> tf.errors.OpError | None:
        """Returns the step's error, if any. The rows are repeated to `size`, or the batch's."""
        size = self.batch_size if size is None else size
        try:
            with self._rollback.undoing():
                self._step(microbatches.take(self._batch, np.resize(rows, size).tolist()))
        except tf.errors.InvalidArgumentError as error:
            return error
        return None

    def bisect(self) -> Sequence[int]:
        """Returns the rows that are left after halving the batch down to one, towards a failure."""
        rows = range(self.batch_size)
        while len(rows) > 1:
            half = len(rows) // 2
            rows = rows[:half] if self.failure(rows[:half]) else rows[half:]
        return rows

    def passes_on_another(self, bad_row: int) -> bool:
        """Returns whether the step runs on any one of a few other rows."""
        others = [row for row in range(self.batch_size) if row != bad_row]
        return not all(self.failure([row]) for row in others[-_OTHERS_TRIED:])


def explain(step: ConcreteFunction, suspect: Suspect, model: Model, usual_batch: Batch) -> None:
    """Runs the step on parts of the batch, and raises a ConfigError if the batch is to blame."""
    trials = _StepOnRows(step, suspect.batch)
    size = trials.batch_size
    if not (size and _has_rows(suspect.batch, size) and trials.failure(range(size))):
        return

    needed = keras_compat.fixed_batch_size(model) or int(steps.count_examples(usual_batch))
    batch_spec = step.structured_input_signature[0][0]
    is_traced_for_any_size = not microbatches.static_size(batch_spec)
    if size != needed and is_traced_for_any_size and not trials.failure(range(size), needed):
        raise ConfigError(steps.wrong_batch_size(needed, suspect.name, size))

    rows = trials.bisect()
    error = trials.failure(rows)
    if error is None:
        return
    example = suspect.describe_row(rows[0])
    _explain_out_of_range(error, example)
    if trials.passes_on_another(rows[0]):
        cause = tf_errors.last_line(error)[:400]
        raise ConfigError(f"The step fails on {example}: {cause}") from error
    if shape := tf_errors.shape_mismatch(error):
        raise ConfigError(
            f"The model does not take {suspect.name}, of shape {steps.shapes_of(suspect.batch)}.\n"
            f"TensorFlow says: {shape[:300]}"
        ) from error


def _explain_out_of_range(error: tf.errors.OpError, example: str) -> None:
    """Raises a ConfigError if TensorFlow's error is about a label or an id that is out of range."""
    if label := tf_errors.bad_label(error):
        raise ConfigError(
            f"The label {label.value} of {example} is out of range: the model has {label.limit} "
            f"outputs, for the labels 0 to {label.limit - 1}."
        ) from error
    if index := tf_errors.bad_index(error):
        raise ConfigError(
            f"The id {index.value} in {example} is out of range: the table that it is looked up "
            f"in, such as an Embedding, has {index.limit} rows."
        ) from error


def _has_rows(batch: Batch, size: int) -> bool:
    """Returns whether each tensor that is no scalar has a row for each example."""
    leaves = (leaf for leaf in tf.nest.flatten(batch) if leaf is not None)
    return all(leaf.shape.rank == 0 or leaf.shape[0] == size for leaf in leaves)
