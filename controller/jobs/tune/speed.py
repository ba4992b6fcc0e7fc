"""Times the training step with and without XLA and bfloat16, and chooses among the four."""

import dataclasses
import logging
from collections.abc import Sequence

from controller.jobs.tune.processes import Ending, TrialRunner
from controller.jobs.tune.recipe import Settings

_log = logging.getLogger("epicycle")

_WORTH_A_CHANGE = 1.15  # A smaller gain could be the machine's own unevenness.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speed:
    """The pace of one way of training.

    Attributes:
      steps_per_sec: None if it could not be measured, for the reason in `problem`.
    """

    xla: bool
    precision: str
    steps_per_sec: float | None = None
    problem: str | None = None


def measure(
    runner: TrialRunner, settings: Settings, own_precision: str, max_secs: float
) -> list[Speed]:
    """Times float32, bfloat16 and the experiment's own precision, each with and without XLA."""
    precisions = dict.fromkeys(["float32", "bfloat16", own_precision])
    return [
        _measure_one(runner, settings, Speed(xla=xla, precision=precision), max_secs)
        for precision in precisions
        for xla in (False, True)
    ]


def choose(speeds: Sequence[Speed], *, xla: bool, precision: str) -> Speed | None:
    """Returns the way to train, given the present one, or None if none could be measured.

    Each setting that a way changes has to pay for itself with a clear gain.
    """

    def merit(speed: Speed) -> float:
        changes = (speed.xla != xla) + (speed.precision != precision)
        return (speed.steps_per_sec or 0) / _WORTH_A_CHANGE**changes

    return max((speed for speed in speeds if speed.steps_per_sec), key=merit, default=None)


def _measure_one(runner: TrialRunner, settings: Settings, way: Speed, max_secs: float) -> Speed:
    _log.info("Timing %s %s XLA.", way.precision, "with" if way.xla else "without")
    changed = {"Experiment.jit_compile": way.xla, "Experiment.precision": way.precision}
    outcome = runner.run("time_steps", {**settings, **changed}, max_secs=max_secs)
    if outcome.ending is not Ending.FINISHED:
        first_line = outcome.problem.partition("\n")[0]
        return dataclasses.replace(way, problem=first_line or str(outcome.ending))
    if way.xla and not outcome.result.uses_xla:
        return dataclasses.replace(way, problem="XLA cannot compile this step")
    return dataclasses.replace(way, steps_per_sec=outcome.result.steps_per_sec)
