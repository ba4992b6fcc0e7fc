"""The jobs that only the command line offers."""

import inspect
import logging
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from controller.checkpoints import manifest
from controller.config import imports, origins
from controller.config.config_source import ConfigSource
from controller.errors import ConfigError
from controller.records import stored_config
from controller.records.config import config_path
from controller.records.ranking import claim
from controller.support import checks, extras, files, locks
from controller.types import Json

_log = logging.getLogger("epicycle")


def plan(source: ConfigSource, directory: str) -> dict[str, Json]:
    """Returns a report of what training in `directory` would do."""
    experiment = source.load()
    origin = origins.of(experiment)
    from controller.jobs import plan as plan_job

    with origin.applied():
        return plan_job.plan(experiment, directory) | {"settings": origin.non_defaults()}


def evaluate_continuously(source: ConfigSource, directory: str) -> int:
    """Scores checkpoints as a trainer writes them, and returns the exit code."""
    # The claim comes before the slow start, or the first checkpoints could be gone by then.
    with locks.evaluation_lock(directory), claim.holding(directory):
        if not source.gin_files:
            name = "EvalHook.continuous_timeout_secs"
            _wait_for_a_config(directory, checks.optional_positive(name, source.given(name)))
        experiment = source.load()
        with origins.of(experiment).applied():
            from controller.jobs.continuous_eval import ContinuousEvaluator

            exit_code = ContinuousEvaluator(experiment, directory).run()
    if exit_code == 0:  # After a signal the claim stays, for the restart that may follow.
        claim.release(directory)
    return exit_code


def sweep(source: ConfigSource, directory: str) -> int:
    """Runs or resumes the sweep that the config describes, and returns the exit code."""
    if not source.gin_files:
        raise ConfigError("--mode=sweep needs --gin_file, also to resume.")
    values = source.all_values()
    given = _sweep_arguments(values)
    extras.require("optuna", "sweep", "--mode=sweep")
    from controller.sweeps.settings import Sweep

    for name in given:
        checks.choice("A setting of Sweep", name, inspect.signature(Sweep).parameters)
    space = given.pop("space", None)
    try:
        settings = Sweep(space, **given)
    except ConfigError as error:
        raise source.located(error) from None
    seed = checks.integer("Experiment.seed", values.get("Experiment.seed", 0), minimum=0)
    imports.import_tensorflow(show_logs=source.show_tf_logs)
    from controller.sweeps.sweeper import Sweeper

    with locks.for_sweep(directory):
        return Sweeper(source, settings, seed, directory).run()


def _sweep_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the gin values that are bound to `Sweep`, by the name of the parameter."""
    arguments = {}
    for name, value in values.items():
        if match := re.fullmatch(r"(?:[\w.]+\.)?Sweep\.(\w+)", name):
            arguments[match[1]] = value
    return arguments


def _wait_for_a_config(directory: str, timeout_secs: float | None) -> None:
    """Waits until a trainer has stored its config, for an evaluator that started before it."""
    deadline = time.monotonic() + (timeout_secs or math.inf)
    if stored_config.read(directory) or manifest.committed_steps(directory):
        return
    if not files.exists(config_path(directory)):
        _log.info("Waiting for a trainer to start in %s.", directory)
    while not files.exists(config_path(directory)) and time.monotonic() < deadline:
        time.sleep(0.5)
