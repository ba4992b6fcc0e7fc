"""Tells the user of the preprocessing layers that an export of the bare model does not hold."""

import logging

from controller.engine.model import adaptation
from controller.engine.model.loader import ScoredModel
from controller.engine.parts import ModelParts

_log = logging.getLogger("epicycle")


def warn_of_layers_left_out(scored: ScoredModel) -> None:
    """Names a vocabulary or statistics outside the model. They may be for the labels alone."""
    parts = scored.built.parts()
    outside = [parts.describe(path) for path in parts.adaptable if _may_prepare_inputs(parts, path)]
    if adaptation.unkept_states(scored.saved):
        outside.append("a layer that build_inputs adapts")
    if outside:
        _log.warning(
            "The export takes what the model takes, and does not hold %s. If that prepares the "
            "features, apply it in the Task's serving_signature, and export a SavedModel.",
            outside[0],
        )


def _may_prepare_inputs(parts: ModelParts, path: str) -> bool:
    """Returns False for a layer of the model or of a teacher, and for a decoder."""
    if not path.startswith("task/") or getattr(parts.adaptable[path], "invert", False):
        return False
    holder = "/".join(path.split("/")[:2])
    in_holder = (key for key in parts.variables if key.startswith(f"{holder}/"))
    return not any(key.endswith("/kernel") for key in in_holder)
