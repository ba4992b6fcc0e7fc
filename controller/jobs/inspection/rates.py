"""Finds a learning rate that is far too high or too low, for each optimizer by itself."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from controller.jobs.inspection.evidence import Evidence, LayerEvidence, median
from controller.jobs.inspection.finding import Finding, Kind, name_some
from controller.records.logs.metrics import Row

_MANY_STEPS = 10  # The median of this many steps is no chance.
# A layer moves too fast if both its update's ratio and its mean change a weight pass one of these.
# The ratio alone is high for any layer that begins near zero.
_TOO_FAST_ONCE = [(0.5, 0.02), (0.02, 0.3)]
_TOO_FAST_ONCE_IF_IT_HELPS = [(0.02, 0.3)]  # An embedding's first step may well rewrite it.
_TOO_FAST_THROUGHOUT = [(0.2, 0.02), (0.01, 0.1)]
_OVERSHOOT = 1.5  # An update that multiplies its own batch's loss by this has gone too far.
_OVERSHOOT_ONCE = 3.0
_TOO_SLOW_RATIO = 1e-5
_USUAL_RATE = 1e-3  # From this rate on, small updates come of small gradients.
_SPENT = 1e-3  # A schedule is spent at this share of its peak.


class _Group(NamedTuple):
    """The layers that one optimizer updates, with its usual rate in the steps and its peak."""

    layers: list[LayerEvidence]
    rate: float
    peak: float


def too_high(evidence: Evidence) -> Iterator[Finding]:
    """Yields a finding for each optimizer whose updates rewrite its layers, or raise the loss."""
    has_many_steps = len(evidence.steps) >= _MANY_STEPS
    growth = median(
        step.loss_after / step.loss
        for step in evidence.steps
        if step.loss_after is not None and step.loss > 0
    )
    if has_many_steps:
        limits = _TOO_FAST_THROUGHOUT
    else:
        limits = _TOO_FAST_ONCE_IF_IT_HELPS if growth < 1 else _TOO_FAST_ONCE
    overshoots = growth > (_OVERSHOOT if has_many_steps else _OVERSHOOT_ONCE)
    for group in _groups(evidence):
        opening = f"The learning rate of {group.rate:.3g} is far too high."
        fast = [layer for layer in group.layers if _is_too_fast(layer, limits)]
        if fast:
            ratio = max(layer.usual("update_ratio") for layer in fast)
            yield Finding.about(
                Kind.RATE_TOO_HIGH,
                fast,
                f"{opening} One step changes the weights by up to {ratio:.0%} of their size in "
                f"{name_some(fast)}, where about 0.1% is usual.",
            )
        elif overshoots:
            fastest = max(group.layers, key=lambda layer: layer.usual("update_ratio"))
            yield Finding.about(
                Kind.RATE_TOO_HIGH,
                [fastest],
                f"{opening} An update multiplies the loss of its own batch by {growth:.3g}. "
                f"The weights move most in {fastest.info.label}.",
            )


def too_low(evidence: Evidence, summaries: Mapping[int, Row]) -> Iterator[Finding]:
    """Yields a finding for each optimizer that all but leaves its layers as they are.

    Small updates are no fault during a warm-up or a cooldown, or once the run has learned.
    """
    last = evidence.steps[-1].step
    recorded = {
        step: row.metrics.get("learning_rate") or 0.0 for step, row in sorted(summaries.items())
    }
    groups = list(_groups(evidence))
    for group in groups:
        moving = [layer for layer in group.layers if layer.usual("gradient_norm") > 0]
        ratio = max((layer.usual("update_ratio") for layer in moving), default=math.inf)
        if ratio >= _TOO_SLOW_RATIO or group.rate >= _USUAL_RATE:
            continue
        is_alone = len(groups) == 1  # Otherwise the summaries may show another optimizer's work.
        peak = max(group.peak, group.rate, *(recorded.values() if is_alone else ()))
        is_enough_at_peak = peak >= _USUAL_RATE or (
            ratio * peak >= _TOO_SLOW_RATIO * group.rate and peak > group.rate
        )
        if is_enough_at_peak and not _has_long_been_spent(recorded, last, peak):
            continue
        if not is_enough_at_peak and is_alone and _has_learned(evidence, summaries):
            continue
        message = (
            f"The learning rate of {group.rate:.3g} is far too low. One step changes the weights "
            f"by at most {ratio:.1g} of their size in {name_some(moving)}, where about 0.001 is "
            "usual."
        )
        if is_enough_at_peak:
            message += f" The rate fell from {peak:.3g} before half of these steps were taken."
        yield Finding.about(Kind.RATE_TOO_LOW, moving, message)


def _groups(evidence: Evidence) -> Iterator[_Group]:
    """Yields each optimizer's layers. It prefers those with a matrix, since biases begin at 0."""
    for last_rate in evidence.steps[-1].rates:
        layers = [
            layer
            for layer in evidence.layers.values()
            if not last_rate.keys.isdisjoint(layer.info.keys) and layer.values("update_ratio")
        ]
        values = [
            rate.value
            for step in evidence.steps
            for rate in step.rates
            if not rate.keys.isdisjoint(last_rate.keys)
        ]
        if layers:
            with_matrices = [layer for layer in layers if layer.has_matrix]
            yield _Group(layers=with_matrices or layers, rate=median(values), peak=last_rate.peak)


def _is_too_fast(layer: LayerEvidence, limits: list[tuple[float, float]]) -> bool:
    ratio = layer.usual("update_ratio")
    change = layer.usual("update_norm") / math.sqrt(layer.size)
    return any(ratio > max_ratio and change > max_change for max_ratio, max_change in limits)


def _has_long_been_spent(recorded: Mapping[int, float], last: int, peak: float) -> bool:
    """Returns whether the rate had fallen to nothing by halfway to step `last`, and stayed so."""
    first_half = [rate for step, rate in recorded.items() if step <= last / 2]
    since = [rate for step, rate in recorded.items() if last / 2 < step <= last]
    if not first_half:
        return False
    rises_later = any(rate > _SPENT * peak for step, rate in recorded.items() if step > last)
    return not rises_later and max([first_half[-1], *since]) <= _SPENT * peak


def _has_learned(evidence: Evidence, summaries: Mapping[int, Row]) -> bool:
    """Returns whether the loss is under half of the run's first summary."""
    if not summaries:
        return False
    first_loss = summaries[min(summaries)].metrics.get("loss") or math.nan
    return 0 <= median(step.loss for step in evidence.steps) < first_loss / 2
