"""Finds out whether a step failed because of its batch, and on which example."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import keras_compat
from controller.engine import microbatches
from controller.engine.rollback import Rollback
from controller.errors import ConfigError
from controller.solver import steps
from controller.support import tf_errors

_OTHERS_TRIED = 8


@dataclasses.dataclass(frozen=True)
class Suspect:
    batch: Any
    name: str
    name_of_row: Callable[[int], str] | None = None


def explain(step: Any, suspect: Suspect, model: Any, usual_batch: Any) -> None:
    """Runs `step`, a concrete function, on parts of the batch. Raises if the batch is to blame."""
    rollback, size = Rollback(step), int(steps.count_examples(suspect.batch))

    def failure(rows: Sequence[int], count: int = size) -> tf.errors.OpError | None:
        try:
            with rollback.undoing():
                step(microbatches.take(suspect.batch, np.resize(rows, count).tolist()))
        except tf.errors.InvalidArgumentError as error:
            return error
        return None

    if not _has_rows(suspect.batch, size) or not failure(rows := range(size)):
        return
    needed = keras_compat.fixed_batch_size(model) or int(steps.count_examples(usual_batch))
    is_any_size = not microbatches.static_size(step.structured_input_signature[0][0])
    if size != needed and is_any_size and not failure(rows, needed):
        raise ConfigError(steps.wrong_batch_size(needed, suspect.name, size))
    while len(rows) > 1:
        half = len(rows) // 2
        rows = rows[:half] if failure(rows[:half]) else rows[half:]
    if (error := failure(rows)) is None:
        return
    example = f"row {rows[0]} of {suspect.name}"
    example = suspect.name_of_row(rows[0]) if suspect.name_of_row else example
    if label := tf_errors.bad_label(error):
        raise ConfigError(
            f"The label {label.value} of {example} is out of range: the model has {label.limit} "
            f"outputs, for the labels 0 to {label.limit - 1}."
        ) from error
    if index := tf_errors.bad_index(error):
        raise ConfigError(
            f"The id {index.value} in {example} is out of range: the table that it is looked up in, "
            f"such as an Embedding, has {index.limit} rows."
        ) from error
    others = [row for row in range(size) if row != rows[0]][-_OTHERS_TRIED:]
    if not all(failure([row]) for row in others):
        cause = tf_errors.last_line(error)[:400]
        raise ConfigError(f"The step fails on {example}: {cause}") from error
    if shape := tf_errors.shape_mismatch(error):
        raise ConfigError(
            f"The model does not take {suspect.name}, of shape {steps.shapes_of(suspect.batch)}.\n"
            f"TensorFlow says: {shape[:300]}"
        ) from error


def _has_rows(batch: Any, size: int) -> bool:
    leaves = (leaf for leaf in tf.nest.flatten(batch) if leaf is not None)
    return all(leaf.shape.rank == 0 or leaf.shape[0] == size for leaf in leaves)
