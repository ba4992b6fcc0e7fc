"""Saves and restores the position of a user's tf.data pipeline.

A position holds examples: a shuffle's buffer, prefetched batches, a cache. So a checkpoint has only
an anchor, which says when the pipeline began. Without a position it is read again from there, as
is a pipeline that has changed, or whose position TensorFlow cannot save.
"""

import itertools
import logging
import math
import os
from collections.abc import Callable
from fractions import Fraction
from typing import TypeVar

import tensorflow as tf

from controller.checkpoints import positions
from controller.checkpoints.tensors import TensorReader
from controller.compat import graphs, tf_private
from controller.data import pipelines
from controller.engine import checksums
from controller.engine.inputs.recent_position import Position, RecentPosition
from controller.support import files, tf_errors
from controller.types import Batch

_log = logging.getLogger("epicycle")

_Seen = TypeVar("_Seen")

_CHIEF_BEGAN_KEY = "input/began_at"

_STATEFUL_PYTHON_OPS = {"PyFunc", "EagerPyFunc"}
PYTHON_OPS = _STATEFUL_PYTHON_OPS | {"PyFuncStateless"}
_UNSAVEABLE_OPS = graphs.STATEFUL_RANDOM_OPS | _STATEFUL_PYTHON_OPS
_VARIABLE_READS = {"ReadVariableOp", "ResourceGather"}
# Of these, only a shuffle carries anything from one epoch to the next.
_PLAIN_STAGES = {
    "Batch",
    "Cache",
    "Map",
    "Name",
    "Options",
    "PaddedBatch",
    "Prefetch",
    "Range",
    "Shuffle",
    "Skip",
    "Take",
    "Tensor",
    "TensorSlice",
    "Zip",
}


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

    def __init__(self, dataset: tf.data.Dataset, worker: int = 0, first_step: int = 0) -> None:
        prefix = f"input/worker_{worker}" if worker else "input"
        self._iterator_key = f"{prefix}/iterator"
        self._outline_key = f"{prefix}/outline"
        self._behind_key = f"{prefix}/batches_behind"
        self._began_key = f"{prefix}/began_at"
        self._checksum_key = f"{prefix}/last_checksum"

        self._first_step = first_step
        self._began_at = first_step
        self._epoch_length = _length_of_a_plain_epoch(dataset)
        self._dataset = pipelines.on_its_own_threads(pipelines.started_late(dataset.repeat()))
        self._ops = graphs.ops_in(*tf_private.functions_in(self._dataset))
        self.reads_variables = not self._ops.isdisjoint(_VARIABLE_READS)
        self.calls_python = not self._ops.isdisjoint(PYTHON_OPS)

        self._shuffles = pipelines.Shuffles(dataset)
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
        self._outline = tf.constant(tf_private.outline(dataset))

    def probe(self, look: Callable[[tf.data.Iterator], _Seen]) -> _Seen:
        """Lets `look` read from the start, and warns once if a restart would not be exact."""
        iterator = iter(self._dataset)
        seen = look(iterator)
        why_lost = self._why_evidently_unsaveable() or _why_unsaveable(iterator, exact=False)
        why_inexact = self._why_inexact(iterator, why_lost)
        self._left_iterators.append(iterator)
        del iterator
        self._shuffles.rewind()
        self._note_limits(why_lost, why_inexact)
        return seen

    def _why_evidently_unsaveable(self) -> str | None:
        """Returns why the position cannot be saved, if that is known without trying."""
        if "GeneratorDataset" in self._ops:
            return "from_generator"
        # Saving one that is being filled leaves a shard, which every later iterator trips over.
        paths = filter(None, tf_private.cache_files(self._dataset))
        if any(not files.exists(f"{path}.index") for path in paths):
            return "a cache file that is not yet filled"
        return None

    def _why_inexact(self, iterator: tf.data.Iterator, why_lost: str | None) -> str | None:
        """Returns why a restart may give other batches than an unbroken run, if it may."""
        unsaveable_ops = ", ".join(sorted(self._ops & _UNSAVEABLE_OPS))
        why = unsaveable_ops or why_lost or _why_unsaveable(iterator, exact=True)
        if self._dataset.options().deterministic is False:
            return "its options set deterministic = False"
        return why

    def _note_limits(self, why_lost: str | None, why_inexact: str | None) -> None:
        """Records what a restart loses, which is the position or only its draws, and warns."""
        self._can_reread = not (why_inexact or self.reads_variables)
        if why := why_lost or why_inexact:
            self.inexact = f"its pipeline has state that cannot be saved ({why})"
        if why_lost:
            self._give_up(why_lost)
        elif why_inexact:
            _log.warning(
                "The training pipeline has state that cannot be saved (%s). A restart keeps its "
                "position but not its random draws, so the weights may differ from an unbroken "
                "run's. To resume exactly, put Keras's random layers in the model, or use "
                "tf.random.stateless_* ops and no py_function, or a source and its map.",
                why_inexact,
            )
        elif tf_private.has_unseeded_shuffle(self._dataset):
            self._can_reread = False
            self.inexact = "its pipeline has a shuffle with no seed"
            _log.warning(
                "The training pipeline has a shuffle with no seed. After a restart its later "
                "epochs come in another order, so the weights will differ from an unbroken run's. "
                "To resume exactly, give it a seed, or call keras.utils.set_random_seed first."
            )

    def anchor(self, checksum_of_last: int) -> dict[str, tf.Tensor]:
        """Returns what a checkpoint holds of the position, given the last batch that was taken."""
        return self._identity() | {self._checksum_key: tf.constant(checksum_of_last, tf.int64)}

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
                position = tf_private.serialize_iterator(self.iterator, exact=False)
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

    def catch_up(self) -> None:
        """Moves to the restored step, from the newest saved position or else from the start."""
        if self._restored is None:
            return
        reader, step = self._restored
        self._restored = None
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
        return is_ours and self._iterator_key in position.dtypes

    def _take_up(self, position: TensorReader, steps_since: int) -> None:
        """Restores a position, and reads the batches that were taken after it."""
        try:
            tf_private.restore_iterator(self.iterator, position.read(self._iterator_key))
            self._shuffles.restore(map(position.read, self._shuffle_keys))
        except tf.errors.OpError as error:
            raise _Unfitting(tf_errors.cause(error)) from error
        self._read(steps_since + _read_number(position, self._behind_key, 0))

    def _read_from_start(self, count: int, reader: TensorReader | None) -> None:
        """Moves past the first `count` batches.

        It passes over whole epochs without reading them, if the last batch then comes out as the
        checkpoint recorded it. A pipeline that has changed or is inexact has no batch to match.
        """
        epochs = (count - 1) // self._epoch_length if self._epoch_length and count else 0
        to_match = None if self.inexact else reader
        if epochs and (to_match is None or self._checksum_key in to_match.dtypes):
            self._go_to_start(epochs)
            last = self._read(count - epochs * self._epoch_length)
            leaves = tf.nest.flatten(last, expand_composites=True)
            checksum = checksums.of_tensors(leaf for leaf in leaves if leaf is not None)
            if to_match is None or checksum == _read_number(to_match, self._checksum_key, 0):
                return
            self._go_to_start()
        self._read(count)

    def _go_to_start(self, epochs_passed: int = 0) -> None:
        """Replaces the iterator with one at the start of the epoch after `epochs_passed`."""
        self._left_iterators.append(self.iterator)
        self.iterator = None
        self._shuffles.restore(self._shuffles_at_start)
        self._shuffles.pass_epochs(epochs_passed)
        self.iterator = iter(self._dataset)

    def _read(self, count: int) -> Batch:
        """Returns the last of the next `count` batches."""
        if count:
            _log.info("Reading %s batches again, to find the pipeline's position.", f"{count:,}")
        batch = None
        for batch in itertools.islice(self.iterator, count):  # noqa: B007
            self.batches_reread += 1
        return batch

    def _save_shuffles(self) -> dict[str, tf.Tensor]:
        return dict(zip(self._shuffle_keys, self._shuffles.save(), strict=True))

    def _give_up(self, cause: str) -> None:
        self._is_saveable = False
        _log.warning(
            "The training pipeline's position cannot be saved (%s). A restart reads its batches "
            "again up to there, which can take long, and any random draws will differ. To resume "
            "exactly and at once, use a controller.data source, or take that stage out.",
            cause,
        )


