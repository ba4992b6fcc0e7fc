"""fits/beginnings/: a checkpoint of the model as each call was handed it, for a replay to start at.

A Task's first weights follow from its seed, but a script's could have come from anywhere.
"""

import os

from controller.checkpoints import manifest, store
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.keras_fit import call_records
from controller.records.checkpoint_state import CheckpointState
from controller.runners.base import Snapshot
from controller.support import files
from controller.support.layout import Name


def listed(directory: str) -> list[Checkpoint]:
    """Returns the beginnings of a run's calls, in order."""
    checkpoints, _ = manifest.list_checkpoints(_folder(directory))
    return checkpoints


def save(directory: str, step: int, snapshot: Snapshot) -> Checkpoint:
    """Saves the beginning of a call. The caller holds the run's lock."""
    beginnings = _cleared_from(step, directory)
    endings = call_records.store_of_endings(directory).checkpoints.values()
    of_the_run, _ = manifest.list_checkpoints(directory)
    state = CheckpointState(trainer=snapshot.state)
    return beginnings.save(
        step,
        snapshot.write,
        state.as_json(),
        surplus=list(beginnings.checkpoints),  # So they may all share one file of frozen weights.
        elsewhere=[*endings, *of_the_run],
    )


def copy(checkpoint: Checkpoint, directory: str, state: CheckpointState) -> None:
    """Keeps another run's checkpoint as the beginning of a fork."""
    beginnings = _cleared_from(checkpoint.step, directory)
    store.copy(checkpoint, beginnings.directory, CheckpointState(trainer=state.trainer).as_json())


def _cleared_from(step: int, directory: str) -> CheckpointStore:
    """Returns the store, without the beginning of any call that left no checkpoint after `step`."""
    files.make_directory(_folder(directory))
    beginnings = CheckpointStore(_folder(directory))
    beginnings.recover()
    beginnings.delete([saved for saved in beginnings.checkpoints if saved >= step])
    return beginnings


def _folder(directory: str) -> str:
    return os.path.join(directory, Name.FITS, "beginnings")
