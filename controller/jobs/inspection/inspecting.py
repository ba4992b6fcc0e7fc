"""Replays a range of steps, measures them, and reports on each layer."""

import collections
import dataclasses
import os

import numpy as np

from controller.errors import ConfigError
from controller.jobs import destination
from controller.jobs.inspection import board, findings
from controller.jobs.inspection.board import Board
from controller.jobs.inspection.evidence import Evidence
from controller.jobs.inspection.figures import OutputCounts
from controller.jobs.measuring.meter import StepMeter
from controller.jobs.replayer import replaying
from controller.jobs.run_history import RunHistory
from controller.support.layout import Name
from controller.types import Json

_DEFAULT_STEPS = 20
_MAX_STEPS_MEASURED = 200  # Of a longer range, this many are measured, evenly spaced.


def inspect(
    history: RunHistory, first: int | None, last: int | None, output: str | None
) -> dict[str, Json]:
    """Measures the steps from `first` to `last`, and returns the report.

    Args:
      first, last: With neither, the run's last steps. With only one, that step alone.
      output: The folder for TensorBoard's events, in place of one in the run directory.
    """
    steps = _steps_to_measure(history, first, last)
    if output:
        destination.require_empty(output)
    name = f"{steps[0]}-{steps[-1]}"
    folder = output or os.path.join(history.directory, Name.INSPECTIONS, name)
    drafts_in = os.path.dirname(output) if output else history.directory
    with (
        destination.suggesting_output(output),
        destination.replacing_folder(folder, drafts_in) as draft,
        board.writing_to(draft) as events,
        np.errstate(all="ignore"),  # A run that went wrong has values that overflow.
    ):
        evidence, proof_step = _replay(history, steps, events)
        found = findings.find(evidence, history.rows)
    return {
        "first": evidence.steps[0].step,
        "last": evidence.steps[-1].step,
        "steps_measured": len(evidence.steps),
        "is_proven": proof_step is not None,
        "proof_step": proof_step,
        "is_healthy": not found,
        "findings": [dataclasses.asdict(finding) for finding in found],
        "tensorboard": folder,
        "figures": _rows(evidence),
    }


def _steps_to_measure(history: RunHistory, first: int | None, last: int | None) -> list[int]:
    if history.last_step == 0:
        raise ConfigError(f"{history.directory} has not taken a step yet.")
    if first is None and last is None:
        last = history.last_step
        first = max(last - _DEFAULT_STEPS + 1, history.first_step + 1)
    given = [step for step in (first, last) if step is not None]
    for step in reversed(given):
        history.require_reached(step)
    count = min(given[-1] - given[0] + 1, _MAX_STEPS_MEASURED)
    return [round(step) for step in np.linspace(given[0], given[-1], count).tolist()]


def _replay(history: RunHistory, steps: list[int], events: Board) -> tuple[Evidence, int | None]:
    """Measures the steps. It also returns the step whose digest proves the replay, if one does."""
    evidence = Evidence()
    proof_step = history.next_digest_step(steps[-1])
    with replaying(history, not_after=steps[0] - 1, end=proof_step or steps[-1]) as replayer:
        meter = StepMeter(replayer)
        for step in steps:
            # After its last digest the run may have diverged, and only single steps stop there.
            if history.next_digest_step(step - 1):
                replayer.advance(step - 1)
            elif earlier := [at for at in history.rows if at < step]:
                replayer.advance(max(earlier))
            while replayer.step < step and not meter.has_diverged:
                meter.take_step()
            _measure(meter, evidence, events)
            if meter.has_diverged:
                return evidence, None
        replayer.advance(proof_step or steps[-1])  # This raises if the replay is not the run.
    return evidence, proof_step


def _measure(meter: StepMeter, evidence: Evidence, events: Board) -> None:
    counts: dict[str, OutputCounts] = collections.defaultdict(OutputCounts)
    record = meter.measure(lambda output: counts[output.layer.path].add(output))
    evidence.add(record, counts)
    events.add(record, evidence)


def _rows(evidence: Evidence) -> list[dict[str, Json]]:
    """Returns the figures, with a row for each layer in each step."""
    return [
        {
            "step": step.step,
            "layer": path,
            "name": layer.info.name,
            **dataclasses.asdict(layer.by_step[step.step]),
        }
        for step in evidence.steps
        for path, layer in evidence.layers.items()
        if step.step in layer.by_step
    ]
