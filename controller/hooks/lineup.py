"""Completes a user's list of hooks with the built-in ones."""

from collections.abc import Iterable
from typing import Any

from controller.errors import ConfigError
from controller.hooks.base import Hook
from controller.hooks.best import BestHook
from controller.hooks.checkpoint import CheckpointHook
from controller.hooks.dispatch import Hooks
from controller.hooks.early_stopping import EarlyStoppingHook
from controller.hooks.evaluation import EvalHook
from controller.hooks.retention import RetentionHook
from controller.hooks.summary import SummaryHook
from controller.policy.cadence import Clock
from controller.policy.objective import Objective
from controller.support import checks

_BUILT_IN = (SummaryHook, CheckpointHook, EvalHook, BestHook, EarlyStoppingHook, RetentionHook)


def line_up(listed: Iterable[Any], objective: Objective | None, clock: Clock) -> Hooks:
    """Takes hooks or their classes, since `@MyHook` is an easy slip for `@MyHook()`."""
    hooks = [hook() if isinstance(hook, type) else hook for hook in listed]
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise checks.reject("Experiment.hooks", hook, "a list of hooks, such as [@MyHook()]")
    for kind in _BUILT_IN:
        count = sum(isinstance(hook, kind) for hook in hooks)
        if count > 1:
            raise ConfigError(
                f"A run has one {kind.__name__}, not {count}. Its cadence may mix every_steps, "
                "every_secs and at_steps.",
                setting="Experiment.hooks",
            )
        if count == 0:
            hooks.append(kind())
    lineup = Hooks(hooks, clock)
    if objective is None and lineup.only(EarlyStoppingHook).patience:
        raise ConfigError(
            "EarlyStoppingHook.patience needs an evaluation split and an Experiment.best_metric.",
            setting="EarlyStoppingHook.patience",
        )
    return lineup
