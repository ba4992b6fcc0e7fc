"""Saves and restores the position of a user's tf.data pipeline.

A position holds examples: a shuffle's buffer, prefetched batches, a cache. So a checkpoint has only
an anchor, which says when the pipeline began. Without a position it is read again from there, as
is a pipeline that has changed, or whose position TensorFlow cannot save.
"""

import logging
import math
import os
from collections.abc import Callable
from fractions import Fraction

import tensorflow as tf

from controller.checkpoints import positions
from controller.checkpoints.tensors import TensorReader
from controller.compat import graphs, tf_data_private
from controller.data import pipelines
from controller.engine import checksums
from controller.engine.inputs import rereading
from controller.engine.inputs.recent_position import Position, RecentPosition
from controller.exact import captured
from controller.support import files, tf_errors
from controller.types import Batch, ShouldStop

_log = logging.getLogger("epicycle")

_CHIEF_BEGAN_KEY = "input/began_at"

PYTHON_OPS = {"PyFunc", "EagerPyFunc", "PyFuncStateless"}
_VARIABLE_READS = {"ReadVariableOp", "ResourceGather"}
_OTHER_EXAMPLES = "gives other examples when it is read again"
_OTHER_SEEDS = (
    "shuffles with other seeds than in the last launch (to fix them, call "
    "keras.utils.set_random_seed before making it)"
)


class _Unfitting(Exception):
    """A saved position is that of another pipeline."""


