"""Each named loss's options, and their weighted sum."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import gin
import tensorflow as tf

from controller.compat import gin_private
from controller.errors import ConfigError
from controller.solver import comparisons, weighted
from controller.solver.comparisons import Comparison
from controller.solver.weighted import Weighted
from controller.support import checks


@gin.configurable
class Loss:
    """The options of the loss whose key is the gin scope: `semantic_loss/Loss.weight = 2`.

    Args:
      name: For a `Comparison`: the function to use in place of the Task's choice.
      weight: Scales the loss. 0 switches it off.
      top_k_percent: The fraction of each example's pixels to keep, hardest first.
    """

    def __init__(
        self, name: str | None = None, weight: float = 1.0, top_k_percent: float = 1.0
    ) -> None:
        owner = f"{gin.current_scope_str()}/Loss".removeprefix("/")
        self.name = (
            name if name is None else checks.choice(f"{owner}.name", name, comparisons.NAMES)
        )
        self.weight = checks.number(f"{owner}.weight", weight)
        self.top_k = checks.number(
            f"{owner}.top_k_percent", top_k_percent, positive=True, at_most=1
        )

    def reduce(self, key: str, loss: Any, weights: Any = None, outputs: Any = None) -> tf.Tensor:
        """`weights` are the batch's. `outputs` are the model's, which may carry masks."""
        if isinstance(loss, tf.RaggedTensor):
            loss = Weighted(loss)
        if isinstance(loss, Weighted):
            if self.top_k < 1:
                raise ConfigError(
                    f"{key} is Weighted, so top_k_percent cannot choose among its values. "
                    "Return a controller.Comparison, which takes weights too.",
                    setting=f"{key}/Loss.top_k_percent",
                )
            mask = weighted.mask_for(loss.losses, outputs)
            dense = loss.padded()
            losses = self._as_losses(key, dense.losses)
            return weighted.mean(
                key, losses, self.weight, own=dense.weights, batch=weights, mask=mask
            )
        mask = None
        if isinstance(loss, Comparison):
            name = self.name or checks.choice("Comparison's name", loss.name, comparisons.NAMES)
            self._require_pixels(key, name != "depth_loss" and loss.predictions.shape.rank != 2)
            if loss.weights is None:
                of_outputs = weighted.mask_for(loss.predictions, outputs)
                if weighted.covers(of_outputs, loss.predictions.shape[:-1]):
                    loss = dataclasses.replace(
                        loss, weights=weighted.like(of_outputs, loss.predictions[..., 0])
                    )
            losses = comparisons.per_example(loss, name, self.top_k, key)
        else:
            losses = self._as_losses(key, loss)
            mask = weighted.mask_of_plain_loss(key, losses, outputs)
            self._require_pixels(key, losses.shape.rank != 1)
            if self.top_k < 1:
                losses = losses if mask is None else losses * weighted.like(mask, losses)
                losses, mask = comparisons.hardest_mean(losses, self.top_k), None
        if weights is not None or mask is not None:
            return weighted.mean(key, losses, self.weight, batch=weights, mask=mask)
        mean = tf.reduce_mean(losses)
        return mean if self.weight == 1 else mean * self.weight

    def _as_losses(self, key: str, loss: Any) -> tf.Tensor:
        if self.name:
            raise ConfigError(
                f"The Task computes {key} itself, so Loss.name cannot choose its function. "
                "Remove the name, or return a controller.Comparison from build_losses.",
                setting=f"{key}/Loss.name",
            )
        if loss is None or tf.convert_to_tensor(loss).shape.rank == 0:
            raise ConfigError(
                "build_losses must return a loss for each example, of shape [batch, ...], but "
                f"{key!r} is {'None' if loss is None else 'a scalar'}. Leave the mean to the "
                "framework: use a loss function, or reduction='none'."
            )
        return tf.cast(loss, tf.float32)

    def _require_pixels(self, key: str, has_pixels: bool) -> None:
        if self.top_k < 1 and not has_pixels:
            raise ConfigError(
                f"{key} has one value an example, so top_k_percent has no pixels to choose from.",
                setting=f"{key}/Loss.top_k_percent",
            )


class LossTable:
    """Reads every loss's options at once, so that a bad one is caught before any data is."""

    def __init__(self) -> None:
        self._default = Loss()
        self._by_key: dict[str, Loss] = {}
        for scope, selector, _ in gin_private.bound():
            if scope and selector == f"{__name__}.Loss":
                with gin.config_scope([scope]):
                    self._by_key[scope] = Loss()
        self._produced: set[str] = set()

    def weigh(self, losses: Mapping[str, Any], weights: Any, outputs: Any) -> dict[str, tf.Tensor]:
        if not losses or ("loss" in losses and len(losses) > 1):
            raise ConfigError(
                f"build_losses returned the keys {list(losses)}. "
                "It needs at least one, and 'loss' is the name of their sum."
            )
        self._produced.update(losses)
        options = {key: self._by_key.get(key, self._default) for key in losses}
        weights = weighted.by_loss(weights, list(losses))
        weighed = {
            key: each.reduce(key, losses[key], weights.get(key), outputs)
            for key, each in options.items()
            if each.weight
        }
        if not weighed:
            raise ConfigError(f"Every loss of the Task has weight 0: {', '.join(losses)}.")
        return {**weighed, "loss": tf.add_n(list(weighed.values()))}

    def configured_beyond(self, keys: Collection[str]) -> list[str]:
        """The losses that gin switches on, other than `keys`."""
        return [key for key, each in self._by_key.items() if each.weight and key not in keys]

    def require_produced(self, task_name: str) -> None:
        if missing := self.configured_beyond(self._produced):
            has = ", ".join(sorted(self._produced)) or "none that go through solver.weigh_losses"
            raise ConfigError(
                f"{task_name} does not produce {', '.join(missing)}. Its losses are: {has}. "
                f"Name one of those, or set {missing[0]}/Loss.weight = 0.",
                setting=f"{missing[0]}/Loss.weight",
            )
