"""Works out what a lost run.json held, from the newest checkpoint and the other files."""

import dataclasses
import os
from collections.abc import Mapping

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.migration import journal as migration
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.records.config import Config, read_text
from controller.records.logs import events
from controller.records.logs.metrics import TRAIN_SPLIT, metrics_path
from controller.support import files
from controller.types import Json


def rebuilt(directory: str) -> dict[str, Json] | None:
    """Returns the journal as JSON values, or None if no Controller has saved a checkpoint."""
    checkpoints, _ = manifest.list_checkpoints(directory)
    if not checkpoints:
        return None
    newest = checkpoints[-1]
    state = newest.read_state()
    if "hooks" not in state:
        return None
    content = state.get("run") or migration.in_place_of_a_copy(_eval_splits_in(directory))

    text = read_text(directory) or ""
    copied_text = content["config"] or ""
    if not copied_text.startswith(text):
        # A launch that saved nothing may have changed the objective.
        _take_settings(content, Config.parse(text).values())

    status = None
    reason = None
    if content["stop"]:
        status = "stopped early"
        reason = content["stop"]["reason"]
    elif content["train_steps"] and newest.step >= content["train_steps"]:
        status = "complete"
    return content | {
        "format": newest.format,
        "status": status,
        "reason": reason,
        "has_committed": True,
        "launches": _whole_launches(content["launches"], newest),
        "last_rows": None,
    }


def _whole_launches(brief: list[list[Json]], newest: Checkpoint) -> list[dict[str, Json]]:
    """Fills out the launches, which `Journal.copy_for_checkpoint` has without their timings."""
    brief = brief or [[newest.launch, True, 0]]
    first_steps = [first_step for _, _, first_step in brief]
    last_steps = [*first_steps[1:], newest.step]
    return [
        {
            "number": number,
            "evaluates": evaluates,
            "first_step": first_step,
            "last_step": last_step,
            "started": newest.time,
            "updated": newest.time,
            "seconds": {"training": 0.0},
        }
        for (number, evaluates, first_step), last_step in zip(brief, last_steps, strict=True)
    ]


def _eval_splits_in(directory: str) -> list[str]:
    def has_logs(name: str) -> bool:
        if files.exists(metrics_path(directory, name)):
            return True
        return bool(events.paths_in(os.path.join(directory, name)))

    return [name for name in files.list_names(directory) if name != TRAIN_SPLIT and has_logs(name)]


def _take_settings(content: dict[str, Json], settings: Mapping[str, Json]) -> None:
    """Updates the journal's length and objective from the values in config.gin."""
    train_steps = settings.get("Experiment.train_steps")
    if isinstance(train_steps, int | float) and not content["train_steps"]:
        content["train_steps"] = int(train_steps)
    metric = settings.get("Experiment.best_metric", DEFAULT_BEST_METRIC)
    mode = settings.get("Experiment.best_mode")
    try:
        objective = Objective.checked(metric, mode, content["eval_splits"])
    except ConfigError:
        return  # Whatever loads this config will say what is wrong with it.
    before = content["objective"]
    content["objective"] = dataclasses.asdict(objective) if objective else None
    if before and before != content["objective"]:
        content["earlier_objectives"].append(before)
