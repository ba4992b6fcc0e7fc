"""The checkpoint store, for loops that have no Task and no Controller."""

import os

import numpy as np
import tensorflow as tf

from controller.checkpoints import nests, tensors
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import ConfigError
from controller.support import checks, files, locks
from controller.types import Json, Nest


def save_checkpoint(
    root_dir: str | os.PathLike[str], state: Nest, step: int, keep: int | None = 1
) -> str:
    """Commits `state` as `ckpt-<step>`, then prunes. Returns the checkpoint's prefix.

    Args:
      root_dir: Where the checkpoints are. Created if need be.
      state: Any nest of dicts, lists, tuples, arrays and scalars.
      step: Greater than that of every whole checkpoint there.
      keep: How many of the newest checkpoints remain. None keeps all.
    """
    directory = files.checkpoint_directory(root_dir)
    step = checks.integer("step", np.asarray(step).tolist(), minimum=0)  # It may be a tensor.
    keep = checks.optional_integer("keep", keep, hint="None keeps all.")
    named_tensors = {"step": tf.constant(step, tf.int64)}

    def put(path: str, tensor: tf.Tensor) -> str:
        while path in named_tensors:  # Keys such as 1 and "1" read alike.
            path += "'"
        named_tensors[path] = tensor
        return path

    nest = nests.encode(state, "state", put)
    with locks.training_lock(directory):
        store = CheckpointStore(directory)
        newest = store.newest_intact()
        if newest:
            _read_nest(newest)  # This refuses a Controller's run, which must never be pruned.
            if step <= newest.step:
                raise ConfigError(
                    f"Cannot save step {step}: {newest.prefix} is already committed. "
                    "Resume from load_latest_checkpoint, or use another directory."
                )
        store.recover()
        saved = store.save(
            step,
            write=lambda prefix: tensors.write_tensors(prefix, named_tensors),
            state={"nest": nest},
        )
        if keep:
            store.delete(sorted(store.checkpoints)[:-keep])
    return saved.prefix


def load_latest_checkpoint(root_dir: str | os.PathLike[str]) -> tuple[Nest, int] | None:
    """Returns `(state, step)` from the newest whole checkpoint, or None if none was ever saved."""
    store = CheckpointStore(files.checkpoint_directory(root_dir))
    newest = store.newest_intact()
    if newest is None:
        return None
    store.warn_of_damage()
    reader = tensors.TensorReader.of(newest)
    state = nests.decode(_read_nest(newest), get=lambda key, _dtype: reader.read(key))
    return state, newest.step


def _read_nest(checkpoint: Checkpoint) -> Json:
    state = checkpoint.read_state()
    if "nest" not in state:
        raise ConfigError(
            f"{checkpoint.prefix} belongs to a Controller's run. Use another directory."
        )
    return state["nest"]
