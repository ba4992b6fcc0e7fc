"""Works out how a pipeline can be read again up to a step, without reading all before it."""

import logging
import time
from collections.abc import Iterator

import tensorflow as tf

from controller.compat import tf_data_private
from controller.fingerprints import graphs
from controller.types import Batch, ShouldStop

_log = logging.getLogger("epicycle")

_SECS_BETWEEN_REPORTS = 10


class Stopped(Exception):
    """A stop was requested while a pipeline was being read again."""


class EpochLength:
    """The batches in a pass over a pipeline. If nothing else tells, the first pass does.

    Args:
      learns: Whether to count the batches, which is worth it if no position can be saved.

    Attributes:
      repeated: The pipeline, repeated for ever.
    """

    def __init__(self, dataset: tf.data.Dataset, *, learns: bool) -> None:
        self._can_skip = _has_separate_epochs(dataset)
        length = int(dataset.cardinality())
        with tf.device("cpu:0"):
            self._length = tf.Variable(max(length, 0), dtype=tf.int64, trainable=False)
        if learns and length == tf.data.UNKNOWN_CARDINALITY:
            numbered = dataset.enumerate().repeat()
            self.repeated = numbered.scan(tf.constant(-1, tf.int64), self._note)
        else:
            self.repeated = dataset.repeat()

    @property
    def batches(self) -> int:
        """The length, or 0 if epochs cannot be passed over without reading them."""
        return int(self._length) if self._can_skip else 0

    def recall(self, length: int) -> None:
        """Takes the length that an earlier launch found, unless it is known."""
        if not self._length:
            self._length.assign(length)

    @tf.autograph.experimental.do_not_convert
    def _note(
        self, last_number: tf.Tensor, numbered: tuple[tf.Tensor, Batch]
    ) -> tuple[tf.Tensor, Batch]:
        number, batch = numbered
        has_ended = (number == 0) & (last_number >= 0)
        self._length.assign(tf.where(has_ended, last_number + 1, self._length))
        return number, batch


def shuffles_in_python(dataset: tf.data.Dataset) -> bool:
    """Returns whether its Python code shuffles, which may carry an order from pass to pass."""
    computations = (graphs.describe(each, {}) for each in tf_data_private.functions_in(dataset))
    readings = (reading for each in computations for reading in each.readings)
    return any("shuffle" in reading.called for reading in readings)


def each_batch(iterator: tf.data.Iterator, count: int, should_stop: ShouldStop) -> Iterator[Batch]:
    """Yields the next `count` batches, and says how far it has come.

    Raises:
      Stopped: If `should_stop` says so.
    """
    if count:
        _log.info("Reading %s batches again, to find the pipeline's position.", f"{count:,}")
    reported_at = time.monotonic()
    for number in range(count):
        if should_stop():
            raise Stopped
        if time.monotonic() - reported_at > _SECS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            _log.info("%s of %s batches have been read again.", f"{number:,}", f"{count:,}")
        yield iterator.get_next()


def _has_separate_epochs(dataset: tf.data.Dataset) -> bool:
    """Returns whether each stage that counts its passes begins anew just once in an epoch."""
    kinds = [stage.kind for stage in tf_data_private.describe_stages(dataset)]  # From the last.
    counting = [place for place, kind in enumerate(kinds) if kind in ("Shuffle", "Random")]
    shares_a_shuffle = kinds.count("Shuffle") != len(tf_data_private.shuffles_in(dataset))
    later_kinds = kinds[: max(counting, default=0)]
    return not (shares_a_shuffle or "Cache" in later_kinds or "Repeat" in later_kinds)
