"""Digests the variables outside a model that its step or its data reads.

Such are a weight that the loss captures, the network of a perceptual loss, and a teacher that
labels the examples in a pipeline.
"""

import dataclasses
import gc
import weakref
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from controller.compat import tf_private
from controller.compat.variables import LAYERS, handles_of
from controller.engine.model import initial_kernels
from controller.engine.model.training_state import TrainingState
from controller.fingerprints import digests
from controller.support.generators import MAX_TYPED_SEED
from controller.types import Layer


@dataclasses.dataclass(frozen=True)
class Description:
    """Digests of the first values of some variables.

    Attributes:
      vectors: One digest of all the scalars and vectors.
      matrices: For each of the others a digest of its values, and one that leaves out its draws.
    """

    vectors: str
    matrices: list[list[str]]


@dataclasses.dataclass
class _Note:
    """What a variable held when the script handed it over.

    Attributes:
      values: A digest of its values.
      without_chance: For a stock layer's kernel, a digest that leaves out what was drawn for it.
      left_by_call: A digest of the values that the last call of `fit` left, until the next begins.
    """

    handle: weakref.ref[tf.Tensor]
    is_matrix: bool
    values: str
    without_chance: str | None
    left_by_call: str | None = None


_notes: dict[int, _Note] = {}  # By the id of each variable's handle, while that is alive.


def of_step(state: TrainingState, *, is_seeded: bool, may_be_loaded: bool) -> Description:
    """Describes the first values of those that the step reads.

    Args:
      is_seeded: Whether the script has set a seed. If not, what is trained may have been drawn.
      may_be_loaded: Whether a run's first launch may assign to matrices and to trainable ones.
    """

    def counts(variable: tf.Variable) -> bool:
        if not variable.trainable:
            return not (may_be_loaded and _is_matrix(variable))
        is_read_only = state.written.isdisjoint(handles_of([variable]))
        return not may_be_loaded and (is_seeded or is_read_only)

    variables = [variable for key, variable in state.unnamed.items() if key.startswith("other/")]
    return _describe(filter(counts, variables), is_seeded=is_seeded)


def of_data(
    variables: Iterable[tf.Variable], state: TrainingState, *, is_seeded: bool
) -> Description:
    """Describes those of a split's `variables` that no checkpoint holds."""
    saved = handles_of(state.saved.values())
    unsaved = [variable for variable in variables if saved.isdisjoint(handles_of([variable]))]
    return _describe(unsaved, is_seeded=is_seeded)


def note_first_values(variables: Iterable[tf.Variable]) -> None:
    """Remembers the values of those that hold floats, before a checkpoint or a hook assigns any."""
    first_copies = [tf_private.copies_of(variable)[0] for variable in variables]
    floats = [variable for variable in first_copies if variable.dtype.is_floating]
    new = {str(place): each for place, each in enumerate(floats) if not _is_noted(each.handle)}
    without_chance = _digests_without_chance(new)
    for key, variable in new.items():
        handle_id = id(variable.handle)
        _notes[handle_id] = _Note(
            handle=weakref.ref(variable.handle),
            is_matrix=_is_matrix(variable),
            values=_digest_of_values(variable.handle),
            without_chance=without_chance.get(key),
        )
        weakref.finalize(variable.handle, _notes.pop, handle_id, None)
    for variable in floats:
        _notes[id(variable.handle)].left_by_call = None


def note_end_of_call() -> None:
    """Remembers the values that a call of `fit` has left, to see whether the script assigns others.

    What the call's callbacks assigned is no edit, since a finished call does not run them again.
    """
    for note in list(_notes.values()):
        handle = note.handle()
        if handle is not None:
            note.left_by_call = _digest_of_values(handle)


def _is_noted(handle: tf.Tensor) -> bool:
    """Returns whether a variable has a note, and the script has not assigned to it since."""
    note = _notes.get(id(handle))
    if note is None:
        return False
    return note.left_by_call is None or note.left_by_call == _digest_of_values(handle)


def _is_matrix(variable: tf.Variable) -> bool:
    return variable.shape.rank not in (0, 1)


def _digest_of_values(handle: tf.Tensor) -> str:
    values = np.asarray(tf_private.variable_of(handle).numpy())
    return digests.of_constant(initial_kernels.sample(values) if values.ndim > 1 else values)


def _digests_without_chance(variables: Mapping[str, tf.Variable]) -> dict[str, str]:
    """Returns by key a digest of each stock layer's kernel, whatever was drawn for it."""
    if not any(map(_is_matrix, variables.values())):
        return {}
    initialized = list(initial_kernels.find_initialized(variables, _live_layers()))
    kernels = initial_kernels.kernels_among(initialized)
    is_trained = initial_kernels.have_been_trained(initialized)
    given = initial_kernels.without_chance(kernels, is_trained=is_trained)
    return {
        key: digests.of_constant(kernel.values if kernel.seed < MAX_TYPED_SEED else given[key])
        for key, kernel in kernels.items()
    }


def _live_layers() -> list[Layer]:
    """Returns every layer in the process, since a variable does not know its own."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, LAYERS)}
    return [each for each in objects if type(each) in kinds]


def _describe(variables: Iterable[tf.Variable], *, is_seeded: bool) -> Description:
    """Describes first values. A matrix whose initializer is unknown counts only under a seed."""
    counted = list(variables)
    note_first_values(counted)
    notes = [_notes[handle_id] for handle_id in handles_of(counted) & _notes.keys()]
    vectors = [note.values for note in notes if not note.is_matrix]
    matrices = [
        [note.values, note.without_chance or note.values]
        for note in notes
        if note.is_matrix and (note.without_chance or is_seeded)
    ]
    return Description(vectors=digests.of_parts(sorted(vectors)), matrices=sorted(matrices))
