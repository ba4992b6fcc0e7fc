"""The interface through which every loop gets its batches, whatever kind of input gives them."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.data import source as sources
from controller.data.source import Source
from controller.engine import checksums
from controller.engine.inputs import blocks, read_errors
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.blocks import Block
from controller.engine.inputs.input_wait import InputWait
from controller.errors import ConfigError
from controller.types import Batch, BatchSpec


class Gathered(NamedTuple):
    """Consecutive batches that are at hand in memory."""

    length: tf.Tensor
    batch_at: Callable[[tf.Tensor], Batch]


class Reader:
    """Gives a split's batches, to the training loop and the evaluation loop alike.

    A loop calls `read`, `gather` or `read_block` while it is traced. It passes the position that
    it wants, and any tf.data iterator that the reader has. A reader uses whichever it needs.

    Attributes:
      spec: Describes every batch.
      sample: The first batch.
      batch_size: The usual number of examples in a batch, on this worker.
      is_in_memory: Whether a read takes no time to speak of. Any other read may hang.
      gives_blocks: Whether `read_block` can be used, so that XLA takes many batches in a call.
    """

    spec: BatchSpec
    sample: Batch
    batch_size: int
    is_in_memory = False
    gives_blocks = False

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        """Returns the batch that follows `position` batches, which must be the next one."""
        assert iterator is not None
        return next(iterator)

    def gather(self, position: tf.Tensor, at_most: tf.Tensor) -> Gathered:
        """Returns one batch or more from `position` on. The reader must be in memory."""
        return Gathered(at_most, lambda index: self.read(None, position + index))

    def read_block(
        self,
        iterator: tf.data.Iterator | None,
        position: tf.Tensor,
        count: tf.Tensor,
        is_halted: tf.Variable | bool,
    ) -> Block:
        """Stacks up to `count` batches, and pads them to `block_size`."""
        return blocks.read(iterator, self.sample, count, self.block_size, is_halted)

    @functools.cached_property
    def block_size(self) -> int:
        """The most batches in a block."""
        return blocks.read_size(self.sample)


class TrainingReader(Reader):
    """A reader that never ends, and whose position a checkpoint holds.

    Attributes:
      iterator: It is an argument of the traced loop, so that a restart can replace it.
      wait: Times the loop's waits for this reader, and lets a stop leave one that hangs.
      can_seek: Whether the batches depend on the step alone, so that it can go back.
      may_read_ahead: Whether a batch is the same if it is read before the last step has ended.
      calls_python: Whether reading runs Python code.
      inexact: What a restart would lose, if anything.
    """

    iterator: tf.data.Iterator | None = None
    can_seek = False
    may_read_ahead = True
    calls_python = True
    inexact: str | None = None

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.wait = InputWait()

    def seek(self, step: int) -> None:
        """Moves the reader so that its next batch is the one after `step`, if it `can_seek`."""

    def pauses_after(self, step: tf.Tensor | int) -> tf.Tensor | bool:
        """Returns whether an inner loop must end with `step`, whose batch has just been read.

        So it is where data of unknown length turns out to end. It may be traced. A reader that
        ever pauses is not in memory, and gives no blocks.
        """
        return False

    def save_position(self, step: int) -> dict[str, tf.Tensor]:
        """Returns the tensors that `restore_position` needs. One that `can_seek` needs none."""
        return {}

    def restore_position(self, saved: TensorReader, step: int, batch_size: int) -> None:
        """Moves to `step` of a run that had batches of `batch_size`."""
        self.seek(step)

    def catch_up(self) -> None:
        """Does the slow part of `restore_position`, which only a launch that trains on needs."""

    def count_batches_reread(self) -> int:
        """Returns how far `catch_up` has come. Any thread may ask."""
        return 0

    def remember(self, batch: Batch) -> Batch:
        """Returns a step's batch. A reader that cannot go back keeps it for `suspects`."""
        return batch

    def suspects(self, step: int) -> Iterator[Suspect]:
        """Yields the batches that a loop which failed at about `step` may have failed on.

        Raises an error that names the example, if one of them cannot be read.
        """
        return iter(())

    def name_unreadable(self, step: int) -> None:
        """Raises an error that names a bad example which was being read ahead of `step`."""

    def close(self) -> None:
        """Stops any reading ahead."""
        if self.iterator is not None:
            self.wait.let_go(self._drop_iterator)

    def _drop_iterator(self) -> None:
        self.iterator = None


class PassReader(Reader, abc.ABC):
    """A reader of one pass over a split, which can be begun again. It has at least one batch.

    Attributes:
      num_batches: None if only reading it would tell.
      source: The source that it reads, if it reads one.
      is_shuffled: Whether the examples come in a shuffled order.
      has_cache_file: Whether it fills a file, which only one worker may do.
    """

    num_batches: int | None = None
    source: Source | None = None
    is_endless = False
    is_shuffled = False
    has_cache_file = False

    def __init__(self, split: str, batch_size: int) -> None:
        self.split = split
        self.batch_size = batch_size

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]:
        """Yields the batches eagerly."""

    def start(self) -> tf.data.Iterator:
        """Returns a new iterator for a traced loop, if it `gives_blocks` and is not in memory."""
        raise NotImplementedError

    def close(self, iterator: tf.data.Iterator) -> None:
        """Releases an iterator from `start`, although a traceback may still hold it."""

    def share(self, index: int, count: int, limit: int | None) -> Iterator[tuple[Batch, int]]:
        """Yields worker `index`'s batch of every `count`, or None, and a checksum of them all.

        The checksum shows whether all workers see the same batches. It is 0 where they must.
        """
        batches = itertools.islice(self, limit)
        while row := list(itertools.islice(batches, count)):
            own = row[index] if index < len(row) else None
            yield own, _checksum(row) if count > 1 else 0

    @functools.cached_property
    def sample(self) -> Batch:
        return next(iter(self))

    @functools.cached_property
    def source_digest(self) -> str:
        """A digest of a sample of a source's examples. Other inputs all have the same one."""
        return "pipeline" if self.source is None else sources.digest(self.source)

    def suspect(self, number: int, batch: Batch = None) -> Suspect:
        """Returns batch `number` with its name, to find the example that a step fails on."""
        return Suspect(batch, f"batch {number} of the {self.split!r} split")


def first_batch(iterator: tf.data.Iterator, split: str) -> Batch:
    """Reads an iterator's first batch, and refuses one that has none."""
    with read_errors.explained(split):
        batch = next(iterator, None)
    if batch is None:
        raise ConfigError(
            f"The {split!r} data set is empty. Check its path and filters, and that "
            "drop_remainder does not drop its only batch."
        )
    return batch


def _checksum(batches: list[Batch]) -> int:
    leaves = tf.nest.flatten(batches, expand_composites=True)
    return checksums.of_tensors(leaf for leaf in leaves if leaf is not None)