def count_workers(reader: TensorReader) -> int:
    """Returns how many workers read the pipeline of a checkpoint."""
    keys = (key for key in reader.dtypes if key.startswith("input/worker_"))
    return 1 + len({key.split("/")[1] for key in keys} - {"worker_0"})


def _length_of_a_plain_epoch(dataset: tf.data.Dataset) -> int:
    """Returns the batches in an epoch, or 0 if epochs cannot be passed over without reading them.

    They can if the length is known, and each shuffle begins anew just once in an epoch.
    """
    kinds = [stage.kind for stage in tf_private.describe_stages(dataset)]  # From the last.
    shares_a_shuffle = kinds.count("Shuffle") != len(tf_private.shuffles_in(dataset))
    caches_a_shuffle = "Cache" in kinds and "Shuffle" in kinds[kinds.index("Cache") :]
    if shares_a_shuffle or caches_a_shuffle or not _PLAIN_STAGES.issuperset(kinds):
        return 0
    return max(int(dataset.cardinality()), 0)


def _read_number(reader: TensorReader, key: str, default: int) -> int:
    return int(reader.read(key)) if key in reader.dtypes else default


def _as_bytes(tensors: dict[str, tf.Tensor]) -> list[bytes]:
    return [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors.values()]


def _why_unsaveable(iterator: tf.data.Iterator, *, exact: bool) -> str | None:
    """Tries to save an iterator, and returns TensorFlow's reason if that fails."""
    try:
        tf_private.serialize_iterator(iterator, exact=exact)
    except tf.errors.OpError as error:
        return tf_errors.cause(error)
    return None
