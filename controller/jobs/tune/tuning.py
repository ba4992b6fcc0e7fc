"""Runs the trials in order, and gathers what they suggest."""

import dataclasses
import logging

from controller.display import tuning as display
from controller.errors import RunError
from controller.jobs.tune import memory, microbatch, processes, range_test, speed
from controller.jobs.tune.findings import Outline, RateCurve
from controller.jobs.tune.processes import Ending, TrialRunner
from controller.jobs.tune.recipe import Recipe, Settings
from controller.types import Json

_log = logging.getLogger("epicycle")

# The rest is left for evaluation, for checkpoints' copies of the weights, and for other programs.
_SHARE_OF_FREE_MEMORY = 0.8
# No trial calls a hook, since that could write files or start a run on a server.
_FOR_EVERY_TRIAL: Settings = {"Experiment.hooks": [], "Experiment.max_run_secs": None}
_FOR_THE_RANGE_TEST: Settings = {
    "Solver.learning_policy": "constant",
    "Solver.warmup_steps": 0,
    "Experiment.max_bad_steps": 0,
    "Experiment.spike_factor": None,
}


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` has found. Print it, or let a notebook show it.

    Attributes:
      report: All the figures, as `--mode=tune --json` prints them.
    """

    report: dict[str, Json]

    @property
    def learning_rate(self) -> float | None:
        """The suggested rate, or None if the loss fell at no rate."""
        return self.report["learning_rate"]["suggestion"]

    @property
    def bindings(self) -> list[str]:
        """The suggestions as lines of gin, which `load_experiment` also takes."""
        return self.report["bindings"]

    def __repr__(self) -> str:
        return display.as_text(self.report)

    def _repr_html_(self) -> str:
        return display.as_html(self.report)


def tune(recipe: Recipe, max_memory_gb: float | None) -> Tuning:
    """Finds a microbatch, a way to compute and a learning rate for the recipe's Experiment."""
    max_bytes = int(memory.free_bytes() * _SHARE_OF_FREE_MEMORY)
    if max_memory_gb:
        max_bytes = min(max_bytes, int(max_memory_gb * memory.GB))
    with processes.running_trials(recipe, max_bytes) as runner:
        outline = _outline(runner)
        fitting = microbatch.find(runner, outline, _FOR_EVERY_TRIAL)
        settings = {**_FOR_EVERY_TRIAL, "Solver.accumulation_steps": fitting.accumulation_steps}
        # XLA can make a step a hundred times slower, which is not worth waiting for.
        max_secs = 20 + 4 * fitting.secs
        speeds = speed.measure(runner, settings, outline.precision, max_secs)
        present = (fitting.uses_xla, outline.precision)
        paces = [each.steps_per_sec for each in speeds if (each.xla, each.precision) == present]
        curve = _raise_the_rate(runner, settings, steps_per_sec=paces[0] or 0)

    reading = range_test.read(curve.rates, curve.losses)
    is_rate_bindable = curve.follows_solver and not outline.has_own_schedule
    suggested: dict[str, object] = {}
    if reading.suggestion and is_rate_bindable:
        suggested["Solver.base_learning_rate"] = reading.suggestion
    if fitting.accumulation_steps != outline.accumulation_steps:
        suggested["Solver.accumulation_steps"] = fitting.accumulation_steps
    quickest = speed.choose(speeds, xla=fitting.uses_xla, precision=outline.precision)
    if quickest and (quickest.xla, quickest.precision) != present:
        # Under "auto", another precision could change whether XLA is used.
        suggested["Experiment.jit_compile"] = quickest.xla
        if quickest.precision != outline.precision:
            suggested["Experiment.precision"] = quickest.precision

    return Tuning(
        {
            "learning_rate": {
                "suggestion": reading.suggestion,
                "lowest_loss_at": reading.lowest_at,
                "has_broken_at_once": range_test.has_broken_at_once(curve.losses),
                "present": outline.base_learning_rate if is_rate_bindable else None,
                "rates": list(curve.rates),
                "losses": list(curve.losses),
                "smoothed_losses": reading.smoothed,
            },
            "memory": {
                "batch_size": outline.batch_size,
                "microbatch": fitting.size,
                "accumulation_steps": fitting.accumulation_steps,
                "too_large": fitting.too_large,
                "peak_gb": fitting.peak_bytes / memory.GB,
                "limit_gb": max_bytes / memory.GB,
            },
            "speeds": [
                dataclasses.asdict(each) | {"is_present": (each.xla, each.precision) == present}
                for each in speeds
            ],
            "bindings": [f"{name} = {value!r}" for name, value in suggested.items()],
        }
    )


def _outline(runner: TrialRunner) -> Outline:
    _log.info("Loading the experiment.")
    outcome = runner.run("outline", _FOR_EVERY_TRIAL)
    if outcome.ending is Ending.OUT_OF_MEMORY:
        raise RunError(
            f"The experiment does not fit in {runner.max_bytes / memory.GB:.3g} GB even before its "
            "model is built. Hold less data in memory, or allow more memory."
        )
    return outcome.require_result()


def _raise_the_rate(runner: TrialRunner, settings: Settings, steps_per_sec: float) -> RateCurve:
    rates = range_test.rates_to_try(steps_per_sec)
    _log.info("Raising the learning rate, for up to %d steps.", len(rates))
    outcome = runner.run("raise_the_rate", {**settings, **_FOR_THE_RANGE_TEST}, rates=rates)
    return outcome.require_result()
