"""Reads the faults of training from the evidence, and puts each into words.

Each limit is far from what healthy runs show, since a false alarm costs the user a search.
`rates` has the findings about the learning rate.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from controller.jobs.inspection import rates
from controller.jobs.inspection.evidence import Evidence, LayerEvidence, median
from controller.jobs.inspection.finding import Finding, Kind, name_some
from controller.jobs.measuring.record import Activation
from controller.records.logs.metrics import Row

# A layer that begins at zero, as LoRA's does, hides the layers before it for the first few steps.
_FIRST_STEP_WITH_ALL_GRADIENTS = 5
_SOLVED_LOSS = 1e-6  # At this loss there may be no gradient left to have.
_DEAD_SHARE = 0.7
_ROWS_TO_CALL_DEAD = 128  # With fewer, a unit may be silent by chance.
_MIN_UNITS_FOR_A_SHARE = 8
_SATURATED_SHARE = 0.7
_MIN_DEPTH = 4
_GRADIENT_FACTOR = 300  # Between the first layer and the last.
_OUTPUT_FACTOR = 1e3
_FACTOR_WITHOUT_LARGEST_JUMP = 10
_STEADY_SHARE = 0.7  # Of the steps from one layer to the next, those that must go the same way.


def find(evidence: Evidence, summaries: Mapping[int, Row]) -> list[Finding]:
    """Returns what is wrong, with the likely causes before their effects.

    Args:
      summaries: The run's training summaries by step, which show how far it had come.
    """
    layers = list(evidence.layers.values())
    return [
        *_not_finite(evidence),
        *rates.too_high(evidence),
        *_dead_units(layers),
        *_saturated(layers),
        *_always_one(layers),
        *_gradients_by_depth(layers),
        *_no_gradient(evidence),
        *rates.too_low(evidence, summaries),
    ]


def _not_finite(evidence: Evidence) -> Iterator[Finding]:
    """Finds where the first step that failed began to be NaN or infinite.

    In a step that succeeds, such values may be a mask's, or an overflow that loss scaling skips.
    """
    for step in evidence.steps:
        if not step.has_failed:
            continue
        with_bad_outputs = [
            path
            for path, layer in evidence.layers.items()
            if step.step in layer.by_step and layer.by_step[step.step].non_finite_share > 0
        ]
        if with_bad_outputs:
            paths = with_bad_outputs[:1]
            what = "The first outputs that are not finite are those of"
        elif not math.isfinite(step.loss):
            paths = []
            what = "The loss is not finite, although every layer's outputs are"
        elif step.bad_gradients:  # They are computed from the last layer to the first.
            paths = step.bad_gradients[-1:]
            what = "The first gradient that is not finite is that of"
        elif step.bad_weights:
            paths = step.bad_weights[:1]
            what = "The update is not finite in"
        else:
            continue
        layers = [evidence.layers[path] for path in paths]
        message = f"Step {step.step:,} failed. {what} {name_some(layers)}".rstrip() + "."
        if step.bad_inputs:
            message += f" The batch's {' and '.join(step.bad_inputs)} are not all finite."
        message += " --mode=blame names the examples."
        yield Finding.about(Kind.NOT_FINITE, layers, message)
        return


def _dead_units(layers: Sequence[LayerEvidence]) -> Iterator[Finding]:
    shares = {}
    is_frozen = False  # A layer without weights goes by the last one that had some.
    for layer in layers:
        if layer.info.keys:
            is_frozen = not layer.is_trainable
        share = _dead_share(layer)
        if not is_frozen and share >= _DEAD_SHARE:
            shares[layer.info.path] = share
    dead = [layer for layer in layers if layer.info.path in shares]
    if dead:
        how_many = _describe_shares(list(shares.values()))
        yield Finding.about(
            Kind.DEAD_UNITS,
            dead,
            f"{how_many} of the units are dead in {name_some(dead)}: "
            "they gave nothing above zero for any example, so they cannot learn. The usual causes "
            "are too high a rate, a negative bias, and inputs that are not centred.",
        )


def _dead_share(layer: LayerEvidence) -> float:
    """Returns the share of a layer's units that a rectifier holds at zero, if that is certain."""
    if layer.has_fired is None:
        return 0.0
    is_dead = ~layer.has_fired
    if layer.info.activation is not Activation.RECTIFIER:
        # A function such as `tf.nn.relu` may follow. That shows in the kernel's gradient.
        if layer.is_head or layer.has_learned is None or layer.has_learned.shape != is_dead.shape:
            return 0.0
        is_dead &= ~layer.has_learned
    has_many_units = is_dead.size >= _MIN_UNITS_FOR_A_SHARE
    has_many_rows = layer.rows >= _ROWS_TO_CALL_DEAD
    is_certain = (has_many_units and has_many_rows) or (
        is_dead.all() and (has_many_units or has_many_rows)
    )
    return float(is_dead.mean()) if is_certain else 0.0


def _saturated(layers: Sequence[LayerEvidence]) -> Iterator[Finding]:
    """Finds saturated layers. A final one is merely sure of its answer."""
    hidden = [layer for layer in layers if not layer.is_head]
    stuck = [layer for layer in hidden if layer.usual("saturated_share") >= _SATURATED_SHARE]
    if stuck:
        shares = _describe_shares([layer.usual("saturated_share") for layer in stuck])
        yield Finding.about(
            Kind.SATURATED,
            stuck,
            f"{shares} of the outputs are saturated in {name_some(stuck)}, so little gradient "
            "passes. Scale the inputs, begin with smaller weights, or add normalization.",
        )


