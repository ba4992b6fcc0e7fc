"""The part of an eager run's state that no trial of its step shows."""

import logging

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat import tf_private
from controller.compat.variables import METRICS, handles_of
from controller.engine.eager import counters, generator_states, marks, places
from controller.engine.eager.marks import Mark
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.support.messages import some

_log = logging.getLogger("epicycle")

_OF_VARIABLES = f"{counters.PREFIX}variables/"


class PythonState:
    """Saves the counters and the variables in globals, and warns of what else a restart loses.

    Args:
      written: The handles of the variables that the step was seen to write.
    """

    def __init__(self, state: TrainingState, written: set[int]) -> None:
        self._parts = state.parts
        counters.begin(self._parts)
        # The unnamed ones are numbered in order of use, and another launch may try another branch.
        renumbered = handles_of(state.unnamed.values()) & written
        keyed_for_good = handles_of(state.saved.values()) - renumbered
        self._variables = {
            _OF_VARIABLES + key: variable
            for key, variable in outer_variables(self._parts).items()
            if keyed_for_good.isdisjoint(handles_of([variable]))
        }
        self._marks = [Mark(place) for place in places.of_training(self._parts) if place.is_read]

    def tensors(self) -> dict[str, tf.Tensor]:
        """Returns the counters and the variables, by their keys in a checkpoint."""
        values = {key: tf_private.read_to_host(each) for key, each in self._variables.items()}
        return counters.as_tensors(self._parts) | values

    def load_variables(self, saved: TensorReader) -> None:
        """Loads those of the variables that the checkpoint has."""
        fitting = {
            key: each for key, each in self._variables.items() if not saved.misfit(key, each)
        }
        saved.load(fitting, remedy="")

    def warn_of_unsaved(self) -> None:
        """Warns, once, if training has changed something that the step reads and that is lost."""
        names = sorted({mark.place.name for mark in self._marks if self._is_lost(mark)})
        if not names:
            return
        self._marks = []
        _log.warning(
            "The eager step reads %s, which training changes and no checkpoint holds, so after a "
            "restart the weights may differ from an unbroken run's. To resume exactly, keep that "
            "state in variables or single numbers, and draw with np.random's own functions.",
            some(names),
        )

    def _is_lost(self, mark: Mark) -> bool:
        value = mark.place.get()
        if marks.is_number(value) or isinstance(mark.place.holder, METRICS):
            return False
        if generator_states.is_saved(value):
            return False
        if isinstance(value, dict) and self._holds_only_counters(value):
            return False
        if isinstance(value, str):
            return value != mark.value
        return mark.is_reassigned or mark.has_other_contents

    def _holds_only_counters(self, items: dict[object, object]) -> bool:
        """Returns whether each item of a dict is a place of its own, which is judged by itself."""
        named = {mark.place.name for mark in self._marks if mark.place.holder is items}
        return items.keys() <= named


def outer_variables(parts: ModelParts) -> dict[str, tf.Variable]:
    """Returns the variables that the step's code may use, beyond the model's and the Task's."""
    namer = ModelParts(parts.model, parts.task).namer  # It has named those, and passes them by.
    variables: dict[str, tf.Variable] = {}
    for place in places.of_training(parts):
        variables |= namer.name(place.key, place.get())
    return variables
