"""Keeps checkpoints that share a data file from all depending on one copy of it.

Checkpoints share their file of frozen weights through hard links. Which of them do is read from
the file system each time, so the answer holds after a restart and in a copy of the run.
"""

import os
from collections.abc import Iterator, Sequence

import google_crc32c

from controller.checkpoints.manifest import Checkpoint
from controller.support import files

_CHUNK_BYTES = 1 << 20


def frozen_path(checkpoint: Checkpoint) -> str:
    """Returns the path of the file that holds a checkpoint's frozen weights."""
    assert checkpoint.frozen
    return os.path.join(checkpoint.directory, checkpoint.frozen.name)


def are_linked(first: Checkpoint, second: Checkpoint) -> bool:
    """Returns whether two checkpoints have their frozen weights in the same file on the disk."""
    if not (first.frozen and second.frozen):
        return False
    return files.is_same_file(frozen_path(first), frozen_path(second))


def can_link(prefix: str) -> bool:
    """Returns whether there are hard links where the checkpoint at `prefix` is being saved."""
    if not files.is_local(prefix):
        return False
    with files.scratch_directory(prefix + "_temp") as scratch:
        trial = os.path.join(scratch, "trial")
        files.write(trial, b"")
        return files.link(trial, trial + ".link")


def checksum(path: str) -> int:
    """Returns the CRC-32C of a file."""
    crc = 0
    with files.reading(path), files.open_for_reading(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = google_crc32c.extend(crc, chunk)
    return crc


def is_intact(checkpoint: Checkpoint) -> bool:
    """Returns whether a checkpoint's file of frozen weights is as it was written."""
    assert checkpoint.frozen
    path = frozen_path(checkpoint)
    return files.exists(path) and checksum(path) == checkpoint.frozen.crc32c


def damaged_with(damaged: Checkpoint, others: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Returns those of `others` that a checkpoint's damage reaches, through a file they share."""
    linked = [other for other in others if are_linked(damaged, other)]
    return linked if linked and not is_intact(damaged) else []


def link_sources(
    earlier: Sequence[Checkpoint], staying: Sequence[Checkpoint]
) -> Iterator[Checkpoint]:
    """Yields the checkpoints that a new one may share a file with, one for each file, newest first.

    The file of the newest checkpoint that stays is left out. So whatever is pruned after the save,
    the last two checkpoints are independent of each other.

    Args:
      earlier: The checkpoints that exist, oldest first.
      staying: Those of them that will outlast the pruning after this save.
    """
    passed = list(staying[-1:])
    for checkpoint in reversed(earlier):
        if not checkpoint.frozen or not files.exists(frozen_path(checkpoint)):
            continue
        if not any(are_linked(checkpoint, other) for other in passed):
            passed.append(checkpoint)
            yield checkpoint


def keep_two_copies(staying: Sequence[Checkpoint], leaving: Sequence[Checkpoint]) -> None:
    """Gives the newest checkpoint a file of its own, if all that stay would otherwise share one.

    That can happen when a late score makes a checkpoint surplus between two saves.
    """
    if len(staying) < 2:
        return
    *older, newest = staying
    if not all(are_linked(newest, other) for other in older):
        return
    source = newest
    if not is_intact(newest):
        # The last good copy may be about to go. Equal indexes hold equal checksums of each tensor.
        twins = (other for other in leaving if _have_same_index(other, newest))
        source = next(filter(is_intact, twins), newest)
    with files.scratch_directory(newest.prefix + "_temp") as scratch:
        draft = os.path.join(scratch, "frozen")
        files.copy(frozen_path(source), draft)
        files.sync(draft)
        files.rename(draft, frozen_path(newest))
    files.sync(newest.directory)


def _have_same_index(first: Checkpoint, second: Checkpoint) -> bool:
    return bool(first.frozen and second.frozen and first.frozen.index == second.frozen.index)