class DatasetPosition:
    """Repeats a dataset, and saves and restores the state of its iterator and of its shuffles.

    Call `probe` first. A restart then calls `restore`, and `catch_up` if it goes on to train.

    Attributes:
      iterator: It gives the training batches. `catch_up` may replace it.
      inexact: What a restart would lose, if anything. `probe` finds that out.
      batches_reread: How many batches `catch_up` has read so far.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        worker: int = 0,
        first_step: int = 0,
        *,
        may_be_unordered: bool = False,
    ) -> None:
        prefix = f"input/worker_{worker}" if worker else "input"
        self._iterator_key = f"{prefix}/iterator"
        self._outline_key = f"{prefix}/outline"
        self._behind_key = f"{prefix}/batches_behind"
        self._began_key = f"{prefix}/began_at"
        self._checksum_key = f"{prefix}/last_checksum"
        self._length_key = f"{prefix}/epoch_length"
        self._seeds_key = f"{prefix}/checksum_of_seeds"

        self._may_be_unordered = may_be_unordered
        self._should_stop: ShouldStop = bool
        self._first_step = first_step
        self._began_at = first_step
        self._ops = graphs.ops_in(*tf_data_private.functions_in(dataset))
        self._why_never_saveable = _why_never_saveable(dataset)
        self._epoch = rereading.EpochLength(dataset, learns=bool(self._why_never_saveable))
        self._dataset = pipelines.on_its_own_threads(pipelines.started_late(self._epoch.repeated))
        self.reads_variables = not self._ops.isdisjoint(_VARIABLE_READS)
        self.calls_python = not self._ops.isdisjoint(PYTHON_OPS)
        self._shuffles_in_python = self.calls_python and rereading.shuffles_in_python(dataset)

        self._shuffles = pipelines.Shuffles(dataset)
        seeds = map(tf_data_private.seeds_of, tf_data_private.shuffles_in(dataset))
        self._checksum_of_seeds = checksums.of_tensors([tf.constant(list(seeds), tf.int64)])
        self._shuffle_keys = [f"{prefix}/shuffles/{n}" for n in range(len(self._shuffles))]
        self._shuffles_at_start = self._shuffles.save()  # Making an iterator moves them on.
        self.iterator = iter(self._dataset)
        self._shuffles.mark()
        self._left_iterators = pipelines.queue_for_unfinished_iterators(dataset)

        self.inexact: str | None = None
        self.batches_reread = 0
        self.recent = RecentPosition()
        self._is_saveable = True
        self._can_reread = False  # Whether reading it again gives the same batches.
        # Until `catch_up`, the checkpoint and its step. That of another pipeline is left out.
        self._restored: tuple[TensorReader | None, int] | None = None
        # TensorFlow accepts the position of a different pipeline, and fails some steps later.
        self._outline = tf.constant(tf_data_private.outline(dataset))

    def probe(self, look: Callable[[tf.data.Iterator], Batch]) -> Batch:
        """Lets `look` read the first batch, and warns once if a restart would not be exact."""
        iterator = iter(self._dataset)
        first = look(iterator)
        why_lost = self._why_evidently_unsaveable() or _why_unsaveable(iterator)
        self._left_iterators.append(iterator)
        del iterator
        self._shuffles.rewind()
        if why_lost:
            self._give_up(why_lost)
        if why := self._why_inexact(first):
            self._note_inexact(why)
        self._can_reread = not (self.inexact or self.reads_variables or self.calls_python)
        return first

    def _why_evidently_unsaveable(self) -> str | None:
        """Returns why the position cannot be saved, if that is known without trying."""
        if self._why_never_saveable:
            return self._why_never_saveable
        # Saving one that is being filled leaves a shard, which every later iterator trips over.
        paths = filter(None, tf_data_private.cache_files(self._dataset))
        if any(not files.exists(f"{path}.index") for path in paths):
            return "its cache file is not yet filled"
        return None

    def _why_inexact(self, first: Batch) -> str | None:
        """Returns why a restart may give other batches than an unbroken run, if it may."""
        if random_ops := sorted(self._ops & graphs.STATEFUL_RANDOM_OPS):
            return f"draws with {', '.join(random_ops)}, whose state cannot be saved"
        if tf_data_private.has_unseeded_shuffle(self._dataset):
            return "takes a part of a shuffle with no seed"
        if captured.hides_unknown_draws(self._dataset):
            return "has an inner data set that keeps cached draws or one order with no seed"
        if self._may_be_unordered:
            return "may be unordered, as Sampler.deterministic = False allows"
        is_opaque = self.calls_python or tf_data_private.hides_stages(self._dataset)
        can_compare = is_opaque and not self._shuffles_in_python
        if can_compare and not self._begins_alike_again(first):
            return _OTHER_EXAMPLES
        return None

    def _begins_alike_again(self, first: Batch) -> bool:
        """Returns whether the first batch comes out the same each time that it is read."""
        second = _checksum_of(self._read_first_again())
        if second == _checksum_of(first):
            return True
        # A random generator that Python code makes in its first pass is seeded only in later ones.
        return self.calls_python and second == _checksum_of(self._read_first_again())

    def _read_first_again(self) -> Batch:
        iterator = iter(self._dataset)
        batch = next(iterator, None)
        self._left_iterators.append(iterator)  # Dropped now, it could cut a cache short.
        del iterator
        self._shuffles.rewind()
        return batch

    def _note_inexact(self, why: str) -> None:
        self.inexact = f"its pipeline {why}"
        _log.warning(
            "The training pipeline %s, so after a restart the weights may differ from an unbroken "
            "run's.",
            why,
        )

    def anchor(self, checksum_of_last: int) -> dict[str, tf.Tensor]:
        """Returns what a checkpoint holds of the position, given the last batch that was taken."""
        return self._identity() | {
            self._checksum_key: tf.constant(checksum_of_last, tf.int64),
            self._seeds_key: tf.constant(self._checksum_of_seeds, tf.int64),
            self._length_key: tf.constant(self._epoch.batches, tf.int64),
        }

    def save_for(self, step: int) -> Position:
        """Returns the position for a checkpoint of `step`, which may be some batches behind it."""
        if self._restored:
            return {}
        if not self._can_reread:
            return self.save()
        position, behind = self.recent.for_step(step, self.save)
        if not behind:
            return dict(position)
        return position | {self._behind_key: tf.constant(behind, tf.int64)}

    def save(self) -> Position:
        """Returns the position as it is now, or nothing if it cannot be saved."""
        try:
            while self._is_saveable and self.iterator is not None:
                before = self._save_shuffles()
                position = tf_data_private.serialize_iterator(self.iterator)
                after = self._save_shuffles()
                # A prefetch may cross into the next epoch meanwhile. It stops once it is full.
                if _as_bytes(before) == _as_bytes(after):
                    return {self._iterator_key: position, **self._identity(), **after}
        except tf.errors.UnimplementedError as error:  # In a part that the probe did not reach.
            self._give_up(tf_errors.cause(error))
        return {}

    def restore(self, reader: TensorReader, step: int) -> None:
        """Takes the checkpoint of `step`, to which `catch_up` then moves."""
        if self._has_same_outline(reader):
            self._began_at = _read_number(reader, self._began_key, self._began_at)
            self._epoch.recall(_read_number(reader, self._length_key, 0))
            self._restored = reader, step
        else:
            self.take_over(reader, step)

    def take_over(self, reader: TensorReader, step: int, ratio: Fraction = Fraction(1)) -> None:
        """Has `catch_up` pass over as many examples as the checkpoint's other pipeline gave.

        Args:
          ratio: The examples in a step of that pipeline, over those in a step of this one.
        """
        if step == self._first_step:  # The caller begins an epoch here.
            self.start_afresh(step)
            return
        _log.info("The checkpoint has no position for this pipeline, so it skips as many examples.")
        taken = step - _read_number(reader, _CHIEF_BEGAN_KEY, self._first_step)
        self._began_at = step - math.floor(taken * ratio)
        self._restored = None, step

    def start_afresh(self, step: int) -> None:
        """Notes that the pipeline's first batch is for the step after `step`."""
        self._began_at = step
        self._restored = None
        self.recent.start_at(step)

    def catch_up(self, should_stop: ShouldStop = bool) -> None:
        """Moves to the restored step. After a stop it has not moved, and can be called again."""
        if self._restored is None:
            return
        self._should_stop = should_stop
        try:
            self._move_to(*self._restored)
        except rereading.Stopped:
            self._go_to_start()
        else:
            self._restored = None
        finally:
            # In a cycle, the iterator could be freed on one of its own threads, which would hang.
            self._should_stop = bool

    def _move_to(self, reader: TensorReader | None, step: int) -> None:
        """Moves to a step, from the newest saved position or else from the start."""
        if reader and step > self._first_step and not self.inexact:
            self._check_seeds(reader)
        newest = self._find_position(reader, step) if reader and self._is_saveable else None
        try:
            if newest is None:
                self._read_from_start(step - self._began_at, reader)
            else:
                saved_at, position = newest
                self._take_up(position, steps_since=step - saved_at)
        except _Unfitting as error:
            _log.info("The training pipeline has changed, so it is read from its start: %s", error)
            self._go_to_start()
            self._read_from_start(step - self._began_at, None)
        self.recent.start_at(step)

    def _check_seeds(self, reader: TensorReader) -> None:
        """Warns if the script has drawn other seeds, as Keras's loaders do when given none."""
        saved = _read_number(reader, self._seeds_key, self._checksum_of_seeds)
        if saved != self._checksum_of_seeds:
            self._note_inexact(_OTHER_SEEDS)

    def close(self) -> None:
        """Drops its iterators, and rewinds the shuffles for whatever reads the dataset next."""
        self.iterator = None
        self._left_iterators.clear()
        self._shuffles.rewind()

    def _find_position(self, reader: TensorReader, step: int) -> tuple[int, TensorReader] | None:
        """Returns the step and the tensors of this pipeline's newest position up to `step`."""
        if self._can_take(reader):  # A checkpoint of format 1 or 2 holds its position itself.
            return step, reader
        for saved_at, position in positions.up_to(os.path.dirname(reader.prefix), step):
            if self._can_take(position):
                return saved_at, position
        return None

    def _identity(self) -> dict[str, tf.Tensor]:
        """Returns the tensors that say which pipeline this is, and when it began."""
        began_at = tf.constant(self._began_at, tf.int64)
        return {self._outline_key: self._outline, self._began_key: began_at}

    def _has_same_outline(self, reader: TensorReader) -> bool:
        key = self._outline_key
        return key in reader.dtypes and bool(reader.read(key) == self._outline)

    def _can_take(self, position: TensorReader) -> bool:
        began_at = _read_number(position, self._began_key, self._began_at)
        is_ours = began_at == self._began_at and self._has_same_outline(position)
        return is_ours and position.dtypes.keys() >= {self._iterator_key, *self._shuffle_keys}

    def _take_up(self, position: TensorReader, steps_since: int) -> None:
        """Restores a position, and reads the batches that were taken after it."""
        try:
            tf_data_private.restore_iterator(self.iterator, position.read(self._iterator_key))
            self._shuffles.restore(map(position.read, self._shuffle_keys))
        except tf.errors.OpError as error:
            raise _Unfitting(tf_errors.cause(error)) from error
        self._read(steps_since + _read_number(position, self._behind_key, 0))

    def _read_from_start(self, count: int, reader: TensorReader | None) -> None:
        """Moves past the first `count` batches.

        It passes over whole epochs without reading them, if the last batch then comes out as the
        checkpoint recorded it. A pipeline that has changed or is inexact has no batch to match.
        """
        length = self._epoch.batches
        epochs = (count - 1) // length if length and count else 0
        to_match = None if self.inexact else reader
        if epochs and (to_match is None or self._checksum_key in to_match.dtypes):
            self._go_to_start(epochs)
            if self._is_last_batch(self._read(count - epochs * length), to_match):
                return
            self._go_to_start()
        last = self._read(count)
        if count and self.calls_python and not self._is_last_batch(last, to_match):
            self._note_inexact(_OTHER_EXAMPLES)

    def _is_last_batch(self, batch: Batch, reader: TensorReader | None) -> bool:
        """Returns whether it is the batch before the checkpoint, for all that is known."""
        if reader is None or self._checksum_key not in reader.dtypes:
            return True
        return _checksum_of(batch) == _read_number(reader, self._checksum_key, 0)

    def _go_to_start(self, epochs_passed: int = 0) -> None:
        """Replaces the iterator with one at the start of the epoch after `epochs_passed`."""
        self._left_iterators.append(self.iterator)
        self.iterator = None
        self._shuffles.restore(self._shuffles_at_start)
        if self._shuffles_in_python:  # Each epoch's shuffle may begin from the last one's order.
            for _ in range(epochs_passed):
                next(iter(self._dataset))
        else:
            self._shuffles.pass_epochs(epochs_passed)
        self.iterator = iter(self._dataset)

    def _read(self, count: int) -> Batch:
        """Returns the last of the next `count` batches."""
        batch = None
        for batch in rereading.each_batch(self.iterator, count, self._should_stop):  # noqa: B007
            self.batches_reread += 1
        return batch

    def _save_shuffles(self) -> dict[str, tf.Tensor]:
        return dict(zip(self._shuffle_keys, self._shuffles.save(), strict=True))

    def _give_up(self, cause: str) -> None:
        self._is_saveable = False
        _log.info(
            "The training pipeline's position cannot be saved, since %s. A restart reads its "
            "batches again up to there.",
            cause,
        )


