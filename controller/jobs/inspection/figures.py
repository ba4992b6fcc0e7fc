"""Reduces what was measured of a step to a few numbers for each layer."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from controller.jobs.measuring.record import Activation, LayerInfo, Output, StepRecord, norm

# An output is saturated beyond these, where its slope is under a twentieth of the steepest.
_SATURATED_OUTSIDE = {Activation.SIGMOID: (0.01, 0.99), Activation.TANH: (-0.98, 0.98)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figures:
    """One layer in one step. A figure that the layer does not have is NaN.

    Attributes:
      weight_norm: That of the weights which the step began with.
      update_ratio: `update_norm` over `weight_norm`.
      output_rms: The root mean square of the finite outputs.
      zero_share, saturated_share, non_finite_share: Shares of the outputs, from 0 to 1.
    """

    weight_norm: float = math.nan
    gradient_norm: float = math.nan
    update_norm: float = math.nan
    update_ratio: float = math.nan
    output_rms: float = math.nan
    zero_share: float = math.nan
    saturated_share: float = math.nan
    non_finite_share: float = math.nan


class OutputCounts:
    """Counts the outputs of one layer in one step.

    Attributes:
      rows: How many values each unit gave.
      has_fired: For each unit, whether it gave anything above zero.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.has_fired: np.ndarray | None = None
        self._count = 0
        self._zeros = 0
        self._saturated = 0
        self._non_finite = 0
        self._squares = 0.0

    def add(self, output: Output) -> None:
        values = output.values
        is_finite = np.isfinite(values)
        self._count += values.size
        self._zeros += values.size - int(np.count_nonzero(values))
        self._non_finite += values.size - int(np.count_nonzero(is_finite))
        self._squares += float(np.square(values, dtype=np.float64).sum(where=is_finite))
        if bounds := _SATURATED_OUTSIDE.get(output.layer.activation):
            low, high = bounds
            self._saturated += int(np.count_nonzero((values < low) | (values > high)))
        if output.is_main and values.ndim >= 2 and values.size:
            self._add_units(np.moveaxis(values, output.layer.unit_axis, -1))

    def as_figures(self, layer: LayerInfo) -> dict[str, float]:
        if not self._count:
            return {}
        finite_count = self._count - self._non_finite
        can_saturate = layer.activation in _SATURATED_OUTSIDE
        return {
            "output_rms": math.sqrt(self._squares / finite_count) if finite_count else math.nan,
            "zero_share": float(self._zeros / self._count),
            "saturated_share": float(self._saturated / self._count) if can_saturate else math.nan,
            "non_finite_share": float(self._non_finite / self._count),
        }

    def _add_units(self, values: np.ndarray) -> None:
        by_unit = values.reshape(-1, values.shape[-1])
        self.rows += len(by_unit)
        self.has_fired = either(self.has_fired, ~np.all(by_unit <= 0, axis=0))


def either(earlier: np.ndarray | None, flags: np.ndarray) -> np.ndarray:
    """Returns which units are flagged in either. Where their number varies, all of them are."""
    if earlier is None:
        return flags
    return earlier | flags if earlier.shape == flags.shape else np.ones_like(flags)


def measured_keys(layer: LayerInfo, record: StepRecord) -> Sequence[str]:
    """Returns the keys of a layer's weights that train, or of them all if it is frozen.

    So the figures of batch norm leave out its moving statistics, unless it is frozen.
    """
    trained = [key for key in layer.keys if key in record.trainable or key in record.connected]
    return trained or layer.keys


def of_layer(layer: LayerInfo, record: StepRecord, outputs: OutputCounts) -> Figures:
    """Returns a layer's figures in one step."""
    figures = outputs.as_figures(layer)
    if keys := measured_keys(layer, record):
        weight_norm = norm(*(record.before[key] for key in keys))
        update_norm = norm(*map(record.update, keys))
        figures["weight_norm"] = weight_norm
        figures["update_norm"] = update_norm
        if weight_norm:
            figures["update_ratio"] = update_norm / weight_norm
    if gradients := [record.gradients[key] for key in keys if key in record.gradients]:
        figures["gradient_norm"] = norm(*gradients)
    return Figures(**figures)
