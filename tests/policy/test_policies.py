"""Cadences, schedules and objectives, against plain enumeration. The clock is fake."""

import math
from fractions import Fraction

import hypothesis
import pytest
from hypothesis import strategies as st

from controller.errors import ConfigError
from controller.policy.cadence import Cadence, CadenceSettings, StepRate, Throttle
from controller.policy.durations import StepConverter
from controller.policy.firings import Firings
from controller.policy.objective import Objective
from controller.policy.schedule import Schedule


def cadence(every, named):
    """In a run of 70 steps, of 50 examples in batches of 8."""
    scale = StepConverter(70, lambda: Fraction(50, 8))
    return CadenceSettings.checked("Hook", every, None, named).in_steps(scale)


cadences = st.builds(
    cadence,
    st.none() | st.integers(1, 30) | st.sampled_from(["1 epoch", "0.3 epochs", "0.1 epoch", "7%"]),
    st.lists(st.integers(0, 90), max_size=4),
)


def enumerated(cadence, after, last):
    every = cadence.every_steps
    steps = {*cadence.at_steps, *(math.ceil(k * every) for k in range(1, 99) if every)}
    return sorted(step for step in steps if after < step <= last)


@hypothesis.given(
    cadences, st.integers(-1, 90), st.integers(1, 90), st.fractions(1, 20, max_denominator=4)
)
def test_a_cadence_fires_on_its_multiples_and_named_steps(cadence, after, last, period):
    expected, firings = enumerated(cadence, after, last), Firings(cadence, after, last)
    assert [step for step in range(after + 1, last + 1) if cadence.includes(step)] == expected
    assert (list(firings), len(firings), firings[-2:]) == (expected, len(expected), expected[-2:])
    assert firings.first_from(math.ceil(period)) == next(
        (each for each in expected if each >= period), None
    )
    first = math.ceil((max(after, 0) // period + 1) * period)
    periods = {step // period for step in expected if step >= first}
    assert firings.count_periods(period, first, last) == len(periods)


def test_a_cadence_is_every_1000_steps_unless_it_is_told_anything():
    assert cadence(None, None).next_after(0) == 1000
    assert cadence(None, []).next_after(0) is None
    assert cadence(1e3, 5) == Cadence(1000, None, (5,))
    with pytest.raises(ConfigError, match=r"Hook.every_steps .* For never"):
        cadence(0, None)


def test_a_schedule_cuts_loops_by_step_and_by_clock():
    now = [0.0]
    schedule = Schedule({"a": Cadence(10), "b": Cadence(every_secs=3)}, lambda: now[0])
    assert schedule.loop_length(0, at_most=100) == 1  # No rate is known yet.
    schedule.rate.measure(4, secs=2)
    assert [schedule.loop_length(step, 5 + step) for step in (0, 2, 8)] == [5, 6, 2]
    assert schedule.loop_length(0, 100, secs=1) == 2
    now[0] = 3
    assert (schedule.due(9), schedule.due(10)) == ({"b"}, {"a", "b"})
    schedule.mark_done("b", due={"b"})
    assert not schedule.due(11)


def test_a_rate_is_trusted_for_eight_times_the_steps_that_were_measured():
    rate = StepRate()
    rate.measure(2, secs=1)
    assert [rate.steps_in(secs) for secs in (-1, 0.6, 1000)] == [1, 2, 16]


def test_a_throttle_limits_the_starts_and_the_share():
    by_start, by_share = Throttle(10, None, now=0), Throttle(0, 0.5, now=0)
    assert by_start.why_not_now(0) is by_share.why_not_now(0) is None
    for throttle in (by_start, by_share):
        throttle.record(2, 6)
    assert "throttle_secs" in by_start.why_not_now(11.9) and not by_start.why_not_now(12)
    assert "max_time_share" in by_share.why_not_now(11.9) and not by_share.why_not_now(12)


@pytest.mark.parametrize(
    ("metric", "mode", "splits", "expected"),
    [
        ("validation/loss", None, ["test", "validation"], Objective("validation/loss", "min")),
        ("validation/loss", None, ["dev"], Objective("dev/loss", "min")),
        ("validation/loss", None, [], None),
        (None, None, ["dev"], None),
        ("dev/accuracy", "max", ["dev"], Objective("dev/accuracy", "max")),
    ],
)
def test_the_objective_that_settings_give(metric, mode, splits, expected):
    assert Objective.checked(metric, mode, splits) == expected


def test_only_a_loss_needs_no_mode():
    with pytest.raises(ConfigError, match="is a higher 'dev/accuracy' better"):
        Objective.checked("dev/accuracy", None, ["dev"])


def test_the_earlier_step_wins_a_tie_and_a_non_finite_score_never_ranks():
    scores = {1: 3.0, 2: 1.0, 3: math.nan, 4: 1.0, 5: -math.inf}
    assert Objective("a/b", "min").rank(range(7), scores) == [2, 4, 1]
    assert Objective("a/b", "max").rank(range(7), scores) == [1, 2, 4]


@pytest.mark.parametrize(
    ("scores", "min_delta", "waited"),
    [
        ([], 0, 0),
        ([3, 2, 2, 2], 0, 2),
        ([3, 2.9, 2.8], 0.5, 2),
        ([3, 2.7, 2.4], 0.5, 0),
        ([math.nan], 0, 1),
    ],
)
def test_patience_counts_from_the_last_gain(scores, min_delta, waited):
    assert Objective("a/b", "min").evaluations_without_gain(scores, min_delta) == waited
    negated = [-score for score in scores]
    assert Objective("a/b", "max").evaluations_without_gain(negated, min_delta) == waited
