"""Says what differed first in the step at which two runs part, and in which layer."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from controller.jobs.diff import batch_rows, closeness
from controller.jobs.diff.closeness import Pair
from controller.jobs.diff.passes import Snapshot
from controller.jobs.measuring.record import LayerInfo, Output, StepRecord

# Adam makes a full-sized update of a gradient that is mere rounding, as a bias's is before batch
# norm. So where the gradients differ by rounding, an update counts only above this share of the
# largest gradient.
_NOISE_SHARE = 1e-3
_UPDATE_TOLERANCE = 0.01

_Layers = tuple[LayerInfo, LayerInfo]  # A layer of this run, and the other's that matches it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cause:
    """A part of the step that differs between the runs.

    Attributes:
      kind: "weights" if they differ before the step. Otherwise "batch", "draws", "rate", "outputs",
        "gradients" or "update", which is the order in which a step has them.
      layer: The path of the first layer in which it shows, in this run.
      distance: The size of the difference there, as a share of the values' size.
      examples, other_examples: For a batch, each run's names for the first rows that differ.
    """

    kind: str
    message: str
    is_rounding: bool = False
    layer: str | None = None
    distance: float | None = None
    examples: Sequence[str] = ()
    other_examples: Sequence[str] = ()


def find(this: Snapshot, other: Snapshot) -> Cause:
    """Returns the first real difference in the step, or else the first that is of rounding."""
    if this.record is None or other.record is None:
        return _of_weights(this, other)
    dtypes = {output.dtype for output in [*this.outputs, *other.outputs]}
    tolerance = closeness.tolerance_of(dtypes)
    causes = itertools.chain(
        _of_batch(this, other),
        _of_draws(this.record, other.record),
        _of_rates(this.record, other.record),
        _of_outputs(this, other, tolerance),
        _of_gradients(this.record, other.record, tolerance),
        _of_updates(this.record, other.record, tolerance),
    )
    return _first_real(causes) or _of_weights(this, other)


def _first_real(causes: Iterable[Cause]) -> Cause | None:
    first = None
    for cause in causes:
        if not cause.is_rounding:
            return cause
        first = first or cause
    return first


def _of_weights(this: Snapshot, other: Snapshot) -> Cause:
    """Compares weights that differ with no step to explain it, as the initial ones may."""
    what = "initial weights" if this.step == 0 else "weights"
    ours = [layer for layer in this.layers if layer.keys]
    theirs = [layer for layer in other.layers if layer.keys]
    causes = []
    for layer, match in _matched(ours, theirs):
        pairs = _pairs((layer, match), this.weights, other.weights)
        shapes = [this.weights[key].shape for key in layer.keys]
        other_shapes = [other.weights[key].shape for key in match.keys]
        if shapes != other_shapes:
            message = (
                f"The {what} of {layer.label} have the shapes {shapes} in this run, and "
                f"{other_shapes} in the other."
            )
            causes.append(Cause(kind="weights", message=message, layer=layer.path))
        elif distance := closeness.distance(pairs):
            tolerance = closeness.tolerance_of([])
            causes.append(_in_layer("weights", f"The {what}", layer, distance, tolerance))
    message = f"This run has {len(ours)} layers with weights, and the other has {len(theirs)}."
    if len(ours) != len(theirs) or not causes:
        causes.append(Cause(kind="weights", message=message))
    return _first_real(causes) or causes[0]


def _of_batch(this: Snapshot, other: Snapshot) -> Iterator[Cause]:
    assert this.record and other.record
    difference = batch_rows.compare(
        this.record.batch, other.record.batch, names=this.examples, other_names=other.examples
    )
    if difference:
        yield Cause(
            kind="batch",
            message=f"The batch differs. {difference.message}",
            is_rounding=difference.is_rounding,
            examples=difference.examples,
            other_examples=difference.other_examples,
        )


def _of_draws(this: StepRecord, other: StepRecord) -> Iterator[Cause]:
    """Compares the random generators. One that only one run has shows in the outputs instead."""
    if len(this.draws) != len(other.draws):
        return
    if this.draws.keys() == other.draws.keys():
        theirs = [other.draws[key] for key in this.draws]
    else:
        theirs = list(other.draws.values())
    for (key, state), other_state in zip(this.draws.items(), theirs, strict=True):
        if closeness.are_same(state, other_state):
            continue
        holders = [layer for layer in this.layers if key.startswith(f"{layer.path}/")]
        holder = max(holders, key=lambda layer: len(layer.path), default=None)
        where = f"in {holder.label}" if holder else "of the step"
        message = f"The random draws {where} differ: their generator had another seed or state."
        yield Cause(kind="draws", message=message, layer=holder.path if holder else None)


def _of_rates(this: StepRecord, other: StepRecord) -> Iterator[Cause]:
    for ours, theirs in zip(this.rates, other.rates, strict=False):
        values = np.float32(ours.value), np.float32(theirs.value)
        if values[0] == values[1]:
            continue
        updated = (layer for layer in this.layers if not ours.keys.isdisjoint(layer.keys))
        layer = next(updated, None) if len(this.rates) > 1 else None
        whose = f" of the optimizer of {layer.label}" if layer else ""
        yield Cause(
            kind="rate",
            message=(
                f"The learning rate{whose} is {values[0]!s} in this run, and {values[1]!s} in the "
                "other."
            ),
            is_rounding=bool(closeness.differ_in_last_bits(*map(np.asarray, values))),
            layer=layer.path if layer else None,
        )


def _of_outputs(this: Snapshot, other: Snapshot, tolerance: float) -> Iterator[Cause]:
    """Compares the layers' outputs, in the order in which they were computed."""
    ours = _by_layer(this.outputs)
    theirs = _by_layer(other.outputs)
    our_layers = [layer for layer in this.layers if layer.path in ours]
    their_layers = [layer for layer in other.layers if layer.path in theirs]
    is_alike = len(our_layers) == len(their_layers)
    if not is_alike:  # A layer that changes nothing, such as a dropout of 0, is no difference.
        our_layers = _without_repeats(our_layers, ours)
        their_layers = _without_repeats(their_layers, theirs)
    for layer, match in zip(our_layers, their_layers, strict=False):
        distance = closeness.distance(_paired_outputs(ours[layer.path], theirs[match.path]))
        if not distance:
            continue
        cause = _in_layer("outputs", "The outputs", layer, distance, tolerance)
        if layer.kind == match.kind:
            yield cause
            continue
        message = (
            f"The outputs differ first where this run computes {layer.label}, and the other "
            f"computes {match.label}."
        )
        yield dataclasses.replace(cause, message=message)


