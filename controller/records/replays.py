"""replays/: checkpoints that were rebuilt, each in a folder named for its step."""

import os

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import Journal
from controller.support import files
from controller.support.layout import Name


def folder(directory: str, step: int | str = "") -> str:
    return os.path.join(directory, Name.REPLAYS, str(step))


def standing(directory: str, record: Journal) -> dict[int, Checkpoint]:
    """By step. One stops counting once a later launch has resumed from before it."""
    names = filter(str.isdecimal, files.list_names(folder(directory)))
    found = (one for name in names for one in manifest.list_checkpoints(folder(directory, name))[0])
    kept = (each for each in found if record.still_stands(each.step, each.launch))
    return {each.step: each for each in sorted(kept, key=lambda each: each.step)}


def is_proven(checkpoint: Checkpoint) -> bool:
    """Whether it is known to hold the run's own bits."""
    return CheckpointState.of(checkpoint).is_proven


def require_step(directory: str, step: int) -> None:
    """That the run has a checkpoint of it, saved or rebuilt."""
    steps = manifest.committed_steps(directory)
    if step in steps or step in standing(directory, record := Journal.read(directory)):
        return
    shown = ", ".join(map(str, steps[-20:])) or "none"
    is_past = bool(record.launches) and step <= record.launches[-1].last_step
    remedy = f" Rebuild it with --mode=replay --checkpoint={step}." * is_past
    raise ConfigError(f"{directory} has no checkpoint at step {step}. It has {shown}.{remedy}")
