"""Finds the step at which a run went wrong, and the examples or layers behind it."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence

import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.engine.training import faults
from controller.errors import ConfigError, Diverged, RunError
from controller.jobs.replayer import Replayer, replaying
from controller.jobs.run_history import RunHistory
from controller.policy import spikes
from controller.types import Json

# A layer's update is compared with its updates in this many steps before.
_LEAD_STEPS = 10
# Up to this step, a lead is worth replaying from the seed if no checkpoint is early enough.
_MAX_STEPS_FOR_A_LEAD = 1000

_Updates = dict[str, float]  # The norm of one step's change to the weights, by layer.


def blame(history: RunHistory, step: int | None) -> dict[str, Json]:
    """Replays `step`, by default where the run went wrong, and ranks its examples and layers."""
    why = "as asked"
    if step is None:
        step, why = _choose_step(history)
    history.require_reached(step)
    proof_step = history.next_digest_step(step)
    lead_start = step - _LEAD_STEPS - 1
    has_lead = step - history.first_step <= _MAX_STEPS_FOR_A_LEAD or any(
        history.starting_points(lead_start)
    )
    not_after = lead_start if has_lead else step - 1

    with replaying(history, not_after, end=proof_step or step) as replayer:
        replayer.advance(max(lead_start, replayer.step))
        updates = []
        has_diverged = False
        # A weight may have broken a step before the loss showed it.
        while replayer.step < step and not has_diverged:
            replayer.follow_launches()
            weights = replayer.trainer.state.weights
            before = tf_private.reader_of(weights.values())()
            has_diverged = _advance_or_diverge(replayer, replayer.step + 1) is not None
            updates.append(_updates_by_layer(weights, before))
        step = replayer.step
        trainer = replayer.trainer
        loss = float(trainer.losses[-1])
        # The examples are ranked with the weights that their step began with.
        with keras_compat.variables_restored(weights.values()):
            for variable, value in zip(weights.values(), before, strict=True):
                variable.assign(value)
            examples = trainer.example_ranker.rank(next(trainer.reader.suspects(step)))
        if proof_step:
            replayer.advance(proof_step)

    are_weights_at_fault = len(examples) > 1 and all(example.stands_out for example in examples)
    if are_weights_at_fault:
        examples = [dataclasses.replace(example, stands_out=False) for example in examples]
    return {
        "step": step,
        "why": why,
        "loss": loss,
        "is_proven": proof_step is not None,
        "examples": [dataclasses.asdict(example) for example in examples],
        "layers": _rank_layers(updates),
    }


def _choose_step(history: RunHistory) -> tuple[int, str]:
    """Returns the step at which the run went wrong, and why it is that one."""
    if history.has_diverged:
        return _start_of_divergence(history)
    spike = _worst_spike(history)
    is_far_above = spike and spike.ratio > spikes.FAR_ABOVE
    if history.timeline.bad_steps and not is_far_above:
        return history.timeline.bad_steps[0].step, "the first that was taken back"
    if spike is None:
        raise ConfigError("The loss has never risen. Name a step with --checkpoint.")
    return spike.step, f"the largest spike, at {spike.ratio:.3g} times the losses before it"


def _worst_spike(history: RunHistory) -> spikes.Spike | None:
    rows = history.rows
    losses = {step: row.metrics.get("loss", math.nan) for step, row in rows.items()}
    sizes = [abs(loss) for loss in losses.values() if math.isfinite(loss)]
    if not sizes:
        raise ConfigError("The run has no summary yet. Name a step with --checkpoint.")
    if not any(row.digest for row in rows.values()):  # An earlier release recorded no spikes.
        return _replay_worst_summary(history, losses)
    usual_size = statistics.median(sizes)
    worst = None
    for row in rows.values():
        if row.spike:
            worst = spikes.worse(worst, row.spike, floor=usual_size)
    return worst


def _replay_worst_summary(history: RunHistory, losses: Mapping[int, float]) -> spikes.Spike | None:
    """Replays the steps of the summary whose loss rose most, and returns their largest spike."""
    finder = spikes.SpikeFinder()
    for step, loss in losses.items():
        finder.see(step, [loss])
    boundaries = [history.first_step, *losses]
    last = finder.largest.step if finder.largest else boundaries[1]
    first = boundaries[boundaries.index(last) - 1]
    with replaying(history, not_after=first, end=last) as replayer:
        replayer.advance(first)
        replayer.spikes.take_largest()  # This forgets any spike before that summary's steps.
        replayer.advance(last)
    return replayer.spikes.take_largest()


def _start_of_divergence(history: RunHistory) -> tuple[int, str]:
    """Replays the end of a run that diverged, and returns the step to blame, with the reason."""
    last = history.last_step
    with replaying(history, not_after=last - faults.BLOW_UP_STEPS, end=last) as replayer:
        error = _advance_or_diverge(replayer, last)
        if error is None:
            raise RunError(
                f"The run diverged by step {last:,}, and the replay does not.\n"
                f"{replayer.explain_difference()}"
            )
    if error.began_at:
        why = f"where the loss jumped, before the run diverged at step {replayer.step:,}"
        return error.began_at, why
    return replayer.step, "where the run diverged"


def _advance_or_diverge(replayer: Replayer, end: int) -> Diverged | None:
    """Advances to step `end`, and returns the error if training diverges on the way."""
    try:
        replayer.advance(end)
    except Diverged as error:
        return error
    return None


def _updates_by_layer(weights: Mapping[str, tf.Variable], before: Sequence[tf.Tensor]) -> _Updates:
    squares: dict[str, float] = collections.defaultdict(float)
    for (path, variable), old in zip(weights.items(), before, strict=True):
        if variable.trainable and variable.dtype.is_floating:
            change = tf.cast(variable.read_value(), tf.float64) - tf.cast(old, tf.float64)
            layer, _, _ = path.rpartition("/")
            squares[layer] += float(tf.reduce_sum(change**2))
    return {layer: math.sqrt(total) for layer, total in squares.items()}


def _rank_layers(updates: Sequence[_Updates]) -> list[dict[str, Json]]:
    """Returns each layer's last update, and its ratio to the usual one before, if there was any."""
    *earlier, last = updates
    layers = []
    for name, size in last.items():
        usual = statistics.median([update.get(name, 0) for update in earlier] or [0])
        layers.append({"name": name, "update": size, "growth": size / usual if usual else None})

    def largest_first(layer: dict[str, Json]) -> tuple[float, ...]:
        sizes = (layer["growth"] or 0, layer["update"])
        return tuple(-math.inf if math.isnan(size) else -size for size in sizes)

    return sorted(layers, key=largest_first)
