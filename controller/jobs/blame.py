"""Finds the step at which a run went wrong, and the examples or layers behind it."""

import collections
import dataclasses
import functools
import math
import statistics
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.engine.training import faults
from controller.errors import ConfigError, Diverged, RunError
from controller.jobs.replayer import Replayer, RunHistory, replaying
from controller.policy import spikes

_LEAD_STEPS = 10  # Their updates are what a layer's is compared with.
_MAX_STEPS_FOR_A_LEAD = 1000  # From the seed, where no checkpoint is early enough.


def blame(past: RunHistory, step: int | None) -> dict[str, Any]:
    why = "as asked"
    if step is None:
        step, why = _choose(past)
    past.require_reached(step)
    proof, updates = past.proof_of(step), []
    lead = step - _LEAD_STEPS - 1
    has_lead = step <= _MAX_STEPS_FOR_A_LEAD or any(past.origins(lead))
    with replaying(past, lead if has_lead else step - 1, proof or step) as replayer:
        replayer.advance(max(lead, replayer.step))
        has_diverged = False
        # A weight may have broken a step before the loss showed it.
        while replayer.step < step and not has_diverged:
            replayer.follow_launches()
            trainer, weights = replayer.trainer, replayer.trainer.state.weights
            before = tf_private.reader_of(weights.values())()
            has_diverged = bool(_divergence(replayer, replayer.step + 1))
            updates.append(_updates_by_layer(weights, before))
        step, loss = replayer.step, float(trainer.losses[-1])
        with keras_compat.variables_restored(weights.values()):
            for variable, value in zip(weights.values(), before, strict=True):
                variable.assign(value)
            examples = trainer.examiner.rank(next(trainer.reader.suspects(step)))
        if proof:
            replayer.advance(proof)
    if all(each.stands_out for each in examples) and len(examples) > 1:  # The weights are at fault.
        examples = [dataclasses.replace(each, stands_out=False) for each in examples]
    return {
        "step": step,
        "why": why,
        "loss": loss,
        "is_proven": proof is not None,
        "examples": list(map(dataclasses.asdict, examples)),
        "layers": _growth(updates),
    }


def _choose(past: RunHistory) -> tuple[int, str]:
    record = past.record
    if record.has_diverged:
        return _before_divergence(past)
    losses = {at: row.metrics.get("loss", math.nan) for at, row in past.rows.items()}
    if not (sizes := [abs(each) for each in losses.values() if math.isfinite(each)]):
        raise ConfigError("The run has no summary yet. Name a step with --checkpoint.")
    usual = statistics.median(sizes)
    found = [row.spike for row in past.rows.values() if row.spike]
    if not any(row.digest for row in past.rows.values()):  # An earlier release wrote them.
        found = _spikes_in_the_worst_summary(past, losses)
    spike = functools.reduce(functools.partial(spikes.worse, floor=usual), found, None)
    if past.timeline.bad_steps and not (spike and spike.ratio > spikes.FAR_ABOVE):
        return past.timeline.bad_steps[0].step, "the first that was taken back"
    if spike is None:
        raise ConfigError("The loss has never risen. Name a step with --checkpoint.")
    return spike.step, f"the largest spike, at {spike.ratio:.3g} times the losses before it"


def _spikes_in_the_worst_summary(past: RunHistory, losses: dict[int, float]) -> list[spikes.Spike]:
    finder, steps = spikes.SpikeFinder(), [0, *losses]
    for at, loss in losses.items():
        finder.see(at, [loss])
    last = finder.largest.step if finder.largest else steps[1]
    with replaying(past, first := steps[steps.index(last) - 1], last) as replayer:
        replayer.advance(first)
        replayer.spikes.take_largest()
        replayer.advance(last)
    return [spike] if (spike := replayer.spikes.take_largest()) else []


def _before_divergence(past: RunHistory) -> tuple[int, str]:
    last = past.last_step
    with replaying(past, last - faults.BLOW_UP_STEPS, last) as replayer:
        if not (error := _divergence(replayer, last)):
            raise RunError(
                f"The run diverged by step {last:,}, and the replay does not.\n"
                f"{replayer.explain_difference()}"
            )
    if error.began_at:
        why = f"where the loss jumped, before the run diverged at step {replayer.step:,}"
        return error.began_at, why
    return replayer.step, "where the run diverged"


def _divergence(replayer: Replayer, end: int) -> Diverged | None:
    try:
        replayer.advance(end)
    except Diverged as error:
        return error
    return None


def _updates_by_layer(weights: dict[str, tf.Variable], before: list[Any]) -> dict[str, float]:
    squares: dict[str, float] = collections.defaultdict(float)
    for (key, variable), old in zip(weights.items(), before, strict=True):
        if variable.trainable and variable.dtype.is_floating:
            change = tf.cast(variable.read_value(), tf.float64) - tf.cast(old, tf.float64)
            squares[key.rpartition("/")[0]] += float(tf.reduce_sum(change**2))
    return {layer: math.sqrt(total) for layer, total in squares.items()}


def _growth(updates: list[dict[str, float]]) -> list[dict[str, Any]]:
    """Each layer's last update, and its ratio to the usual one before, where there was any."""
    *earlier, last = updates
    layers = []
    for name, size in last.items():
        usual = statistics.median([each.get(name, 0) for each in earlier] or [0])
        layers.append({"name": name, "update": size, "growth": size / usual if usual else None})

    def order(layer: dict[str, Any]) -> tuple[float, ...]:
        sizes = (layer["growth"] or 0, layer["update"])
        return tuple(-math.inf if math.isnan(each) else -each for each in sizes)

    return sorted(layers, key=order)
