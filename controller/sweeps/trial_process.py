"""One trial of a sweep: an ordinary run, which tells the sweep of each evaluation."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from controller.config.config_source import ConfigSource
from controller.errors import EpicycleError
from controller.hooks.base import Hook, State
from controller.hooks.hook_set import HookSet
from controller.jobs import train
from controller.jobs.children import Ask
from controller.policy.space import SETTING
from controller.records.journal import PRUNED, Journal
from controller.records.ranking.scores import Scores

_log = logging.getLogger("epicycle")


class SweepHook(Hook):
    """Sends the sweeper the scores after each evaluation, and stops the trial if it is pruned."""

    _is_a_setting = False

    def __init__(self, should_prune: Ask) -> None:
        self._should_prune = should_prune

    def on_evaluation(self, state: State) -> None:
        scores_by_step = dict(scores_of(state.model_dir).history)
        if self._should_prune(scores_by_step):
            state.request_stop(PRUNED)

    def state_dict(self) -> dict[str, Any]:
        # Only a hook with state hears again of an evaluation that a kill came just after.
        return {"reports": True}


def run(
    config_source: ConfigSource,
    values: Mapping[str, str],
    directory: str,
    secs_left: float | None,
    ask: Ask,
) -> int:
    """Trains with these values of the swept settings, and returns the exit code."""
    began = time.monotonic()
    try:
        config_source.override(values, SETTING)
        experiment = config_source.load(for_training=True)
        experiment.hooks = HookSet([*experiment.hooks, SweepHook(ask)], experiment.objective)
        experiment.max_run_secs = secs_left
        return train.train(experiment, directory, evaluate=True, is_default_dir=False, began=began)
    except EpicycleError as error:
        _log.error("%s", error.message)
        raise


def scores_of(directory: str) -> Scores:
    """Reads the scores in a trial's folder."""
    record = Journal.read(directory)
    return Scores(directory, record, record.objective)
