"""The rules by which `tune` reads its trials, on made-up results."""

import math
import threading

import numpy as np
import pytest

import controller
from controller.jobs.tune import memory, microbatch, range_test, speed
from controller.jobs.tune.findings import Outline
from controller.jobs.tune.processes import Ending, Outcome
from tests import toy

RATES = range_test.rates_to_try(steps_per_sec=1000)


def test_the_suggestion_is_a_tenth_of_the_rate_with_the_lowest_loss():
    noise = np.random.default_rng(0).normal(0, 0.01, len(RATES))
    losses = [min(abs(math.log10(rate) + 2), 2 if rate < 0.01 else 99) for rate in RATES] + noise
    assert range_test.read(RATES, list(losses)).suggestion == pytest.approx(1e-3, rel=0.15)


@pytest.mark.parametrize("steps_per_sec", [1, 1000])
def test_a_loss_that_is_only_noise_gets_no_suggestion(steps_per_sec):
    rates = range_test.rates_to_try(steps_per_sec)
    for losses in np.random.default_rng(0).normal(2, 0.3, (100, len(rates))).tolist():
        assert range_test.read(rates, losses).suggestion is None


def test_a_blow_up_ends_the_test_and_one_spike_does_not():
    assert range_test.has_blown_up([1.0] * 30 + [9.0] * 3)
    assert not range_test.has_blown_up([1.0] * 30 + [99.0, 1.0, 1.0])
    assert not range_test.has_blown_up([-1.0] * 30 + [-0.5] * 3)


class Machine:
    """Stands for a TrialRunner on which a microbatch of up to `room` examples fits."""

    max_bytes = memory.GB

    def __init__(self, room, can_accumulate=True):
        self.room, self.can_accumulate = room, can_accumulate

    def run(self, trial, settings):
        steps = settings["Solver.accumulation_steps"]
        if steps > 1 and not self.can_accumulate:
            return Outcome(ending=Ending.REFUSED, problem="The model applies its own optimizer.")
        return Outcome(ending=Ending.FINISHED if 48 // steps <= self.room else Ending.OUT_OF_MEMORY)


TWO_REPLICAS = Outline(
    batch_size=96,
    replicas=2,
    accumulation_steps=1,
    precision="float32",
    base_learning_rate=0.1,
    has_own_schedule=False,
)


@pytest.mark.parametrize(("room", "size"), [(99, 48), (47, 24), (15, 12), (5, 4), (1, 1)])
def test_the_microbatch_is_the_largest_that_fits_and_keeps_the_batch(room, size):
    found = microbatch.find(Machine(room), TWO_REPLICAS, {})
    assert (found.size, found.size * found.accumulation_steps * 2) == (size, 96)


def test_a_batch_that_cannot_be_made_to_fit_is_explained():
    with pytest.raises(controller.RunError, match="Even a microbatch of one example"):
        microbatch.find(Machine(0), TWO_REPLICAS, {})
    with pytest.raises(controller.RunError, match=r"own optimizer.\nLower Experiment.batch_size"):
        microbatch.find(Machine(9, can_accumulate=False), TWO_REPLICAS, {})


@pytest.mark.parametrize(
    ("paces", "chosen"), [((100, 110, 105, None), 0), ((100, 200, 90, 210), 1), ((1, 1, 2, 3), 3)]
)
def test_a_setting_is_changed_only_for_a_clear_gain(paces, chosen):
    ways = [(xla, precision) for precision in ("float32", "bfloat16") for xla in (False, True)]
    speeds = [
        speed.Speed(xla=xla, precision=precision, steps_per_sec=pace)
        for (xla, precision), pace in zip(ways, paces, strict=True)
    ]
    assert speed.choose(speeds, xla=False, precision="float32") == speeds[chosen]


def test_what_cannot_be_tuned_is_refused_before_any_process_starts(launch):
    task = toy.Toy()
    task.lock = threading.Lock()
    with pytest.raises(controller.ConfigError, match=r"cannot be copied there.*\n.*build_inputs"):
        controller.tune(controller.Experiment(task=task, train_steps=1))
    assert "one machine" in launch("Experiment.strategy = 'slurm'", mode="tune", expect=2).err
    assert "max_memory_gb" in launch(mode="tune", max_memory_gb=-1, expect=2).err
