"""Saves and restores the position of a user's tf.data pipeline."""

import logging
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat import graphs, tf_private
from controller.data import pipelines
from controller.engine.recent_position import RecentPosition
from controller.support import files

_log = logging.getLogger("epicycle")

_PYTHON_OPS = {"PyFunc", "EagerPyFunc"}
_UNSAVEABLE_OPS = graphs.STATEFUL_RANDOM_OPS | _PYTHON_OPS


class DatasetPosition:
    """Repeats a dataset. Its position is that of its iterator, and of each of its shuffles."""

    def __init__(self, dataset: tf.data.Dataset, worker: int = 0) -> None:
        prefix = f"input/worker_{worker}" if worker else "input"
        self._iterator_key, self._outline_key = f"{prefix}/iterator", f"{prefix}/outline"
        self._behind_key = f"{prefix}/batches_behind"
        self._dataset = pipelines.on_its_own_threads(pipelines.started_late(dataset.repeat()))
        self._ops = graphs.ops_in(*tf_private.functions_in(self._dataset))
        self.reads_variables = not self._ops.isdisjoint(("ReadVariableOp", "ResourceGather"))
        self.calls_python = not self._ops.isdisjoint({*_PYTHON_OPS, "PyFuncStateless"})
        self._shuffles = pipelines.Shuffles(dataset)
        self._shuffle_keys = [f"{prefix}/shuffles/{n}" for n in range(len(self._shuffles))]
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

    def save_for(self, step: int) -> dict[str, tf.Tensor]:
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
                    return {self._iterator_key: position, self._outline_key: self._outline, **after}
        except tf.errors.UnimplementedError as error:  # In a part that the probe did not reach.
            self._give_up(_cause(error))
        return {}

    def save_as_behind(self, earlier: TensorReader | None, batches: int) -> dict[str, tf.Tensor]:
        """For a pipeline that does not answer: an earlier position, and the batches since."""
        keys = [self._iterator_key, self._behind_key, *self._shuffle_keys]
        position = (
            dict(earlier.read_many(key for key in keys if key in earlier.dtypes)) if earlier else {}
        )
        behind = position.get(self._behind_key, 0) + tf.constant(batches, tf.int64)
        position |= {self._outline_key: self._outline, self._behind_key: behind}
        return position if self._is_saveable else {}

    def restore(self, reader: TensorReader) -> bool:
        """Returns False if the pipeline starts afresh."""
        if not self._is_saveable:
            return False
        if (
            self._outline_key not in reader.dtypes
            or reader.read(self._outline_key) != self._outline
        ):
            _log.warning("The checkpoint has no position for this pipeline, so it starts afresh.")
            return False
        try:
            if self._iterator_key in reader.dtypes:
                tf_private.restore_iterator(self.iterator, reader.read(self._iterator_key))
                self._shuffles.restore(map(reader.read, self._shuffle_keys))
        except tf.errors.OpError as error:
            _log.warning("The training pipeline has changed, and starts afresh: %s", _cause(error))
            self.iterator = iter(self._dataset)
            return False
        if self._behind_key in reader.dtypes:
            behind = int(reader.read(self._behind_key))
            _log.info(
                "Reading %s batches again, from the pipeline's saved position.", f"{behind:,}"
            )
            for _ in range(behind):
                next(self.iterator)
                self.batches_reread += 1
        return True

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


def _as_bytes(tensors: dict[str, tf.Tensor]) -> list[bytes]:
    return [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors.values()]


def _why_unsaveable(iterator: tf.data.Iterator, *, exact: bool) -> str | None:
    try:
        tf_private.serialize_iterator(iterator, exact=exact)
    except tf.errors.OpError as error:
        return _cause(error)
    return None


def _cause(error: tf.errors.OpError) -> str:
    """The message without TensorFlow's framing of it."""
    return error.message.rpartition("}} ")[2].partition(" [Op:")[0].strip(" .\n")
