"""The jobs that only the command line offers."""

import inspect
import logging
import math
import re
import time
from typing import Any

from controller.checkpoints import manifest
from controller.config import imports, origins
from controller.config.config_source import ConfigSource
from controller.errors import ConfigError
from controller.records import stored_config
from controller.records.config import config_path
from controller.records.ranking import claim
from controller.support import checks, extras, files, locks

_log = logging.getLogger("epicycle")


def plan(recipe: ConfigSource, directory: str) -> dict[str, Any]:
    origin = origins.of(experiment := recipe.load())
    from controller.jobs.plan import plan

    with origin.applied():
        return plan(experiment, directory) | {"settings": origin.non_defaults()}


def evaluate_continuously(recipe: ConfigSource, directory: str) -> int:
    """Returns the exit code."""
    # The claim comes before the slow start, or the first checkpoints could be gone by then.
    with locks.evaluation_lock(directory), claim.holding(directory):
        if not recipe.gin_files:
            name = "EvalHook.continuous_timeout_secs"
            _wait_for_a_config(directory, checks.optional_positive(name, recipe.given(name)))
        with origins.of(experiment := recipe.load()).applied():
            from controller.jobs.evaluate import ContinuousEvaluator

            exit_code = ContinuousEvaluator(experiment, directory).run()
    if exit_code == 0:  # After a signal the claim stays, for the restart that may follow.
        claim.release(directory)
    return exit_code


def sweep(recipe: ConfigSource, directory: str) -> int:
    """Returns the exit code."""
    if not recipe.gin_files:
        raise ConfigError("--mode=sweep needs --gin_file, also to resume.")
    values = recipe.all_values()
    named = ((re.fullmatch(r"(?:[\w.]+\.)?Sweep\.(\w+)", name), values[name]) for name in values)
    given = {match[1]: value for match, value in named if match}
    extras.require("optuna", "sweep", "--mode=sweep")
    from controller.sweeps.settings import Sweep

    for name in given:
        checks.choice("A setting of Sweep", name, inspect.signature(Sweep).parameters)
    try:
        settings = Sweep(given.pop("space", None), **given)
    except ConfigError as error:
        raise recipe.located(error) from None
    seed = checks.integer("Experiment.seed", values.get("Experiment.seed", 0), minimum=0)
    imports.import_tensorflow(show_logs=recipe.show_tf_logs)
    from controller.sweeps.sweeper import Sweeper

    return Sweeper(recipe, settings, seed, directory).run()


def _wait_for_a_config(directory: str, timeout_secs: float | None) -> None:
    deadline = time.monotonic() + (timeout_secs or math.inf)
    if stored_config.read(directory) or manifest.committed_steps(directory):
        return
    if not files.exists(config_path(directory)):
        _log.info("Waiting for a trainer to start in %s.", directory)
    while not files.exists(config_path(directory)) and time.monotonic() < deadline:
        time.sleep(0.5)
