"""Refuses an export that would lack the layers which prepare the model's inputs."""

import tensorflow as tf

from controller.engine.model import adaptation
from controller.engine.model.loader import ScoredModel
from controller.engine.parts import ModelParts
from controller.solver import steps


def require_in_the_model(scored: ScoredModel) -> None:
    """Refuses to export the bare model, if it was scored behind a vocabulary or statistics."""
    parts = scored.built.parts()
    outside = [
        parts.describe(path) for path in parts.adaptable if _may_prepare_inputs(scored, parts, path)
    ]
    if adaptation.unkept_states(scored.saved):
        outside.append("a layer that build_inputs adapts")
    if outside:
        scored.acceptance.require(
            f"The export would lack {outside[0]}, which is not in the model, so it would not take "
            "the data that was scored.",
            "Keep the layer on the Task, apply it in a method serving_signature(self, model), and "
            "export a SavedModel. Or train with the layer in the model.",
        )


def _may_prepare_inputs(scored: ScoredModel, parts: ModelParts, path: str) -> bool:
    """Returns False for a layer of the model or of a teacher, a decoder, and a lookup of labels."""
    layer = parts.adaptable[path]
    if not path.startswith("task/") or getattr(layer, "invert", False):
        return False
    holder = "/".join(path.split("/")[:2])
    if any(key.startswith(f"{holder}/") and key.endswith("/kernel") for key in parts.variables):
        return False
    if getattr(layer, "output_mode", None) != "int":
        return True
    spec = scored.built.reader.spec
    features = spec[0] if steps.has_labels(spec) else spec
    return any(feature.dtype.is_integer for feature in tf.nest.flatten(features))