def _always_one(layers: Sequence[LayerEvidence]) -> Iterator[Finding]:
    """Finds a softmax over one unit. Its gradient is mere rounding, and so is not exactly zero."""
    for layer in layers:
        has_one_unit = layer.has_fired is not None and layer.has_fired.size == 1
        if layer.is_head and layer.info.activation is Activation.SOFTMAX and has_one_unit:
            yield Finding.about(
                Kind.SATURATED,
                [layer],
                f"The output of {layer.info.label} is 1 for every example, since it is a softmax "
                "over one unit. Use a sigmoid, or a unit for each class.",
            )


def _gradients_by_depth(layers: Sequence[LayerEvidence]) -> Iterator[Finding]:
    chain = [layer for layer in layers if layer.has_matrix and layer.usual("gradient_norm") > 0]
    if len(chain) < _MIN_DEPTH:
        return
    first, last = chain[0], chain[-1]
    sizes = [layer.usual("gradient_norm") for layer in chain]
    course = f"from {sizes[-1]:.2g} in {last.info.label} to {sizes[0]:.2g} in {first.info.label}"
    remedy = "Try another initializer or activation, normalization, or residual connections."
    if _grows_steadily(sizes, _GRADIENT_FACTOR):
        message = f"The gradients vanish with depth. Their norm falls {course}. {remedy}"
        yield Finding.about(Kind.VANISHING_GRADIENTS, [first], message)
        return
    if _grows_steadily(sizes[::-1], _GRADIENT_FACTOR):
        message = f"The gradients explode with depth. Their norm rises {course}. {remedy}"
        yield Finding.about(Kind.EXPLODING_GRADIENTS, [first], message)
        return
    # Under rectifiers the outputs grow one way as the errors do the other, so all gradients are
    # alike, and all are huge.
    hidden = [layer for layer in chain[:-1] if layer.usual("output_rms") > 0]
    outputs = [layer.usual("output_rms") for layer in hidden]
    if _grows_steadily(outputs, _OUTPUT_FACTOR) and sizes[0] > _OUTPUT_FACTOR:
        yield Finding.about(
            Kind.EXPLODING_GRADIENTS,
            [first],
            f"The gradients explode with depth, to a norm of {sizes[0]:.2g} in {first.info.label}. "
            f"The outputs grow from {outputs[0]:.2g} in {hidden[0].info.label} to "
            f"{outputs[-1]:.2g} in {hidden[-1].info.label}. {remedy}",
        )


def _grows_steadily(sizes: Sequence[float], factor: float) -> bool:
    """Returns whether the sizes grow by `factor` in all, and not through one odd layer."""
    jumps = [later / earlier for earlier, later in itertools.pairwise(sizes)]
    if not jumps:
        return False
    total = sizes[-1] / sizes[0]
    is_steady = float(np.mean(np.greater(jumps, 1))) >= _STEADY_SHARE
    return is_steady and total >= factor and total / max(jumps) >= _FACTOR_WITHOUT_LARGEST_JUMP


def _no_gradient(evidence: Evidence) -> Iterator[Finding]:
    trainable = [layer for layer in evidence.layers.values() if layer.is_trainable]
    trainable = _without_spare_poolers(trainable)
    # A layer that moves without a gradient is updated by the step's own code.
    cut_off = [
        layer for layer in trainable if not (layer.is_connected or any(layer.values("update_norm")))
    ]
    if cut_off:
        yield Finding.about(
            Kind.NO_GRADIENT,
            cut_off,
            f"No gradient reaches {name_some(cut_off)}. The loss does not depend on those weights, "
            "something such as tf.stop_gradient is in the way, or no optimizer is given them. If "
            "that is meant, set trainable to False.",
        )
    is_too_early = evidence.steps[-1].step < _FIRST_STEP_WITH_ALL_GRADIENTS
    is_solved = median(abs(step.loss) for step in evidence.steps) < _SOLVED_LOSS
    if is_too_early or is_solved:
        return
    at_zero = [layer for layer in trainable if set(layer.values("gradient_norm")) == {0}]
    if at_zero:
        yield Finding.about(
            Kind.NO_GRADIENT,
            at_zero,
            f"The gradient is exactly zero in {name_some(at_zero)}. Look for dead or saturated "
            "units, for weights that all began at zero, or for a factor of zero on the way.",
        )


def _without_spare_poolers(layers: list[LayerEvidence]) -> list[LayerEvidence]:
    """Leaves out the unused pooler of a ready-made encoder such as BERT, which few tasks need."""
    in_use = {layer.info.backbone for layer in layers if layer.is_connected} - {None}

    def is_spare(layer: LayerEvidence) -> bool:
        is_pooler = layer.info.name in ("pooler_transform", "pooled_dense")
        return is_pooler and not layer.is_connected and layer.info.backbone in in_use

    return [layer for layer in layers if not is_spare(layer)]


def _describe_shares(shares: Sequence[float]) -> str:
    low, high = f"{min(shares):.0%}", f"{max(shares):.0%}"
    return low if low == high else f"{low} to {high}"
