"""replays/: checkpoints that were rebuilt, each in a folder named for its step."""

import os

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import Journal
from controller.support import files
from controller.support.layout import Name

_MAX_STEPS_SHOWN = 20


def folder(directory: str, step: int | str = "") -> str:
    """Returns the folder of one step's replay, or with no step that of them all."""
    return os.path.join(directory, Name.REPLAYS, str(step)).rstrip("/")


def standing(directory: str, record: Journal) -> dict[int, Checkpoint]:
    """Returns the replays by step, but for those that a later launch has resumed from before."""
    found = []
    for name in filter(str.isdecimal, files.list_names(folder(directory))):
        checkpoints, _ = manifest.list_checkpoints(folder(directory, name))
        found += checkpoints
    found.sort(key=lambda replay: replay.step)
    return {
        replay.step: replay for replay in found if record.still_stands(replay.step, replay.launch)
    }


def is_proven(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is known to hold the run's own bits."""
    return CheckpointState.of(checkpoint).is_proven


def require_step(directory: str, step: int) -> None:
    """Raises unless the run has a checkpoint of this step, saved or rebuilt."""
    steps = manifest.committed_steps(directory)
    if step in steps:
        return
    record = Journal.read(directory)
    if step in standing(directory, record):
        return
    shown = ", ".join(map(str, steps[-_MAX_STEPS_SHOWN:])) or "none"
    message = f"{directory} has no checkpoint at step {step}. It has {shown}."
    if record.launches and step <= record.launches[-1].last_step:
        message += (
            f" Rebuild it with --mode=replay --checkpoint={step}, or with run.replay({step})."
        )
    raise ConfigError(message)