def _by_layer(outputs: Sequence[Output]) -> dict[str, list[np.ndarray]]:
    """Returns each layer's outputs by its path, in an order that no timing has decided."""
    by_layer = collections.defaultdict(list)
    for output in sorted(outputs, key=lambda output: output.site):
        by_layer[output.layer.path].append(output.values)
    return dict(by_layer)


def _without_repeats(
    layers: Sequence[LayerInfo], outputs: Mapping[str, list[np.ndarray]]
) -> list[LayerInfo]:
    """Leaves out each layer that gave just what the one before it gave."""
    changing = [
        layer
        for earlier, layer in itertools.pairwise(layers)
        if closeness.distance(_paired_outputs(outputs[earlier.path], outputs[layer.path]))
    ]
    return [*layers[:1], *changing]


def _paired_outputs(ours: list[np.ndarray], theirs: list[np.ndarray]) -> list[Pair]:
    """Pairs the tensors. If the batch was cut otherwise, it pairs their sorted values."""
    if len(ours) == len(theirs):
        return list(zip(ours, theirs, strict=True))
    first, second = (np.concatenate([each.ravel() for each in side]) for side in (ours, theirs))
    return [(np.sort(first), np.sort(second))]


def _of_gradients(this: StepRecord, other: StepRecord, tolerance: float) -> Iterator[Cause]:
    """Compares the gradients, from the last layer to the first, as they were computed."""
    largest = _largest_gradient(this)
    for layer, match in reversed(_weighted_layers(this, other)):
        is_ours = not this.gradients.keys().isdisjoint(layer.keys)
        is_theirs = not other.gradients.keys().isdisjoint(match.keys)
        if is_ours != is_theirs:
            who = "this run" if is_ours else "the other run"
            message = f"Only {who} has gradients for {layer.label}."
            yield Cause(kind="gradients", message=message, layer=layer.path)
            continue
        pairs = _pairs((layer, match), this.gradients, other.gradients)
        distance = closeness.distance(pairs)
        if not distance:
            continue
        cause = _in_layer("gradients", "The gradients", layer, distance, tolerance)
        is_noise = all(np.all(np.abs(a - b) <= 1e-6 * largest) for a, b in pairs)
        message = cause.message
        if not math.isclose(this.loss, other.loss, rel_tol=tolerance):
            message += (
                f" The loss is {this.loss:.6g} in this run, and {other.loss:.6g} in the other."
            )
        yield dataclasses.replace(cause, message=message, is_rounding=cause.is_rounding or is_noise)


