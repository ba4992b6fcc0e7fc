"""A fault of training, with its kind, its layers and a message for the user."""

import dataclasses
import enum
from collections.abc import Sequence

from controller.jobs.inspection.evidence import LayerEvidence

_MAX_LAYERS_NAMED = 3


class Kind(enum.StrEnum):
    """The kinds of fault, as the report names them."""

    NOT_FINITE = "not_finite"
    RATE_TOO_HIGH = "rate_too_high"
    RATE_TOO_LOW = "rate_too_low"
    DEAD_UNITS = "dead_units"
    SATURATED = "saturated"
    VANISHING_GRADIENTS = "vanishing_gradients"
    EXPLODING_GRADIENTS = "exploding_gradients"
    NO_GRADIENT = "no_gradient"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
      layers: The paths of the layers that have it, in the model's order.
    """

    kind: str
    layers: list[str]
    message: str

    @classmethod
    def about(cls, kind: Kind, layers: Sequence[LayerEvidence], message: str) -> "Finding":
        return cls(kind.value, [layer.info.path for layer in layers], message)


def name_some(layers: Sequence[LayerEvidence]) -> str:
    """Names the first few layers, and counts the rest."""
    names = [layer.info.label for layer in layers]
    if len(names) > _MAX_LAYERS_NAMED + 1:
        names[_MAX_LAYERS_NAMED:] = [f"{len(names) - _MAX_LAYERS_NAMED} more layers"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
