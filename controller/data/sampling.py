"""Chooses the order in which training sees a source's examples."""

from collections.abc import Mapping, Sequence

import gin
import numpy as np

from controller.data import shuffling
from controller.data.classes import Classes
from controller.data.source import Order, Source, each_once_an_epoch
from controller.errors import ConfigError
from controller.support import checks
from controller.types import Json

_POLICIES = ("epoch", "proportional", "uniform", "weighted")
_WEIGHTS = "Sampler.class_weights"


@gin.configurable
class Sampler:
    """Orders the training data.

    Args:
      policy: "epoch" takes each example exactly once an epoch. Under the others each class repeats
        by itself, and classes are drawn in proportion to their size ("proportional"), equally
        ("uniform") or by `class_weights` ("weighted").
      class_weights: A weight for each class, as a list, or a dict by name or id.
      deterministic: Whether a tf.data pipeline keeps its order although it says
        `deterministic=False`. Otherwise it does not resume exactly.
    """

    def __init__(
        self,
        policy: str = "epoch",
        class_weights: Sequence[float] | Mapping[str | int, float] | None = None,
        deterministic: bool = True,
    ) -> None:
        self.deterministic = checks.boolean("Sampler.deterministic", deterministic)
        self.policy = checks.choice("Sampler.policy", policy, _POLICIES)
        self._class_weights = class_weights
        if (policy == "weighted") != (class_weights is not None):
            raise ConfigError(
                f"Sampler.policy = 'weighted' and {_WEIGHTS} go together. Set both, or neither.",
                setting=_WEIGHTS if class_weights is not None else "Sampler.policy",
            )

    def describe(self) -> dict[str, Json]:
        """Returns its settings, by their gin names."""
        return {"Sampler.policy": self.policy, "Sampler.class_weights": self._class_weights}

    def order(self, source: Source) -> Order:
        """Returns the order that the policy gives this source."""
        if self.policy == "epoch":
            return each_once_an_epoch(source)
        classes = Classes(
            source, needed_by=f"Sampler.policy = {self.policy!r}", setting="Sampler.policy"
        )
        weights = self._weights(classes)

        def by_class(positions: np.ndarray, seed: int) -> np.ndarray:
            drawn, positions_in_class = shuffling.interleave(positions, weights, seed)
            keys = shuffling.hashed(seed, drawn)
            ranks = shuffling.shuffled(positions_in_class, classes.sizes[drawn], keys)
            return classes.member(drawn, ranks)

        return by_class

    def require_default(self, reason: str) -> None:
        """Raises a ConfigError if a policy was chosen, which for `reason` would have no effect."""
        if self.policy != "epoch":
            raise ConfigError(f"Sampler.policy has no effect: {reason}.", setting="Sampler.policy")

    def _weights(self, classes: Classes) -> np.ndarray:
        if self.policy == "proportional":
            return classes.sizes * 1.0
        if self.policy != "weighted":
            return np.ones(len(classes))
        weights = self._class_weights
        if isinstance(weights, Mapping):
            weights = _in_order_of_classes(weights, classes)
        return checked_weights(_WEIGHTS, weights, count=len(classes))


def checked_weights(setting: str, weights: object, count: int) -> np.ndarray:
    """Returns the weights as an array. There must be `count`, none negative and not all 0."""
    values = np.array([checks.number(setting, weight) for weight in checks.as_list(weights)])
    if len(values) != count or not values.any():
        raise checks.reject(setting, weights, f"{count} weights, not all of them 0")
    return values


def _in_order_of_classes(weights: Mapping[str | int, float], classes: Classes) -> list[float]:
    """Returns each class's weight from a dict that must have all of them, by id or by name."""
    keys = [
        id_ if id_ in weights else classes.name(number)
        for number, id_ in enumerate(classes.ids.tolist())
    ]
    for key in weights:
        if key not in keys:
            raise ConfigError(f"In {_WEIGHTS}, {key!r} is no class of the data.", setting=_WEIGHTS)
    for key in keys:
        if key not in weights:
            raise ConfigError(f"In {_WEIGHTS}, {key!r} has no weight.", setting=_WEIGHTS)
    return [weights[key] for key in keys]