def _of_updates(this: StepRecord, other: StepRecord, tolerance: float) -> Iterator[Cause]:
    floor = _NOISE_SHARE * _largest_gradient(this)
    for layer, match in _weighted_layers(this, other):
        keys = list(zip(layer.keys, match.keys, strict=False))
        if all(closeness.are_same(this.after[ours], other.after[theirs]) for ours, theirs in keys):
            continue
        updates = [(this.update(ours), other.update(theirs)) for ours, theirs in keys]
        telling = []
        for (ours, theirs), (our_update, their_update) in zip(keys, updates, strict=True):
            is_rounded = closeness.differ_in_last_bits(this.after[ours], other.after[theirs])
            if ours in this.gradients and theirs in other.gradients:
                gradient = this.gradients[ours]
                is_rounded |= (gradient != other.gradients[theirs]) & (np.abs(gradient) < floor)
            telling.append((our_update, np.where(is_rounded, our_update, their_update)))
        cause = _in_layer("update", "The updates", layer, closeness.distance(updates), tolerance)
        gradients = _pairs((layer, match), this.gradients, other.gradients)
        limit = max(tolerance, _UPDATE_TOLERANCE) if closeness.distance(gradients) else tolerance
        is_rounding = closeness.distance(telling) <= limit
        message = cause.message
        if this.has_failed != other.has_failed:
            message += f" The step failed in {'this' if this.has_failed else 'the other'} run."
        elif not is_rounding:
            message += (
                " Look at the optimizer and its state, clipping, weight decay, constraints, and "
                "the momentum of batch norm."
            )
        yield dataclasses.replace(cause, message=message, is_rounding=is_rounding)


def _largest_gradient(record: StepRecord) -> float:
    sizes = (float(np.abs(each).max(initial=0)) for each in record.gradients.values())
    return max(filter(math.isfinite, sizes), default=0.0)


def _weighted_layers(this: StepRecord, other: StepRecord) -> list[_Layers]:
    ours = [layer for layer in this.layers if layer.keys]
    return _matched(ours, [layer for layer in other.layers if layer.keys])


def _matched(ours: Sequence[LayerInfo], theirs: Sequence[LayerInfo]) -> list[_Layers]:
    """Pairs layers by their paths, or by their order if an edit has moved or renamed any."""
    by_path = {layer.path: layer for layer in theirs}
    if {layer.path for layer in ours} == by_path.keys():
        return [(layer, by_path[layer.path]) for layer in ours]
    return list(zip(ours, theirs, strict=False))


def _pairs(
    layers: _Layers, ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]
) -> list[Pair]:
    """Pairs the arrays that both runs have for the variables of a layer."""
    keys = zip(layers[0].keys, layers[1].keys, strict=False)
    return [(ours[key], theirs[match]) for key, match in keys if key in ours and match in theirs]


def _in_layer(kind: str, what: str, layer: LayerInfo, distance: float, tolerance: float) -> Cause:
    if math.isfinite(distance):
        size = f"by {distance:.2g} of their size"
    else:
        size = "in their shape, or in which of them are finite"
    return Cause(
        kind=kind,
        message=f"{what} differ first in {layer.label}, {size}.",
        is_rounding=distance <= tolerance,
        layer=layer.path,
        distance=distance,
    )
