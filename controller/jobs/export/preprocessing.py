"""Looks for the preprocessing layers that an export of the bare model would leave out."""

import functools
import logging

import tensorflow as tf

from controller.compat import adapted
from controller.engine.model import adaptation
from controller.engine.model.loader import ScoredModel
from controller.engine.parts import ModelParts
from controller.errors import ConfigError
from controller.solver import steps
from controller.task import Task

_log = logging.getLogger("epicycle")

_UNKEPT = "a layer that build_inputs adapts"


def check_layers_left_out(scored: ScoredModel) -> None:
    """Refuses to leave out a layer whose absence no caller would notice, and names any other.

    Numbers that were not scaled or looked up give wrong answers without an error. Text in the place
    of ids is an error, and a vocabulary may be for the labels alone.
    """
    parts = scored.built.parts()
    states = [
        (parts.describe(path), adapted.state_of(layer))
        for path, layer in parts.adaptable.items()
        if _may_prepare_inputs(parts, path)
    ]
    states += [(_UNKEPT, state) for state in adaptation.unkept_states(scored.saved)]
    for name, state in states:
        if _turns_numbers_into_numbers(state, _takes_integers(scored)):
            raise ConfigError(
                f"The export would not hold {name}, and so would give wrong answers for raw "
                "values. Apply it in the Task's method serving_signature(self, model), and export "
                "a SavedModel. Run.load_model returns the bare model."
            )
    if states:
        _log.warning(
            "The export takes what the model takes, and does not hold %s. If that prepares the "
            "features, apply it in the Task's serving_signature, and export a SavedModel.",
            states[0][0],
        )


@functools.singledispatch
def check_code_left_out(task: Task, scored: ScoredModel) -> None:
    """Refuses to leave out code around the model's call, for a kind of Task that registers some."""


def _turns_numbers_into_numbers(state: adapted.State, takes_integers: bool) -> bool:
    """Returns whether a layer with this state may stand between raw numbers and the model."""
    if "vocabulary" in state:
        return takes_integers and tf.as_dtype(state["vocabulary"].dtype).is_integer
    return "mean" in state or "bin_boundaries" in state


def _takes_integers(scored: ScoredModel) -> bool:
    spec = scored.built.reader.spec
    features = spec[0] if steps.has_labels(spec) else spec
    return any(feature.dtype.is_integer for feature in tf.nest.flatten(features))


def _may_prepare_inputs(parts: ModelParts, path: str) -> bool:
    """Returns False for a layer of the model or of a teacher, and for a decoder."""
    if not path.startswith("task/") or getattr(parts.adaptable[path], "invert", False):
        return False
    holder = "/".join(path.split("/")[:2])
    in_holder = (key for key in parts.variables if key.startswith(f"{holder}/"))
    return not any(key.endswith("/kernel") for key in in_holder)
