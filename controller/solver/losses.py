"""Reduces each named loss to a scalar by its own options, and sums them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TypeAlias

import gin
import tensorflow as tf

from controller.compat import gin_private
from controller.errors import ConfigError
from controller.solver import comparisons, masks, weighted
from controller.solver.comparisons import Comparison
from controller.solver.weighted import Weighted
from controller.support import checks
from controller.types import Nest

# One of the losses that `build_losses` returns.
TaskLoss: TypeAlias = tf.Tensor | tf.RaggedTensor | Weighted | Comparison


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
        if name is not None:
            name = checks.choice(f"{owner}.name", name, comparisons.NAMES)
        self.name = name
        self.weight = checks.number(f"{owner}.weight", weight)
        self.top_k = checks.number(
            f"{owner}.top_k_percent", top_k_percent, positive=True, at_most=1
        )

    def reduce(
        self, key: str, loss: TaskLoss, weights: tf.Tensor | None = None, outputs: Nest = None
    ) -> tf.Tensor:
        """Returns the loss as a scalar, scaled by its `weight`.

        Args:
          key: The name of the loss.
          weights: The batch's weights for this loss.
          outputs: The model's outputs, which may carry masks.
        """
        if isinstance(loss, tf.RaggedTensor):
            loss = Weighted(loss)
        if isinstance(loss, Weighted):
            return self._reduce_weighted(key, loss, weights, outputs)
        if isinstance(loss, Comparison):
            losses = self._compare(key, loss, outputs)
            mask = None
        else:
            losses, mask = self._plain_losses_and_mask(key, loss, outputs)
        if weights is not None or mask is not None:
            return weighted.mean(key, losses, scale=self.weight, batch_weights=weights, mask=mask)
        mean = tf.reduce_mean(losses)
        return mean if self.weight == 1 else mean * self.weight

    def _reduce_weighted(
        self, key: str, loss: Weighted, weights: tf.Tensor | None, outputs: Nest
    ) -> tf.Tensor:
        if self.top_k < 1:
            raise ConfigError(
                f"{key} is Weighted, so top_k_percent cannot choose among its values. "
                "Return a controller.Comparison, which takes weights too.",
                setting=f"{key}/Loss.top_k_percent",
            )
        mask = masks.mask_for(loss.losses, outputs)
        dense = loss.padded()
        return weighted.mean(
            key,
            self._checked_losses(key, dense.losses),
            scale=self.weight,
            own_weights=dense.weights,
            batch_weights=weights,
            mask=mask,
        )

    def _compare(self, key: str, comparison: Comparison, outputs: Nest) -> tf.Tensor:
        """Returns each example's loss. Without weights, the outputs' mask weighs the pixels."""
        name = self.name or checks.choice("Comparison's name", comparison.name, comparisons.NAMES)
        predictions = comparison.predictions
        self._require_pixels(key, has_pixels=name != "depth_loss" and predictions.shape.rank != 2)
        if comparison.weights is None:
            mask = masks.mask_for(predictions, outputs)
            if masks.covers(mask, predictions.shape[:-1]):
                pixel_weights = masks.align(mask, predictions[..., 0])
                comparison = dataclasses.replace(comparison, weights=pixel_weights)
        return comparisons.per_example(comparison, name, self.top_k, key)

    def _plain_losses_and_mask(
        self, key: str, loss: tf.Tensor, outputs: Nest
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the losses that the Task computed, and any mask that has yet to be applied."""
        losses = self._checked_losses(key, loss)
        mask = masks.mask_of_plain_loss(key, losses, outputs)
        self._require_pixels(key, has_pixels=losses.shape.rank != 1)
        if self.top_k >= 1:
            return losses, mask
        if mask is not None:
            losses = losses * masks.align(mask, losses)
        return comparisons.hardest_mean(losses, self.top_k), None

    def _checked_losses(self, key: str, loss: tf.Tensor | None) -> tf.Tensor:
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

    def _require_pixels(self, key: str, *, has_pixels: bool) -> None:
        if self.top_k < 1 and not has_pixels:
            raise ConfigError(
                f"{key} has one value an example, so top_k_percent has no pixels to choose from.",
                setting=f"{key}/Loss.top_k_percent",
            )


class LossTable:
    """Holds every loss's options. It reads them at once, to catch a bad one before any data."""

    def __init__(self) -> None:
        self._default = Loss()
        self._by_key: dict[str, Loss] = {}
        for scope, selector, _ in gin_private.bound():
            if scope and selector == f"{__name__}.Loss":
                with gin.config_scope([scope]):
                    self._by_key[scope] = Loss()
        self._produced: set[str] = set()

    def weigh(
        self, losses: Mapping[str, TaskLoss], weights: Nest, outputs: Nest
    ) -> dict[str, tf.Tensor]:
        """Returns each loss that is switched on as a scalar, and their sum as "loss"."""
        if not losses or ("loss" in losses and len(losses) > 1):
            raise ConfigError(
                f"build_losses returned the keys {list(losses)}. "
                "It needs at least one, and 'loss' is the name of their sum."
            )
        self._produced.update(losses)
        weights_by_loss = weighted.by_loss(weights, list(losses))
        weighed = {}
        for key, loss in losses.items():
            options = self._by_key.get(key, self._default)
            if options.weight:
                weighed[key] = options.reduce(key, loss, weights_by_loss.get(key), outputs)
        if not weighed:
            raise ConfigError(f"Every loss of the Task has weight 0: {', '.join(losses)}.")
        return {**weighed, "loss": tf.add_n(list(weighed.values()))}

    def settings(self) -> dict[str, tuple[str | None, float, float]]:
        """Returns the options of each loss that has its own by key, and the others' under ""."""
        by_key = {"": self._default, **self._by_key}
        return {key: (each.name, each.weight, each.top_k) for key, each in by_key.items()}

    def configured_beyond(self, keys: Collection[str]) -> list[str]:
        """Returns the losses that gin switches on, other than `keys`."""
        return [key for key, options in self._by_key.items() if options.weight and key not in keys]

    def require_produced(self, task_name: str) -> None:
        """Refuses options for a loss that the traced steps have not produced."""
        if missing := self.configured_beyond(self._produced):
            has = ", ".join(sorted(self._produced)) or "none that go through solver.weigh_losses"
            raise ConfigError(
                f"{task_name} does not produce {', '.join(missing)}. Its losses are: {has}. "
                f"Name one of those, or set {missing[0]}/Loss.weight = 0.",
                setting=f"{missing[0]}/Loss.weight",
            )
