"""Tries a sweep's config and every value in its space, before any trial starts."""

import dataclasses
import functools
import logging
import re
import tempfile
from collections.abc import Mapping
from typing import Any

from controller.config import origins
from controller.config.config_source import ConfigSource
from controller.errors import ConfigError, RunError
from controller.hooks import steering
from controller.jobs import provenance
from controller.policy.objective import Objective
from controller.policy.space import SETTING, Space
from controller.records.config import Config
from controller.records.provenance import Provenance
from controller.sweeps.children import Child

_log = logging.getLogger("epicycle")

_DECIDE_THE_GOAL = ("Experiment.best_metric", "Experiment.best_mode")


@dataclasses.dataclass(frozen=True)
class Findings:
    objective: Objective | None
    config: Config
    max_run_secs: float | None
    provenance: Provenance | None  # If the trainer was built.


def rehearse(recipe: ConfigSource, space: Space, *, every_value: bool) -> Findings:
    for name in space:
        if name in _DECIDE_THE_GOAL or name.startswith("Sweep."):
            raise ConfigError(f"{SETTING} may not vary {name}.")
        if "." not in name and name not in recipe.all_values():
            raise ConfigError(
                f"In {SETTING}, {name!r} is no parameter, and no macro has that name."
            )
    first = {name: each.examples()[0] for name, each in space.items()}
    found = _try(recipe, first, "the first value of each", "trainer")
    for name, dimension in space.items() if every_value else ():
        # Most of ours are checked when the Experiment is made, and a model's only once it is built.
        builds = None if name.startswith(("Experiment.", "Solver.")) else "model"
        for text in dimension.examples()[1:]:
            values, which = first | {name: text}, f"{name} = {text}"
            _try(recipe, values, which, "trainer" if name == "Solver.freeze" else builds)
    return found


def fixed_settings(config: Config, space: Space) -> dict[str, str]:
    """The bindings outside the space that decide a trial's score."""
    values, shaping = config.values(), config.for_weights()

    def matters(name: str) -> bool:
        if "." not in name:  # A macro that is a whole value has been filled in.
            mention = re.compile(rf"%{re.escape(name)}\b")
            return any(mention.search(str(value)) for value in values.values())
        return "MLflowHook." not in name and (name in shaping or "EvalHook." in name)

    return {n: repr(values[n]) for n in config.bindings if n not in space and matters(n)}


def _try(
    recipe: ConfigSource, values: Mapping[str, str], which: str, builds: str | None
) -> Findings:
    """In a process of its own, since one that has run TensorFlow cannot be forked."""
    child = Child(functools.partial(_load, recipe, values, builds))
    ending = child.wait()
    if ending.has_died:
        raise RunError(f"Trying {which} ended its process, with code {child.exit_code}.")
    if ending.error:
        kind = RunError if isinstance(ending.error, RunError) else ConfigError
        raise kind(f"A trial cannot start with {which}:\n{ending.error}")
    return ending.result


def _load(recipe: ConfigSource, values: Mapping[str, str], builds: str | None, _: Any) -> Findings:
    _log.setLevel(logging.ERROR)  # Each trial says the rest for itself.
    recipe.override(values, SETTING)
    experiment = recipe.load(for_training=True)
    with (origin := origins.of(experiment)).applied(), tempfile.TemporaryDirectory() as empty:
        described = None
        if builds == "trainer":
            hooks = steering.describe(experiment.hooks)
            trainer = experiment.build_trainer(empty)
            evaluators = experiment.build_evaluators(trainer)
            described = provenance.describe(experiment, trainer, evaluators, hooks, origin.config())
        elif builds == "model":
            experiment.build_loader()
        return Findings(experiment.objective, origin.config(), experiment.max_run_secs, described)
