"""In what order training sees a source's examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from controller.data import shuffling
from controller.data.classes import Classes
from controller.data.source import Order, Source, each_once_an_epoch
from controller.errors import ConfigError
from controller.support import checks

_POLICIES = ("epoch", "proportional", "uniform", "weighted")
_WEIGHTS = "Sampler.class_weights"


@gin.configurable
class Sampler:
    """Orders the training source.

    Args:
      policy: "epoch" takes each example exactly once an epoch. Under the others each class repeats
        by itself, and classes are drawn in proportion to their size ("proportional"), equally
        ("uniform") or by `class_weights` ("weighted").
      class_weights: A weight for each class, as a list, or a dict by name or id.
    """

    def __init__(
        self,
        policy: str = "epoch",
        class_weights: Sequence[float] | Mapping[str | int, float] | None = None,
    ) -> None:
        self.policy = checks.choice("Sampler.policy", policy, _POLICIES)
        self._class_weights = class_weights
        if (policy == "weighted") != (class_weights is not None):
            raise ConfigError(
                f"Sampler.policy = 'weighted' and {_WEIGHTS} go together. Set both, or neither.",
                setting=_WEIGHTS if class_weights is not None else "Sampler.policy",
            )

    def describe(self) -> dict[str, Any]:
        return {"Sampler.policy": self.policy, "Sampler.class_weights": self._class_weights}

    def order(self, source: Source) -> Order:
        if self.policy == "epoch":
            return each_once_an_epoch(source)
        classes = Classes(source, f"Sampler.policy = {self.policy!r}", "Sampler.policy")
        weights = self._weights(classes)

        def by_class(positions: np.ndarray, seed: int) -> np.ndarray:
            drawn, turns = shuffling.interleave(positions, weights, seed)
            keys = shuffling.hashed(seed, drawn)
            return classes.member(drawn, shuffling.shuffled(turns, classes.sizes[drawn], keys))

        return by_class

    def require_default(self, reason: str) -> None:
        if self.policy != "epoch":
            raise ConfigError(f"Sampler.policy has no effect: {reason}.", setting="Sampler.policy")

    def _weights(self, classes: Classes) -> np.ndarray:
        if self.policy != "weighted":
            return classes.sizes * 1.0 if self.policy == "proportional" else np.ones(len(classes))
        given: Any = self._class_weights
        if isinstance(given, Mapping):
            keys = [
                id_ if id_ in given else classes.name(number)
                for number, id_ in enumerate(classes.ids.tolist())
            ]
            if wrong := [
                *(key for key in given if key not in keys),
                *(k for k in keys if k not in given),
            ]:
                problem = "is no class of the data" if wrong[0] in given else "has no weight"
                raise ConfigError(f"In {_WEIGHTS}, {wrong[0]!r} {problem}.", setting=_WEIGHTS)
            given = [given[key] for key in keys]
        return checked_weights(_WEIGHTS, given, len(classes))


def checked_weights(setting: str, weights: Any, count: int) -> np.ndarray:
    values = np.array([checks.number(setting, weight) for weight in checks.as_list(weights)])
    if len(values) != count or not values.any():
        raise checks.reject(setting, weights, f"{count} weights, not all of them 0")
    return values
