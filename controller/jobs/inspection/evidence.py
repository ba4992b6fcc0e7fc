"""Gathers what the findings rest on over the measured steps, and keeps no large array."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from controller.jobs.inspection import figures
from controller.jobs.inspection.figures import Figures, OutputCounts
from controller.jobs.measuring.record import LayerInfo, Rate, StepRecord


@dataclasses.dataclass
class LayerEvidence:
    """One layer over the measured steps.

    Attributes:
      by_step: Its figures.
      size: The number of the weights that its figures cover.
      is_trainable: Whether it was meant to train in any of the steps.
      is_connected: Whether an optimizer can get a gradient for it.
      is_head: Whether it gives a model's final outputs.
      has_matrix: Whether it trains a weight of two axes or more.
      rows: How many values each of its units gave.
      has_fired: For each unit, whether it ever gave anything above zero.
      has_learned: For each unit, whether its column of the kernel ever had a gradient.
    """

    info: LayerInfo
    by_step: dict[int, Figures] = dataclasses.field(default_factory=dict)
    size: int = 0
    is_trainable: bool = False
    is_connected: bool = False
    is_head: bool = False
    has_matrix: bool = False
    rows: int = 0
    has_fired: np.ndarray | None = None
    has_learned: np.ndarray | None = None

    def values(self, figure: str) -> list[float]:
        """Returns a figure of each step in which it is finite."""
        values = (getattr(each, figure) for each in self.by_step.values())
        return list(filter(math.isfinite, values))

    def usual(self, figure: str) -> float:
        """Returns the median of a figure, or NaN if the layer does not have it."""
        return median(self.values(figure))

    def add(self, record: StepRecord, outputs: OutputCounts) -> None:
        keys = figures.measured_keys(self.info, record)
        self.by_step[record.step] = figures.of_layer(self.info, record, outputs)
        self.size = sum(record.before[key].size for key in keys)
        self.is_trainable |= not record.trainable.isdisjoint(keys)
        self.is_connected |= not record.connected.isdisjoint(keys)
        self.is_head |= self.info.path in record.heads
        self.rows += outputs.rows
        if outputs.has_fired is not None:
            self.has_fired = figures.either(self.has_fired, outputs.has_fired)
        gradients = [record.gradients[key] for key in keys if key in record.gradients]
        if matrices := [gradient for gradient in gradients if gradient.ndim >= 2]:
            self.has_matrix = True
            columns = matrices[0].reshape(-1, matrices[0].shape[-1])
            self.has_learned = figures.either(
                self.has_learned, np.count_nonzero(columns, axis=0) > 0
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepEvidence:
    """One measured step as a whole.

    Attributes:
      loss_after: The loss on the same batch after the update, if that is known.
      has_failed: Whether the run diverged in this step, or took it back.
      bad_inputs: The names of the parts of the batch that are not finite.
      bad_gradients, bad_weights: The paths of the layers in which those are not finite.
    """

    step: int
    loss: float
    loss_after: float | None
    rates: Sequence[Rate]
    has_failed: bool
    bad_inputs: Sequence[str]
    bad_gradients: list[str]
    bad_weights: list[str]


class Evidence:
    """All the measured steps.

    Attributes:
      layers: By path, in the order in which the model computes them.
    """

    def __init__(self) -> None:
        self.layers: dict[str, LayerEvidence] = {}
        self.steps: list[StepEvidence] = []

    def add(self, record: StepRecord, outputs: Mapping[str, OutputCounts]) -> None:
        """Takes in a step, with the counts of its outputs by the layer's path."""
        for info in record.layers:
            layer = self.layers.setdefault(info.path, LayerEvidence(info))
            layer.info = info  # A later launch may have given the layer other weights.
            layer.add(record, outputs.get(info.path, OutputCounts()))
        floats = {name: each for name, each in record.batch.items() if each.dtype.kind == "f"}
        step = StepEvidence(
            step=record.step,
            loss=record.loss,
            loss_after=record.loss_after,
            rates=record.rates,
            has_failed=record.has_failed,
            bad_inputs=_not_finite(floats),
            bad_gradients=_layers_holding(_not_finite(record.gradients), record),
            bad_weights=_layers_holding(_not_finite(record.after), record),
        )
        self.steps.append(step)


def median(values: Iterable[float]) -> float:
    """Returns the median of the finite values, or NaN if there are none."""
    finite = list(filter(math.isfinite, values))
    return statistics.median(finite) if finite else math.nan


def _not_finite(arrays: Mapping[str, np.ndarray]) -> list[str]:
    return [name for name, array in arrays.items() if not np.isfinite(array).all()]


def _layers_holding(keys: Sequence[str], record: StepRecord) -> list[str]:
    return [layer.path for layer in record.layers if not set(keys).isdisjoint(layer.keys)]
