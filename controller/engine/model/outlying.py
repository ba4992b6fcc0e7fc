"""Digests the variables outside a model that its step or its data reads.

Such are a weight that the loss captures, the network of a perceptual loss, and a teacher that
labels the examples in a pipeline.
"""

import weakref
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from controller.compat import tf_private
from controller.compat.variables import handles_of
from controller.engine.model import initial_kernels
from controller.engine.model.training_state import TrainingState
from controller.fingerprints import digests

_first_values: dict[int, str] = {}  # By the id of each variable's handle, while that is alive.


def of_step(state: TrainingState, *, is_seeded: bool, may_be_loaded: bool) -> str:
    """Returns a digest of the first values of those that the step reads.

    Args:
      is_seeded: Whether the script has set a seed. If not, what is trained may have been drawn.
      may_be_loaded: Whether a run's first launch may give the trainable ones other values.
    """

    def counts(variable: tf.Variable) -> bool:
        if not variable.trainable:
            return True
        is_read_only = state.written.isdisjoint(handles_of([variable]))
        return not may_be_loaded and (is_seeded or is_read_only)

    variables = [variable for key, variable in state.unnamed.items() if key.startswith("other/")]
    return _digest(filter(counts, variables), is_seeded=is_seeded)


def of_data(variables: Iterable[tf.Variable], state: TrainingState, *, is_seeded: bool) -> str:
    """Returns a digest of those of a split's `variables` that no checkpoint holds."""
    saved = handles_of(state.saved.values())
    unsaved = [variable for variable in variables if saved.isdisjoint(handles_of([variable]))]
    return _digest(unsaved, is_seeded=is_seeded)


def note_first_values(variables: Iterable[tf.Variable]) -> None:
    """Remembers the values of those that hold floats, before a checkpoint or a hook assigns any."""
    for variable in variables:
        first_copy = tf_private.copies_of(variable)[0]
        key = id(first_copy.handle)
        if variable.dtype.is_floating and key not in _first_values:
            values = np.asarray(first_copy.numpy())
            compared = initial_kernels.sample(values) if values.ndim > 1 else values
            _first_values[key] = digests.of_constant(compared)
            weakref.finalize(first_copy.handle, _first_values.pop, key)


def _digest(variables: Iterable[tf.Variable], *, is_seeded: bool) -> str:
    """Digests first values. Without a seed it leaves out matrices, which may have been drawn."""
    counted = [variable for variable in variables if is_seeded or variable.shape.rank in (0, 1)]
    note_first_values(counted)
    keys = handles_of(counted) & _first_values.keys()
    return digests.of_parts(sorted(_first_values[key] for key in keys))
