"""Saves and restores the position of a user's tf.data pipeline.

A position holds examples: a shuffle's buffer, prefetched batches, a cache. So a checkpoint has only
an anchor, which says when the pipeline began. Without a position it is read again from there.
"""

import itertools
import logging
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.checkpoints import positions
from controller.checkpoints.tensors import TensorReader
from controller.compat import graphs, tf_private
from controller.data import pipelines
from controller.engine import checksums
from controller.engine.inputs.recent_position import RecentPosition
from controller.support import files, tf_errors

_log = logging.getLogger("epicycle")

_PYTHON_OPS = {"PyFunc", "EagerPyFunc"}
_UNSAVEABLE_OPS = graphs.STATEFUL_RANDOM_OPS | _PYTHON_OPS
# Of these, only a shuffle carries anything from one epoch to the next.
_PLAIN_STAGES = {
    *("Range", "Tensor", "TensorSlice", "Zip", "Map", "Batch", "PaddedBatch", "Shuffle"),
    *("Skip", "Take", "Cache", "Prefetch", "Options", "Name"),
}


class _Unfitting(Exception):
    """A saved position is that of another pipeline."""


class DatasetPosition:
    """Repeats a dataset. Its position is that of its iterator, and of each of its shuffles."""

    def __init__(self, dataset: tf.data.Dataset, worker: int = 0, first_step: int = 0) -> None:
        prefix = f"input/worker_{worker}" if worker else "input"
        self._iterator_key, self._outline_key = f"{prefix}/iterator", f"{prefix}/outline"
        self._behind_key = f"{prefix}/batches_behind"
        self._began_key, self._checksum_key = f"{prefix}/began_at", f"{prefix}/last_checksum"
        self._began_at, self._epoch = first_step, _length_of_a_plain_epoch(dataset)
        self._restored: tuple[TensorReader, int] | None = None  # Until `catch_up`.
        self._dataset = pipelines.on_its_own_threads(pipelines.started_late(dataset.repeat()))
        self._ops = graphs.ops_in(*tf_private.functions_in(self._dataset))
        self.reads_variables = not self._ops.isdisjoint(("ReadVariableOp", "ResourceGather"))
        self.calls_python = not self._ops.isdisjoint({*_PYTHON_OPS, "PyFuncStateless"})
        self._shuffles = pipelines.Shuffles(dataset)
        self._shuffle_keys = [f"{prefix}/shuffles/{n}" for n in range(len(self._shuffles))]
        self._shuffles_at_start = self._shuffles.save()  # Making an iterator moves them on.
        self.iterator = iter(self._dataset)
        self._shuffles.mark()
        self._left = pipelines.place_for_left_iterators(dataset)
        self._is_saveable, self.batches_reread = True, 0
        self.recent, self._can_reread = RecentPosition(), False
        self.inexact: str | None = None
        # TensorFlow accepts the position of a different pipeline, and fails some steps later.
        self._outline = tf.constant(tf_private.outline(dataset))

    def probe(self, look: Callable[[tf.data.Iterator], Any]) -> Any:
        """Lets `look` read from the start, and warns once if a restart would not be exact."""
        probe = iter(self._dataset)
        seen = look(probe)
        ops = self._ops
        lost = self._evidently_unsaveable(ops) or _why_unsaveable(probe, exact=False)
        inexact = ", ".join(sorted(ops & _UNSAVEABLE_OPS))
        inexact = inexact or lost or _why_unsaveable(probe, exact=True) or ""
        if self._dataset.options().deterministic is False:
            inexact = "its options set deterministic = False"
        self._left.append(probe)
        del probe
        self._shuffles.rewind()
        self._can_reread = not (inexact or self.reads_variables)
        if lost or inexact:
            self.inexact = f"its pipeline has state that cannot be saved ({lost or inexact})"
        if lost:
            self._give_up(lost)
        elif inexact:
            _log.warning(
                "The training pipeline has state that cannot be saved (%s). A restart keeps its "
                "position but not its random draws, so the weights may differ from an unbroken "
                "run's. To resume exactly, put Keras's random layers in the model, or use "
                "tf.random.stateless_* ops and no py_function, or a source and its map.",
                inexact,
            )
        elif tf_private.has_unseeded_shuffle(self._dataset):
            self._can_reread, self.inexact = False, "its pipeline has a shuffle with no seed"
            _log.warning(
                "The training pipeline has a shuffle with no seed. After a restart its later "
                "epochs come in another order, so the weights will differ from an unbroken run's. "
                "To resume exactly, give it a seed, or call keras.utils.set_random_seed first."
            )
        return seen

    def anchor(self, checksum_of_last: int) -> dict[str, tf.Tensor]:
        """Returns what a checkpoint holds of the position, given the last batch that was taken."""
        if not self._is_saveable:
            return {}
        return self._identity() | {self._checksum_key: tf.constant(checksum_of_last, tf.int64)}

    def save_for(self, step: int) -> dict[str, tf.Tensor]:
        if self._restored:
            return {}
        position, behind = (
            self.recent.for_step(step, self.save) if self._can_reread else (self.save(), 0)
        )
        return position | ({self._behind_key: tf.constant(behind, tf.int64)} if behind else {})

    def save(self) -> dict[str, tf.Tensor]:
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
        if not self._is_saveable:
            self.start_afresh(step)
        elif self._has_same_outline(reader):
            self._began_at = self._number(reader, self._began_key, self._began_at)
            self._restored = reader, step
        else:
            _log.warning("The checkpoint has no position for this pipeline, so it starts afresh.")
            self.start_afresh(step)

    def start_afresh(self, step: int) -> None:
        self._began_at, self._restored = step, None
        self.recent.start_at(step)

    def catch_up(self) -> None:
        if self._restored is None:
            return
        (reader, step), self._restored = self._restored, None
        # A checkpoint of format 1 or 2 holds its position itself.
        saved = itertools.chain(
            [(step, reader)], positions.up_to(os.path.dirname(reader.prefix), step)
        )
        saved_at, position = next((each for each in saved if self._can_take(each[1])), (0, None))
        try:
            if position is None:
                self._read_from_start(step - self._began_at, reader)
            else:
                self._take_up(position, step - saved_at)
        except _Unfitting as error:
            _log.warning("The training pipeline has changed, and starts afresh: %s", error)
            self._go_to_start()
            self._began_at = step
        self.recent.start_at(step)

    def _identity(self) -> dict[str, tf.Tensor]:
        began_at = tf.constant(self._began_at, tf.int64)
        return {self._outline_key: self._outline, self._began_key: began_at}

    def _has_same_outline(self, reader: TensorReader) -> bool:
        key = self._outline_key
        return key in reader.dtypes and bool(reader.read(key) == self._outline)

    def _can_take(self, position: TensorReader) -> bool:
        began_at = self._number(position, self._began_key, self._began_at)
        is_ours = began_at == self._began_at and self._has_same_outline(position)
        return is_ours and self._iterator_key in position.dtypes

    def _take_up(self, position: TensorReader, steps_since: int) -> None:
        try:
            tf_private.restore_iterator(self.iterator, position.read(self._iterator_key))
            self._shuffles.restore(map(position.read, self._shuffle_keys))
        except tf.errors.OpError as error:
            raise _Unfitting(tf_errors.cause(error)) from error
        self._read(steps_since + self._number(position, self._behind_key, 0))

    def _read_from_start(self, count: int, reader: TensorReader) -> None:
        """Passes over whole epochs without reading them, if the last batch then comes out right."""
        epochs = (count - 1) // self._epoch if self._epoch and count else 0
        if epochs and (self.inexact or self._checksum_key in reader.dtypes):
            self._go_to_start(epochs)
            last = self._read(count - epochs * self._epoch)
            leaves = tf.nest.flatten(last, expand_composites=True)
            checksum = checksums.of_tensors(each for each in leaves if each is not None)
            if self.inexact or checksum == self._number(reader, self._checksum_key, 0):
                return
            self._go_to_start()
        self._read(count)

    def _go_to_start(self, epochs_passed: int = 0) -> None:
        self._left.append(self.iterator)
        self.iterator = None
        self._shuffles.restore(self._shuffles_at_start)
        self._shuffles.pass_epochs(epochs_passed)
        self.iterator = iter(self._dataset)

    def _read(self, count: int) -> Any:
        """Returns the last of the next `count` batches."""
        if count:
            _log.info("Reading %s batches again, to find the pipeline's position.", f"{count:,}")
        batch = None
        for batch in itertools.islice(self.iterator, count):  # noqa: B007
            self.batches_reread += 1
        return batch

    @staticmethod
    def _number(reader: TensorReader, key: str, default: int) -> int:
        return int(reader.read(key)) if key in reader.dtypes else default

    def close(self) -> None:
        self.iterator = None
        self._left.clear()
        self._shuffles.rewind()

    def _evidently_unsaveable(self, ops: set[str]) -> str | None:
        if "GeneratorDataset" in ops:
            return "from_generator"
        # Saving one that is being filled leaves a shard, which every later iterator trips over.
        paths = filter(None, tf_private.cache_files(self._dataset))
        if any(not files.exists(f"{path}.index") for path in paths):
            return "a cache file that is not yet filled"
        return None

    def _save_shuffles(self) -> dict[str, tf.Tensor]:
        return dict(zip(self._shuffle_keys, self._shuffles.save(), strict=True))

    def _give_up(self, cause: str) -> None:
        self._is_saveable = False
        _log.warning(
            "The training pipeline's position cannot be saved (%s). After a restart it starts "
            "from its beginning, so the weights will differ from an unbroken run's. To resume "
            "exactly, use a controller.data source, or take that stage out of the pipeline.",
            cause,
        )


def _length_of_a_plain_epoch(dataset: tf.data.Dataset) -> int:
    """Returns 0 unless the length is known, and each shuffle begins anew just once in an epoch."""
    kinds = [each.kind for each in tf_private.describe_stages(dataset)]  # From the last.
    is_shared = kinds.count("Shuffle") != len(tf_private.shuffles_in(dataset))
    caches_a_shuffle = "Cache" in kinds and "Shuffle" in kinds[kinds.index("Cache") :]
    if is_shared or caches_a_shuffle or not _PLAIN_STAGES.issuperset(kinds):
        return 0
    return max(int(dataset.cardinality()), 0)


def _as_bytes(tensors: dict[str, tf.Tensor]) -> list[bytes]:
    return [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors.values()]


def _why_unsaveable(iterator: tf.data.Iterator, *, exact: bool) -> str | None:
    try:
        tf_private.serialize_iterator(iterator, exact=exact)
    except tf.errors.OpError as error:
        return tf_errors.cause(error)
    return None