def count_workers(reader: TensorReader) -> int:
    """Returns how many workers read the pipeline of a checkpoint."""
    keys = (key for key in reader.dtypes if key.startswith("input/worker_"))
    return 1 + len({key.split("/")[1] for key in keys} - {"worker_0"})


def _checksum_of(batch: Batch) -> int:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return checksums.of_tensors(leaf for leaf in leaves if leaf is not None)


def _read_number(reader: TensorReader, key: str, default: int) -> int:
    return int(reader.read(key)) if key in reader.dtypes else default


def _as_bytes(tensors: dict[str, tf.Tensor]) -> list[bytes]:
    return [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors.values()]


def _why_never_saveable(dataset: tf.data.Dataset) -> str | None:
    """Returns which of a pipeline's stages rules out saving its position, if any does."""
    if "GeneratorDataset" in graphs.ops_in(*tf_data_private.functions_in(dataset)):
        return "it comes from a generator"
    if tf_data_private.mixes_until_all_end(dataset):
        return "it samples from data sets that end"
    return None


def _why_unsaveable(iterator: tf.data.Iterator) -> str | None:
    """Tries to save an iterator, and returns TensorFlow's reason if that fails."""
    try:
        tf_data_private.serialize_iterator(iterator)
    except tf.errors.OpError as error:
        return tf_errors.cause(error)
    return None
