"""Finds the largest microbatch that fits in memory, among those that keep the global batch."""

import dataclasses
import logging

from controller.errors import RunError
from controller.jobs.tune import memory
from controller.jobs.tune.findings import Outline
from controller.jobs.tune.processes import Ending, Outcome, TrialRunner
from controller.jobs.tune.recipe import Settings

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Microbatch:
    """The largest microbatch that fits, and what its trial showed.

    Attributes:
      size: The examples that one replica takes at once.
      too_large: The smallest size that ran out of memory, if any did.
      secs: How long its trial took, with building and tracing.
      uses_xla: Whether the experiment's own settings had XLA compile the step.
    """

    size: int
    accumulation_steps: int
    too_large: int | None
    peak_bytes: int
    secs: float
    uses_xla: bool


def find(runner: TrialRunner, outline: Outline, settings: Settings) -> Microbatch:
    """Tries the whole batch, and if that does not fit, bisects among its divisors."""
    per_replica = outline.batch_size // outline.replicas
    sizes = [size for size in range(1, per_replica + 1) if per_replica % size == 0]
    fitting: tuple[int, Outcome] | None = None
    too_large = None
    size = per_replica
    while sizes:
        outcome = _try(runner, settings, size, accumulation_steps=per_replica // size)
        if outcome.ending is Ending.OUT_OF_MEMORY:
            too_large = size
            sizes = [smaller for smaller in sizes if smaller < size]
        else:
            fitting = (size, outcome)
            sizes = [larger for larger in sizes if larger > size]
        size = sizes[len(sizes) // 2] if sizes else 0
    if fitting is None:
        raise RunError(
            f"Even a microbatch of one example does not fit in {_in_gb(runner)}, or on the device. "
            "Use a smaller model, hold less data in memory, or free some memory."
        )
    size, outcome = fitting
    return Microbatch(
        size=size,
        accumulation_steps=per_replica // size,
        too_large=too_large,
        peak_bytes=outcome.peak_bytes,
        secs=outcome.secs,
        uses_xla=outcome.result,
    )


def _try(runner: TrialRunner, settings: Settings, size: int, accumulation_steps: int) -> Outcome:
    """Returns the outcome of a trial that finished or ran out of memory, and raises for others."""
    _log.info("Trying a microbatch of %s.", f"{size:,}")
    settings = {**settings, "Solver.accumulation_steps": accumulation_steps}
    outcome = runner.run("take_a_few_steps", settings)
    if outcome.ending is Ending.REFUSED and accumulation_steps > 1:
        raise RunError(
            f"The whole batch does not fit in {_in_gb(runner)}, or on the device, and it cannot be "
            f"cut into microbatches. {outcome.problem}\nLower Experiment.batch_size."
        )
    if outcome.ending is not Ending.OUT_OF_MEMORY:
        outcome.require_result()
    return outcome


def _in_gb(runner: TrialRunner) -> str:
    return f"{runner.max_bytes / memory.GB:.3g} GB"
