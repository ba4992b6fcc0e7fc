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
from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from controller.checkpoints import frozen_weights, manifest, shared_files, tensors
from controller.checkpoints.manifest import Checkpoint, FrozenFile
from controller.errors import DamagedCheckpoint, RunError
from controller.support import files
from controller.support.layout import CHECKPOINT_MARKERS, Name
from controller.types import Json

_log = logging.getLogger("epicycle")

_CHECKPOINT_FILE = re.compile(
    r"ckpt-(0|[1-9][0-9]*)"
    r"(\.json|\.saving|\.uploading|\.deleting|_temp"
    r"|\.(index|data-[0-9]+-of-[0-9]+)(\.tempstate[0-9]+)?)"
)


class CheckpointStore:
    """Saves, finds and deletes the checkpoints of one directory.

    Its one writer holds the directory's lock, and calls `newest_intact` and `recover` first.

    Attributes:
      checkpoints: Those that are not known to be damaged, by step.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._state_file = os.path.join(directory, Name.LATEST_CHECKPOINT)
        checkpoints, self._problems = manifest.list_checkpoints(directory)
        self.checkpoints = {checkpoint.step: checkpoint for checkpoint in checkpoints}

    def newest_intact(
        self, *, had_checkpoints: bool = False, verified: Checkpoint | None = None
    ) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, or None if none was ever committed here.

        It changes no file. It raises a RunError if there have been checkpoints, but none is usable.

        Args:
          had_checkpoints: Whether the caller knows that there have been some.
          verified: A checkpoint whose bytes have been checked, and need not be read again.
        """
        newest = self._verify_from_newest(verified)
        for step, names in self._files_by_step().items():
            # An older stray is in nobody's way, and may be the user's own.
            is_newer = not newest or step > newest.step
            if is_newer and not any(map(_is_marker, names)):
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
        """Logs each damaged checkpoint. A reader leaves setting them aside to the next writer."""
        for step, problem in self._problems.items():
            _log.warning("Passing over ckpt-%d in %s: %s.", step, self.directory, problem)

    def recover(self) -> None:
        """Clears away what a crash left, and what `newest_intact` found damaged."""
        for step, names in self._files_by_step().items():
            if f"ckpt-{step}.json" in names and step not in self._problems:
                # In a bucket, a marker goes only after the manifest has come.
                self._remove([name for name in names if _is_marker(name)])
                self._remove([name for name in names if name.endswith("_temp")])
            elif f"ckpt-{step}.deleting" in names:
                self._remove(names)
            elif f"ckpt-{step}.uploading" in names and f"ckpt-{step}.json" not in names:
                self._remove(names)  # It was never committed, and moving it would be slow.
            elif f"ckpt-{step}.saving" in names:
                self._set_aside(step, names, "it was half written")
            elif step in self._problems:
                self._set_aside(step, names, self._problems[step])
        self._problems.clear()
        self._write_state_file()

    def save(
        self,
        step: int,
        write: Callable[[str], object],
        state: Json,
        launch: int = 0,
        *,
        surplus: Collection[int] = (),
        elsewhere: Sequence[Checkpoint] = (),
    ) -> Checkpoint:
        """Has `write` put a TensorFlow checkpoint at the prefix it is given, and commits that.

        Args:
          surplus: The steps that the caller will delete next. They count as no second copy of
            any frozen weights.
          elsewhere: The run's checkpoints in another store, whose frozen weights it may share.
        """
        prefix = manifest.prefix_of(self.directory, step)
        if step in self.checkpoints or files.exists(prefix + ".index"):
            raise RunError(f"{prefix} already exists, and a checkpoint is never replaced.")
        marker = prefix + ".saving"
        try:
            files.write(marker, b"")
            files.sync(self.directory)
            frozen = self._write_tensors(prefix, write, surplus, elsewhere)
            checkpoint = self._sync_and_describe(step, launch, frozen)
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
        """Deletes the checkpoints of these steps, each one's manifest first."""
        if not steps:
            return
        deleted = [self.checkpoints[step] for step in steps]
        shared_files.keep_two_copies(staying=self._all_but(steps), leaving=deleted)
        for step in steps:
            del self.checkpoints[step]
        self._write_state_file()
        for checkpoint in deleted:
            marker = f"ckpt-{checkpoint.step}.deleting"
            if files.exists(checkpoint.prefix + ".json"):  # The user may have been quicker.
                files.rename(checkpoint.prefix + ".json", self._path(marker))
            self._remove([*checkpoint.sizes, marker])

    def _verify_from_newest(self, verified: Checkpoint | None) -> Checkpoint | None:
        """Returns the newest checkpoint that is whole, and notes the damage to any newer ones."""
        for step in sorted(self.checkpoints, reverse=True):
            if step not in self.checkpoints:  # It shares a damaged file with a newer one.
                continue
            # This is a copy, so that the tensors read are not held for as long as the store is.
            checkpoint = dataclasses.replace(self.checkpoints[step], verified={})
            if verified and checkpoint == verified:
                return verified
            try:
                tensors.verify(checkpoint)
            except DamagedCheckpoint as damage:
                self._note_damage(checkpoint, damage.message)
            else:
                return checkpoint
        return None

    def _note_damage(self, damaged: Checkpoint, problem: str) -> None:
        """Stops using a damaged checkpoint, and any that share the damaged file with it."""
        self._problems[damaged.step] = problem
        del self.checkpoints[damaged.step]
        for other in shared_files.damaged_with(damaged, list(self.checkpoints.values())):
            self._problems[other.step] = (
                f"ckpt-{other.step} shares a damaged file with ckpt-{damaged.step}"
            )
            del self.checkpoints[other.step]

    def _write_tensors(
        self,
        prefix: str,
        write: Callable[[str], object],
        surplus: Collection[int],
        elsewhere: Sequence[Checkpoint],
    ) -> FrozenFile | None:
        """Writes a checkpoint's tensors, and returns its file of frozen weights if it has one."""
        if isinstance(write, frozen_weights.SharingWriter) and shared_files.can_link(prefix):
            earlier = [*elsewhere, *self._all_but(())]
            staying = [*elsewhere, *self._all_but(surplus)]
            return write.write_sharing(prefix, earlier=earlier, staying=staying)
        with files.writable_folder(self.directory) as folder:
            write(os.path.join(folder, os.path.basename(prefix)))
        return None

    def _all_but(self, steps: Collection[int]) -> list[Checkpoint]:
        """Returns the checkpoints of all other steps, oldest first."""
        return [self.checkpoints[step] for step in sorted(self.checkpoints.keys() - steps)]

    def _sync_and_describe(self, step: int, launch: int, frozen: FrozenFile | None) -> Checkpoint:
        """Flushes a step's new files to the disk, and returns what its manifest will say."""
        index = f"ckpt-{step}.index"
        shards = [f"ckpt-{step}.data-00000-of-00001"]
        if frozen:
            shards = [f"ckpt-{step}{ending}" for ending in frozen_weights.DATA_FILES]
        elif not files.exists(self._path(shards[0])):  # Listing is slow among many checkpoints.
            shards = [name for name in self._files_by_step()[step] if ".data-" in name]
        names = [index, *shards]
        for name in names:
            files.sync(self._path(name))
        sizes = {name: files.size(self._path(name)) for name in names}
        index_sha256 = manifest.sha256(files.read(self._path(index)))
        return Checkpoint(
            directory=self.directory,
            step=step,
            time=time.time(),
            launch=launch,
            sizes=sizes,
            index_sha256=index_sha256,
            frozen=frozen,
        )

    def _write_state_file(self) -> None:
        """Writes the file that `tf.train.latest_checkpoint` reads.

        The names in it are relative, so that the directory can move.
        """
        if self.checkpoints:
            steps = sorted(self.checkpoints)
            lines = [f'model_checkpoint_path: "ckpt-{steps[-1]}"\n']
            lines += [f'all_model_checkpoint_paths: "ckpt-{step}"\n' for step in steps]
            files.replace(self._state_file, "".join(lines).encode())

    def _set_aside(self, step: int, names: list[str], problem: str) -> None:
        """Moves a step's files into a new folder among the damaged checkpoints."""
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
        """Returns the names of each step's files, with its markers and temporary files."""
        by_step = collections.defaultdict(list)
        for name in files.list_names(self.directory):
            if match := _CHECKPOINT_FILE.fullmatch(name):
                by_step[int(match[1])].append(name)
        return by_step

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name)


def copy(checkpoint: Checkpoint, directory: str, state: Json) -> Checkpoint:
    """Copies a checkpoint to `directory`, checks every byte there, and commits it with `state`."""
    copied = dataclasses.replace(checkpoint, directory=directory, verified={})
    for name in checkpoint.sizes:
        source = os.path.join(checkpoint.directory, name)
        target = os.path.join(directory, name)
        files.copy(source, target)
        files.sync(target)
    tensors.verify(copied)
    files.replace(copied.prefix + ".json", copied.manifest(state))
    return copied


def _is_marker(name: str) -> bool:
    return name.endswith(CHECKPOINT_MARKERS)


def _markers_last(names: list[str]) -> list[str]:
    """Orders files so that a crash while they are cleared away leaves the rest with a marker."""
    return sorted(names, key=_is_marker)
