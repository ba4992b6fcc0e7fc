"""Tries a sweep's config and every value in its space, before any trial starts."""

import dataclasses
import enum
import functools
import logging
import re
import tempfile
from collections.abc import Mapping

from controller.config import origins
from controller.config.config_source import ConfigSource
from controller.errors import ConfigError, RunError
from controller.hooks import steering
from controller.jobs import provenance
from controller.jobs.children import Ask, Child
from controller.policy.objective import Objective
from controller.policy.space import SETTING, Space
from controller.records.config import Config
from controller.records.provenance import Provenance

_log = logging.getLogger("epicycle")

_OBJECTIVE_SETTINGS = ("Experiment.best_metric", "Experiment.best_mode")


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a rehearsal learns of the experiment. It has a provenance if it built the trainer."""

    objective: Objective | None
    config: Config
    max_run_secs: float | None
    provenance: Provenance | None


class _Extent(enum.Enum):
    """How much of a trial a rehearsal builds."""

    EXPERIMENT = enum.auto()
    MODEL = enum.auto()
    TRAINER = enum.auto()


def rehearse(config_source: ConfigSource, space: Space, *, every_value: bool) -> Findings:
    """Builds a trial with the first value of each setting, and returns what that shows.

    Args:
      every_value: Whether also to try the other values, one setting at a time.
    """
    _require_variable(config_source, space)
    first = {name: dimension.examples()[0] for name, dimension in space.items()}
    findings = _try(config_source, first, _Extent.TRAINER, title="the first value of each")
    if every_value:
        for name, dimension in space.items():
            extent = _extent_that_checks(name)
            for text in dimension.examples()[1:]:
                _try(config_source, first | {name: text}, extent, title=f"{name} = {text}")
    return findings


def fixed_settings(config: Config, space: Space) -> dict[str, str]:
    """Returns the bindings outside the space that decide a trial's score."""
    values = config.values()
    shaping = config.for_weights()

    def matters(name: str) -> bool:
        if "." not in name:  # A macro that is a whole value has been filled in.
            mention = re.compile(rf"%{re.escape(name)}\b")
            return any(mention.search(str(value)) for value in values.values())
        return "MLflowHook." not in name and (name in shaping or "EvalHook." in name)

    fixed = [name for name in config.bindings if name not in space]
    return {name: repr(values[name]) for name in fixed if matters(name)}


def _require_variable(config_source: ConfigSource, space: Space) -> None:
    """Refuses a name in the space that a sweep may not vary, or that is no setting."""
    for name in space:
        if name in _OBJECTIVE_SETTINGS or name.startswith("Sweep."):
            raise ConfigError(f"{SETTING} may not vary {name}.")
        if "." not in name and name not in config_source.all_values():
            raise ConfigError(
                f"In {SETTING}, {name!r} is no parameter, and no macro has that name."
            )


def _extent_that_checks(name: str) -> _Extent:
    """Returns how much must be built before a bad value of this setting is refused."""
    if name == "Solver.freeze":
        return _Extent.TRAINER
    if name.startswith(("Experiment.", "Solver.")):
        return _Extent.EXPERIMENT
    return _Extent.MODEL


def _try(
    config_source: ConfigSource, values: Mapping[str, str], extent: _Extent, *, title: str
) -> Findings:
    """Builds a trial in a child process, since one that has run TensorFlow cannot be forked."""
    child = Child(functools.partial(_build, config_source, values, extent))
    outcome = child.wait()
    if outcome.has_died:
        raise RunError(f"Trying {title} ended its process, with code {child.exit_code}.")
    if outcome.error:
        kind = RunError if isinstance(outcome.error, RunError) else ConfigError
        raise kind(f"A trial cannot start with {title}:\n{outcome.error}")
    return outcome.result


def _build(
    config_source: ConfigSource, values: Mapping[str, str], extent: _Extent, _: Ask
) -> Findings:
    _log.setLevel(logging.ERROR)  # Each trial says the rest for itself.
    config_source.override(values, SETTING)
    experiment = config_source.load(for_training=True)
    origin = origins.of(experiment)
    with origin.applied(), tempfile.TemporaryDirectory() as empty_directory:
        described = None
        if extent is _Extent.TRAINER:
            hooks = steering.describe(experiment.hooks)
            trainer = experiment.build_trainer(empty_directory)
            evaluators = experiment.build_evaluators(trainer)
            experiment.require_settings_followed(trainer, evaluators)
            described = provenance.describe(experiment, trainer, evaluators, hooks, origin.config())
        elif extent is _Extent.MODEL:
            experiment.build_loader()
        return Findings(
            objective=experiment.objective,
            config=origin.config(),
            max_run_secs=experiment.max_run_secs,
            provenance=described,
        )
