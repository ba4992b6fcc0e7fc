"""Writes, reads and verifies named tensors in TensorFlow's own checkpoint files."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from controller.checkpoints import manifest
from controller.errors import ConfigError, DamagedCheckpoint
from controller.support import files

# Other errors, such as a denied permission or an unreachable store, say nothing about the files.
_SIGNS_OF_DAMAGE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.NotFoundError)
# Each read opens the checkpoint again, so tensors are read together, up to this size.
_BYTES_AT_ONCE = 64 << 20
_PROBLEMS_SHOWN = 5


def write_tensors(prefix: str, tensors: Mapping[str, tf.Tensor]) -> None:
    """Writes the tensors, each under its key, as a TensorFlow checkpoint at `prefix`."""
    with tf.device("cpu:0"):
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )


def merge(parts: Sequence[str], prefix: str) -> None:
    """Joins checkpoints into one at `prefix`. It renames their data files, and copies nothing."""
    with tf.device("cpu:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )


class TensorReader:
    """Reads a checkpoint's tensors by key, and loads them into variables.

    Attributes:
      dtypes, shapes: Those of every tensor in the checkpoint, by key.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        reader = tf.compat.v1.train.NewCheckpointReader(manifest.readable_prefix(prefix))
        self.dtypes: dict[str, tf.DType] = reader.get_variable_to_dtype_map()
        self.shapes: dict[str, list[int]] = reader.get_variable_to_shape_map()
        self._stored_as: dict[str, str] = {}  # It has the key in the file of each renamed tensor.
        self._at_hand: Mapping[str, tf.Tensor] = {}

    @classmethod
    def of(cls, checkpoint: manifest.Checkpoint) -> "TensorReader":
        """Returns a reader that reuses any tensors which `verify` has read already."""
        reader = cls(checkpoint.prefix)
        reader._at_hand = checkpoint.verified
        return reader

    def rename(self, new_keys: Mapping[str, str]) -> None:
        """Makes each of these stored tensors go by its new key from now on."""
        self.dtypes = {new_keys.get(key, key): dtype for key, dtype in self.dtypes.items()}
        self.shapes = {new_keys.get(key, key): shape for key, shape in self.shapes.items()}
        self._stored_as |= {new: old for old, new in new_keys.items()}

    def read(self, key: str) -> tf.Tensor:
        return dict(self.read_many([key]))[key]

    def read_many(self, keys: Iterable[str]) -> Iterator[tuple[str, tf.Tensor]]:
        """Yields each key with its tensor, not always in the order given."""
        group = []
        group_bytes = 0
        for key in keys:
            stored_as = self._stored_as.get(key, key)
            if stored_as in self._at_hand:
                yield key, self._at_hand[stored_as]
                continue
            group.append(key)
            group_bytes += math.prod(self.shapes[key]) * self.dtypes[key].size
            if group_bytes >= _BYTES_AT_ONCE:
                yield from self._restore(group)
                group = []
                group_bytes = 0
        if group:
            yield from self._restore(group)

    def _restore(self, keys: list[str]) -> Iterator[tuple[str, tf.Tensor]]:
        with tf.device("cpu:0"):
            tensors = tf.raw_ops.RestoreV2(
                prefix=manifest.readable_prefix(self.prefix),
                tensor_names=[self._stored_as.get(key, key) for key in keys],
                shape_and_slices=[""] * len(keys),
                dtypes=[self.dtypes[key] for key in keys],
            )
        return zip(keys, tensors, strict=True)

    def misfit(self, key: str, variable: tf.Variable) -> str | None:
        """Returns why `key` cannot be loaded into `variable`, or None if it can."""
        if key not in self.shapes:
            return f"{key} is not in the checkpoint"
        if not variable.shape.is_compatible_with(self.shapes[key]):
            saved = tuple(self.shapes[key])
            return f"{key} has shape {variable.shape}, but {saved} in the checkpoint"
        if variable.dtype != self.dtypes[key]:
            return f"{key} is {variable.dtype.name}, but {self.dtypes[key].name} in the checkpoint"
        return None

    def load(
        self,
        variables: Mapping[str, tf.Variable],
        *,
        all_of: tuple[str, ...] = (),
        except_for: Collection[str] = (),
        remedy: str,
    ) -> None:
        """Assigns all of `variables`, or raises a ConfigError and assigns none.

        Args:
          all_of: Prefixes of keys. Every tensor under one of them must have a variable.
          except_for: Keys under those prefixes that may go unused.
          remedy: The last line of the error, which says what the user can do.
        """
        misfits = (self.misfit(key, variable) for key, variable in variables.items())
        problems = [misfit for misfit in misfits if misfit]
        problems += [
            f"{key} is in the checkpoint, but no longer exists"
            for key in sorted(self.shapes)
            if key.startswith(all_of) and key not in variables and key not in except_for
        ]
        if problems:
            lines = [f"{self.prefix} does not fit:", *problems[:_PROBLEMS_SHOWN]]
            if len(problems) > _PROBLEMS_SHOWN:
                lines.append(f"and {len(problems) - _PROBLEMS_SHOWN} more")
            raise ConfigError("\n  ".join(lines) + f"\n{remedy}")
        for key, tensor in self.read_many(variables):
            variables[key].assign(tensor)


def verify(checkpoint: manifest.Checkpoint) -> None:
    """Raises DamagedCheckpoint unless every byte is as it was committed."""
    checkpoint.require_sizes()
    # The index goes first: it holds the checksums of the data, and a bad one can crash the reader.
    index = files.read(manifest.readable_prefix(checkpoint.prefix) + ".index")
    if manifest.sha256(index) != checkpoint.index_sha256:
        raise DamagedCheckpoint(f"ckpt-{checkpoint.step}.index fails its checksum")
    try:
        reader = TensorReader(checkpoint.prefix)
        is_small = sum(checkpoint.sizes.values()) <= _BYTES_AT_ONCE
        # Reading a tensor is what checks it, so all are read, even where none is kept.
        kept = {key: tensor for key, tensor in reader.read_many(reader.dtypes) if is_small}
    except _SIGNS_OF_DAMAGE as error:
        raise DamagedCheckpoint(f"the data of ckpt-{checkpoint.step} fails its checksum") from error
    checkpoint.verified.update(kept)
