"""A directory of checkpoints that a crash at any moment leaves usable.

Saving creates `ckpt-N.saving`, writes and syncs the tensors, and renames that marker to
`ckpt-N.json`. Deleting renames the manifest to `ckpt-N.deleting` first. So whatever a crash leaves
behind has a marker, and is never confused with a checkpoint that has lost its manifest.
"""

import collections
import dataclasses
import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from controller.checkpoints import manifest, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.errors import DamagedCheckpoint, RunError
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")

_CHECKPOINT_FILE = re.compile(
    r"ckpt-(0|[1-9][0-9]*)"
    r"(\.json|\.saving|\.deleting|_temp|\.(index|data-[0-9]+-of-[0-9]+)(\.tempstate[0-9]+)?)"
)


class CheckpointStore:
    """Its one writer holds the directory's lock, and calls `newest_whole` and `recover` first."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._state_file = os.path.join(directory, Name.LATEST_CHECKPOINT)
        checkpoints, self._problems = manifest.list_checkpoints(directory)
        self.checkpoints = {checkpoint.step: checkpoint for checkpoint in checkpoints}

    def newest_whole(
        self, *, had_checkpoints: bool = False, verified: Checkpoint | None = None
    ) -> Checkpoint | None:
        """Reads, and changes nothing. None means that nothing was ever committed here."""
        newest = None
        for step in sorted(self.checkpoints, reverse=True):
            try:
                # A copy, so that what it reads is not held for as long as the store is.
                checkpoint = dataclasses.replace(self.checkpoints[step], verified={})
                if verified and checkpoint == verified:
                    checkpoint = verified
                else:
                    tensors.verify(checkpoint)
            except DamagedCheckpoint as damage:
                self._problems[step] = damage.message
                del self.checkpoints[step]
            else:
                newest = checkpoint
                break
        for step, names in self._files_by_step().items():
            # An older stray is in nobody's way, and may be the user's own.
            if (not newest or step > newest.step) and not _has_marker(names):
                self._problems.setdefault(step, f"ckpt-{step}.json is missing")
        if not newest and (self._problems or had_checkpoints or files.exists(self._state_file)):
            problems = [self._problems[step] for step in sorted(self._problems)][-5:]
            raise RunError(
                f"{self.directory} has held checkpoints, but none is usable: "
                f"{'; '.join(problems) or 'they are gone'}.\nNothing was changed. Restore one "
                "from a backup, or use another directory to start again from step 0."
            )
        return newest

    def warn_of_damage(self) -> None:
        """For readers, which leave the setting aside to the next writer."""
        for step, problem in self._problems.items():
            _log.warning("Passing over ckpt-%d in %s: %s.", step, self.directory, problem)

    def recover(self) -> None:
        """Clears away what a crash left, and what `newest_whole` found damaged."""
        for step, names in self._files_by_step().items():
            if f"ckpt-{step}.json" in names and step not in self._problems:
                # A rename that copies, as on an object store, can leave both names.
                self._remove([name for name in names if _has_marker([name])])
            elif f"ckpt-{step}.deleting" in names:
                self._remove(names)
            elif f"ckpt-{step}.saving" in names:
                self._set_aside(step, names, "it was half written")
            elif step in self._problems:
                self._set_aside(step, names, self._problems[step])
        self._problems.clear()
        self._write_state_file()

    def save(
        self, step: int, write: Callable[[str], object], state: Any, launch: int = 0
    ) -> Checkpoint:
        """Has `write` put a TensorFlow checkpoint at the prefix it is given, and commits that."""
        prefix = manifest.prefix_of(self.directory, step)
        if step in self.checkpoints or files.exists(prefix + ".index"):
            raise RunError(f"{prefix} already exists, and a checkpoint is never replaced.")
        marker = prefix + ".saving"
        try:
            files.write(marker, b"")
            files.sync(self.directory)
            write(prefix)
            checkpoint = self._sync_and_describe(step, launch)
            files.write(marker, checkpoint.manifest(state))
            files.sync(marker)
        except (OSError, tf.errors.OpError) as error:
            self._remove(self._files_by_step()[step])
            cause = error.message if isinstance(error, tf.errors.OpError) else error
            raise RunError(
                f"Could not write {prefix}: {cause}\nThe earlier checkpoints are whole."
            ) from error
        files.rename(marker, prefix + ".json")
        files.sync(self.directory)
        self.checkpoints[step] = checkpoint
        self._write_state_file()
        return checkpoint

    def delete(self, steps: Collection[int]) -> None:
        if not steps:
            return
        deleted = [self.checkpoints.pop(step) for step in steps]
        self._write_state_file()
        for checkpoint in deleted:
            marker = f"ckpt-{checkpoint.step}.deleting"
            if files.exists(checkpoint.prefix + ".json"):  # The user may have been quicker.
                files.rename(checkpoint.prefix + ".json", self._path(marker))
            self._remove([*checkpoint.sizes, marker])

    def _sync_and_describe(self, step: int, launch: int) -> Checkpoint:
        index = f"ckpt-{step}.index"
        names = [index, f"ckpt-{step}.data-00000-of-00001"]
        if not files.exists(self._path(names[1])):  # Listing is slow among many checkpoints.
            names = [index, *(name for name in self._files_by_step()[step] if ".data-" in name)]
        for name in names:
            files.sync(self._path(name))
        sizes = {name: files.size(self._path(name)) for name in names}
        digest = manifest.sha256(files.read(self._path(index)))
        return Checkpoint(self.directory, step, time.time(), launch, sizes, digest)

    def _write_state_file(self) -> None:
        """Serves `tf.train.latest_checkpoint`. Names are relative, so the directory can move."""
        if self.checkpoints:
            steps = sorted(self.checkpoints)
            lines = [f'model_checkpoint_path: "ckpt-{steps[-1]}"\n']
            lines += [f'all_model_checkpoint_paths: "ckpt-{step}"\n' for step in steps]
            files.replace(self._state_file, "".join(lines).encode())

    def _set_aside(self, step: int, names: list[str], problem: str) -> None:
        folders = (
            self._path(f"{Name.DAMAGED}/ckpt-{step}.{number}") for number in itertools.count(1)
        )
        folder = next(folder for folder in folders if not files.exists(folder))
        files.make_directory(folder)
        for name in _markers_last(names):
            files.rename(self._path(name), os.path.join(folder, name))
        _log.warning("Set ckpt-%d aside in %s: %s.", step, folder, problem)

    def _remove(self, names: list[str]) -> None:
        for name in _markers_last(names):
            files.remove(self._path(name))

    def _files_by_step(self) -> dict[int, list[str]]:
        by_step = collections.defaultdict(list)
        for name in files.list_names(self.directory):
            if match := _CHECKPOINT_FILE.fullmatch(name):
                by_step[int(match[1])].append(name)
        return by_step

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name)


def copy(checkpoint: Checkpoint, directory: str, state: Any) -> Checkpoint:
    """Commits it in another directory, with `state`, once every byte has been checked there."""
    copied = dataclasses.replace(checkpoint, directory=directory, verified={})
    for name in checkpoint.sizes:
        source, target = (os.path.join(each.directory, name) for each in (checkpoint, copied))
        with files.writing(target):
            tf.io.gfile.copy(source, target, overwrite=True)
        files.sync(target)
    tensors.verify(copied)
    files.replace(copied.prefix + ".json", copied.manifest(state))
    return copied


def _has_marker(names: list[str]) -> bool:
    return any(name.endswith((".saving", ".deleting")) for name in names)


def _markers_last(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: _has_marker([name]))
