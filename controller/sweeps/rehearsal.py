"""Tries a sweep's config and every value in its space, before any trial starts."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

from controller.compat import tf_private
from controller.config import origins
from controller.config.recipe import Recipe
from controller.errors import ConfigError, EpicycleError, RunError
from controller.experiment import Experiment
from controller.policy.objective import Objective
from controller.policy.space import SETTING, Space
from controller.sweeps.children import Child

_log = logging.getLogger("epicycle")

_DECIDE_THE_GOAL = ("Experiment.best_metric", "Experiment.best_mode")


@dataclasses.dataclass(frozen=True)
class Findings:
    objective: Objective
    fixed: dict[str, Any]  # The bindings that shape every trial's weights.
    max_run_secs: float | None
    imports_start_tensorflow: bool


def rehearse(recipe: Recipe, space: Space, *, every_value: bool) -> Findings:
    """In a process of its own, since one that has run TensorFlow cannot be forked."""
    ending = (child := Child(lambda _: _rehearse(recipe, space, every_value))).wait()
    if isinstance(ending.error, EpicycleError):
        raise ending.error
    if ending.result is None:
        raise RunError(f"Could not load the experiment: {ending.error or child.exit_code}.")
    return ending.result


def _rehearse(recipe: Recipe, space: Space, every_value: bool) -> Findings:
    recipe.import_modules()
    has_started, first = tf_private.has_started(), {k: v.examples()[0] for k, v in space.items()}
    _log.setLevel(logging.ERROR)  # Each trial says the rest for itself.
    load = functools.partial(_load, recipe)
    for name in space:
        if name in _DECIDE_THE_GOAL or name.startswith("Sweep."):
            raise ConfigError(f"{SETTING} may not vary {name}.")
        if "." not in name and name not in recipe.all_values():
            raise ConfigError(
                f"In {SETTING}, {name!r} is no parameter, and no macro has that name."
            )
    experiment = load(first, "with the first value of each")
    if experiment.objective is None:
        raise ConfigError("A sweep needs an evaluation split and an Experiment.best_metric.")
    for name, dimension in space.items() if every_value else ():
        for text in dimension.examples():
            # Ours are checked when the Experiment is made, and a model's only once it is built.
            builds = not name.startswith(("Experiment.", "Solver."))
            load(first | {name: text}, f"with {name} = {text}", builds=builds)
    with (origin := origins.of(experiment)).applied():
        config = origin.config()
    fixed = {k: v for k, v in config.for_weights().items() if k in config.bindings}
    fixed = {name: repr(value) for name, value in fixed.items() if name not in space}
    return Findings(experiment.objective, fixed, experiment.max_run_secs, has_started)


def _load(
    recipe: Recipe, values: Mapping[str, str], which: str, *, builds: bool = False
) -> Experiment:
    try:
        experiment = copy.deepcopy(recipe).with_settings(values, SETTING).load()
        if builds:
            with origins.of(experiment).applied():
                experiment.build_loader()
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        cause = getattr(error, "message", f"{type(error).__name__}: {error}")
        raise ConfigError(f"A trial cannot start {which}:\n{cause}") from error
    return experiment
