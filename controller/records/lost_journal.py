"""Works out what a lost run.json held, from the newest checkpoint and the other files."""

import dataclasses
import os
from typing import Any

from controller.checkpoints import manifest
from controller.errors import ConfigError
from controller.policy.objective import DEFAULT_BEST_METRIC, Objective
from controller.records.config import Config, read_text
from controller.records.logs import events
from controller.records.logs.metrics import TRAIN_SPLIT, metrics_path
from controller.support import files


def rebuilt(directory: str) -> dict[str, Any] | None:
    """As JSON values. None if there is no Controller's checkpoint."""
    checkpoints, _ = manifest.list_checkpoints(directory)
    if not checkpoints or "hooks" not in (state := checkpoints[-1].read_state()):
        return None
    newest, content = checkpoints[-1], state.get("run") or _without_a_copy(directory)
    text, copied = read_text(directory) or "", content["config"] or ""
    if not copied.startswith(text):  # A launch that saved nothing may have changed the objective.
        _take_settings(content, Config.parse(text).values())

    brief = content["launches"] or [[newest.launch, True, 0]]
    last_steps = [*(first for _, _, first in brief[1:]), newest.step]
    content["launches"] = [
        {"number": number, "evaluates": evaluates, "first_step": first, "last_step": last}
        | {"started": newest.time, "updated": newest.time, "seconds": {"training": 0.0}}
        for (number, evaluates, first), last in zip(brief, last_steps, strict=True)
    ]
    status, reason = None, None
    if content["stop"]:
        status, reason = "stopped early", content["stop"]["reason"]
    elif content["train_steps"] and newest.step >= content["train_steps"]:
        status = "complete"
    known = {"format": newest.format, "has_committed": True, "last_rows": None}
    return content | known | {"status": status, "reason": reason}


def _without_a_copy(directory: str) -> dict[str, Any]:
    """Format 1 has none."""
    splits = [
        name
        for name in files.list_names(directory)
        if name != TRAIN_SPLIT
        if files.exists(metrics_path(directory, name))
        or events.paths_in(os.path.join(directory, name))
    ]
    unknown = dict.fromkeys(["train_steps", "objective", "retention", "stop", "config"])
    return unknown | {"eval_splits": splits, "launches": [], "earlier_objectives": []}


def _take_settings(content: dict[str, Any], settings: dict[str, Any]) -> None:
    if isinstance(steps := settings.get("Experiment.train_steps"), int | float):
        content["train_steps"] = content["train_steps"] or int(steps)
    metric = settings.get("Experiment.best_metric", DEFAULT_BEST_METRIC)
    try:
        now = Objective.checked(
            metric, settings.get("Experiment.best_mode"), content["eval_splits"]
        )
    except ConfigError:
        return  # Whatever loads this config will say what is wrong with it.
    before, content["objective"] = content["objective"], now and dataclasses.asdict(now)
    if before and before != content["objective"]:
        content["earlier_objectives"].append(before)
