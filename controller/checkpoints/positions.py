"""The positions of a tf.data pipeline, which hold examples and so stay out of checkpoints.

They are in a folder that only the run's owner can read, and that goes when the run ends. The arrays
that a Keras callback has gathered are kept with them, and copies of its logs, since those may hold
examples too.
"""

import functools
import logging
import os
import stat
from collections.abc import Iterator, Mapping

import tensorflow as tf

from controller.checkpoints import manifest, tensors
from controller.checkpoints.store import CheckpointStore
from controller.errors import DamagedCheckpoint
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")

# Among a snapshot's tensors, this marks the keys of those that belong here.
PRIVATE = "private/"
_KEPT = 2  # The older one serves if the newest checkpoint is damaged.


def save(directory: str, step: int, position: Mapping[str, tf.Tensor]) -> None:
    """Saves a step's position, and drops old ones. Call it before that step is committed."""
    make_private_folder(directory)
    folder = _folder_of(directory, step)
    for old_step in _steps(directory)[:-_KEPT]:
        files.remove(_folder_of(directory, old_step))
    files.remove(folder)
    files.make_directory(folder)
    write = functools.partial(tensors.write_tensors, tensors=position)
    CheckpointStore(folder).save(step, write, state={})
    for name in files.list_names(folder):
        _restrict(os.path.join(folder, name), stat.S_IRUSR | stat.S_IWUSR)


def make_private_folder(directory: str) -> None:
    """Makes the folder that holds the positions, which only the run's owner can read."""
    root = os.path.join(directory, Name.POSITIONS)
    files.make_directory(root)
    _restrict(root, stat.S_IRWXU)


def up_to(directory: str, last_step: int) -> Iterator[tuple[int, tensors.TensorReader]]:
    """Yields each whole position with its step, from the newest."""
    for step in reversed(_steps(directory)):
        folder = _folder_of(directory, step)
        if step > last_step or step not in manifest.committed_steps(folder):
            continue
        try:
            position = manifest.read_checkpoint(folder, step)
            tensors.verify(position)
        except DamagedCheckpoint as damage:
            _log.warning("Passing over the position in %s: %s.", folder, damage.message)
        else:
            yield step, tensors.TensorReader.of(position)


def read_one(directory: str, step: int, key: str) -> tf.Tensor | None:
    """Returns one tensor that was saved at `step`, or None. It reads no pipeline's buffers."""
    folder = _folder_of(directory, step)
    if step not in _steps(directory) or step not in manifest.committed_steps(folder):
        return None
    try:
        reader = tensors.TensorReader.of(manifest.read_checkpoint(folder, step))
        return reader.read(key) if key in reader.shapes else None
    except (DamagedCheckpoint, tf.errors.OpError) as damage:
        _log.warning("Passing over the position in %s: %s.", folder, damage.message)
        return None


def remove_after(directory: str, last_step: int) -> None:
    """Removes the positions of later steps, which a crash has left without a checkpoint."""
    for step in _steps(directory):
        if step > last_step:
            files.remove(_folder_of(directory, step))


def remove_all(directory: str) -> None:
    files.remove(os.path.join(directory, Name.POSITIONS))


def _folder_of(directory: str, step: int) -> str:
    return os.path.join(directory, Name.POSITIONS, str(step))


def _steps(directory: str) -> list[int]:
    root = os.path.join(directory, Name.POSITIONS)
    if files.is_local(root) and not os.access(root, os.R_OK):  # It is missing, or another user's.
        return []
    return sorted(int(name) for name in files.list_names(root) if name.isdecimal())


def _restrict(path: str, mode: int) -> None:
    if files.is_local(path):
        with files.writing(path):
            os.chmod(path, mode)
