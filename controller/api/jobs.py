"""The jobs that only the command line offers."""

import logging
import math
import time
from typing import Any

from controller.checkpoints import manifest
from controller.config import origins
from controller.config.recipe import Recipe
from controller.records import claim, stored_config
from controller.records.config import config_path
from controller.support import checks, files, locks

_log = logging.getLogger("epicycle")


def plan(recipe: Recipe, directory: str) -> dict[str, Any]:
    origin = origins.of(experiment := recipe.load())
    from controller.modes.plan import plan

    with origin.applied():
        return plan(experiment, directory) | {"settings": origin.non_defaults()}


def evaluate_continuously(recipe: Recipe, directory: str) -> int:
    """Returns the exit code."""
    # The claim comes before the slow start, or the first checkpoints could be gone by then.
    with locks.evaluation_lock(directory), claim.holding(directory):
        if not recipe.gin_files:
            name = "EvalHook.continuous_timeout_secs"
            _wait_for_a_config(directory, checks.optional_positive(name, recipe.given(name)))
        with origins.of(experiment := recipe.load()).applied():
            from controller.modes.evaluate import Follower

            exit_code = Follower(experiment, directory).run()
    if exit_code == 0:  # After a signal the claim stays, for the restart that may follow.
        claim.release(directory)
    return exit_code


def _wait_for_a_config(directory: str, timeout_secs: float | None) -> None:
    deadline = time.monotonic() + (timeout_secs or math.inf)
    if stored_config.read(directory) or manifest.committed_steps(directory):
        return
    if not files.exists(config_path(directory)):
        _log.info("Waiting for a trainer to start in %s.", directory)
    while not files.exists(config_path(directory)) and time.monotonic() < deadline:
        time.sleep(0.5)
