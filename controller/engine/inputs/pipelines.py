"""Reads a user's `tf.data.Dataset`."""

import contextlib
import itertools
import logging
import weakref
from collections.abc import Iterator
from fractions import Fraction

import tensorflow as tf

from controller.checkpoints.positions import PRIVATE
from controller.checkpoints.tensors import TensorReader
from controller.cluster.workers import Workers
from controller.compat import graphs, tf_data_private
from controller.data import pipelines
from controller.data.sampling import Sampler
from controller.engine import checksums
from controller.engine.inputs import blocks, read_errors
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.base import Input
from controller.engine.inputs.blocks import Block
from controller.engine.inputs.dataset_position import PYTHON_OPS, DatasetPosition, count_workers
from controller.engine.inputs.reader import PassReader, TrainingReader, first_batch
from controller.exact import stages
from controller.fingerprints import inputs as fingerprints
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.support.abandoning import AbandonableCaller, Abandoned
from controller.task import InputContext
from controller.types import Batch

_log = logging.getLogger("epicycle")

_SEED_KEY = "input/seed"
# After these stages, endless input is still endless.
_PASSING_ALL = ("Batch", "Filter", "Map", "Options", "PaddedBatch", "Prefetch", "Shuffle")


class PipelineInput(Input):
    """A `tf.data.Dataset` of batches.

    Args:
      is_dealt: Whether every worker reads the same batches, and takes its share of them.
    """

    def __init__(self, dataset: tf.data.Dataset, *, is_dealt: bool = False) -> None:
        self._dataset = dataset
        self._is_dealt = is_dealt

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        sampler.require_default("build_inputs returns a tf.data.Dataset, not a source")
        seed = (context.seed, first_step, 0 if self._is_dealt else context.shard_index)
        dataset = stages.made_exact(
            self._dataset, seed=seed, keeps_order=sampler.deterministic, is_for_training=True
        )
        position = DatasetPosition(
            dataset, context.shard_index, first_step, may_be_unordered=not sampler.deterministic
        )
        return _PipelineTrainingReader(dataset, context, position)

    def one_pass(self, split: str, batch_size: int) -> PassReader:
        # Its draws are the same whatever the experiment's seed, so that runs compare.
        dataset = stages.made_exact(self._dataset, seed="evaluation", is_afresh=True)
        return PipelinePassReader(split, dataset, batch_size)

    def fingerprint(self, split: str) -> fingerprints.Examples:
        return fingerprints.of_pipeline(self._dataset, is_for_training=split == TRAIN_SPLIT)

    def count_batches(self, batch_size: int) -> int:
        return int(self._dataset.cardinality())

    @property
    def calls_python(self) -> bool:
        return bool(graphs.ops_in(*tf_data_private.functions_in(self._dataset)) & PYTHON_OPS)

    def shard_for_worker(self, workers: Workers) -> Input:
        if workers.is_chief:
            _log.info(
                "The training pipeline does not shard itself, so its batches are dealt out to the "
                "workers. Each reads them all. To save that work, shard it by context.shard_index."
            )
        # It is repeated first, so that no worker comes to the next epoch before the others.
        share = self._dataset.repeat().shard(workers.count, workers.index)
        return PipelineInput(share, is_dealt=True)


class _PipelineTrainingReader(TrainingReader):
    """A restart takes up the pipeline's saved position, or reads up to there again."""

    def __init__(
        self, dataset: tf.data.Dataset, context: InputContext, position: DatasetPosition
    ) -> None:
        super().__init__(context.batch_size)
        self._position = position
        self._num_workers = context.num_shards
        # Without a shuffle or a draw, the seed has no bearing on the position.
        self._seed = context.seed if tf_data_private.epoch_counters_in(dataset) else None
        self.spec = dataset.element_spec
        self.may_read_ahead = not self._position.reads_variables  # A step may change them.
        self.gives_blocks = self.may_read_ahead
        self.calls_python = self._position.calls_python
        self.sample = self._position.probe(lambda iterator: first_batch(iterator, TRAIN_SPLIT))
        self.iterator = self._position.iterator
        self.inexact = self._position.inexact
        # A pipeline cannot go back to a batch that a step failed on, so the last one is kept.
        leaves = tf.nest.flatten(self.sample, expand_composites=True)
        self._last = [None if leaf is None else _variable_of_any_shape(leaf) for leaf in leaves]

    def remember(self, batch: Batch) -> Batch:
        pairs = zip(self._last, tf.nest.flatten(batch, expand_composites=True), strict=True)
        kept = [last.assign(leaf, read_value=False) for last, leaf in pairs if last is not None]
        with tf.control_dependencies(kept):
            return tf.nest.map_structure(
                lambda leaf: None if leaf is None else tf.identity(leaf),
                batch,
                expand_composites=True,
            )

    def suspects(self, step: int) -> Iterator[Suspect]:
        leaves = [None if leaf is None else leaf.read_value() for leaf in self._last]
        # A sparse tensor would insist on the first batch's size, and its spec does not.
        structure = tf.nest.map_structure(
            lambda leaf, spec: spec if isinstance(leaf, tf.SparseTensor) else leaf,
            self.sample,
            self.spec,
        )
        batch = tf.nest.pack_sequence_as(structure, leaves, expand_composites=True)
        yield Suspect(batch, f"the training batch at about step {max(step, 1)}")

    def save_position(self, step: int) -> dict[str, tf.Tensor]:
        last_batch = (last.read_value() for last in self._last if last is not None)
        anchor = self._position.anchor(checksums.of_tensors(last_batch))
        if self._seed is not None:
            anchor[_SEED_KEY] = tf.constant(self._seed, tf.int64)
        if not self.wait.was_abandoned:
            with contextlib.suppress(Abandoned):  # A restart then reads on from an earlier one.
                position = self.wait.ask_pipeline(lambda: self._position.save_for(step))
                return anchor | {PRIVATE + key: value for key, value in position.items()}
        return anchor

    def restore_position(self, saved: TensorReader, step: int, batch_size: int) -> None:
        num_workers = count_workers(saved)
        if self._has_another_seed(saved):
            # The saved position would go on in the old order, which the new seed cannot repeat.
            _log.info("The seed has changed, so the training pipeline starts afresh.")
            self._position.start_afresh(step)
        elif (batch_size, num_workers) != (self.batch_size, self._num_workers):
            ratio = Fraction(batch_size * num_workers, self.batch_size * self._num_workers)
            self._position.take_over(saved, step, ratio)
        else:
            self._position.restore(saved, step)

    def _has_another_seed(self, saved: TensorReader) -> bool:
        if self._seed is None or _SEED_KEY not in saved.dtypes:
            return False
        return int(saved.read(_SEED_KEY)) != self._seed

    def catch_up(self) -> None:
        with read_errors.explained(TRAIN_SPLIT):
            self._position.catch_up(lambda: self.wait.is_stop_requested)
        self.iterator = self._position.iterator
        self.inexact = self._position.inexact

    def count_batches_reread(self) -> int:
        return self._position.batches_reread

    def _drop_iterator(self) -> None:
        self.iterator = None
        self._position.close()


class PipelinePassReader(PassReader):
    """Each pass has the same order, so that a score does not depend on the passes before it."""

    gives_blocks = True

    def __init__(self, split: str, dataset: tf.data.Dataset, batch_size: int) -> None:
        super().__init__(split, batch_size)
        self._dataset = pipelines.on_its_own_threads(dataset)
        self.spec = self._dataset.element_spec
        self._shuffles = pipelines.Shuffles(dataset)
        self.is_shuffled = bool(tf_data_private.shuffles_in(dataset))
        self.has_cache_file = any(tf_data_private.cache_files(dataset))
        self._left_iterators = pipelines.queue_for_unfinished_iterators(dataset)
        if self._left_iterators.maxlen:
            weakref.finalize(
                self, AbandonableCaller().let_go, self._left_iterators.clear
            ).atexit = False
        size = int(self._dataset.cardinality())
        self.is_endless = size == tf.data.INFINITE_CARDINALITY or _repeats_for_ever(dataset)
        self.num_batches = size if size >= 0 else None

    def __iter__(self) -> Iterator[Batch]:
        iterator = self.start()
        for number in itertools.count():
            try:
                batch = next(iterator, None) if number else first_batch(iterator, self.split)
            except tf.errors.OpError:
                self.suspect(number)  # A source reads it again, and names the bad example.
                raise
            if batch is None:
                return
            if number == 0:  # A second iterator, beside this one, would find a cache file locked.
                self.sample = batch
            yield batch

    def start(self) -> tf.data.Iterator:
        self._shuffles.rewind()
        iterator = iter(self._dataset)
        self._left_iterators.append(iterator)
        return iterator

    def read_block(
        self,
        iterator: tf.data.Iterator | None,
        position: tf.Tensor,
        count: tf.Tensor,
        is_halted: tf.Variable | bool,
    ) -> Block:
        return blocks.read(iterator, self.sample, count, self.block_size, is_halted, may_end=True)

    def close(self, iterator: tf.data.Iterator) -> None:
        # Or it would keep its cache file locked.
        if not self._left_iterators.maxlen:
            tf_data_private.close_iterator(iterator, self._dataset)


def _variable_of_any_shape(value: tf.Tensor) -> tf.Variable:
    with tf.device("cpu:0"):
        return tf.Variable(value, shape=tf.TensorShape(None), trainable=False)


def _repeats_for_ever(dataset: tf.data.Dataset) -> bool:
    """Finds an endless `repeat`, which a `filter` or a reader of files hides from `cardinality`."""
    for stage in tf_data_private.describe_stages(dataset):  # From the last stage to the first.
        if stage.kind == "Repeat" and stage.settings["count"] < 0:
            return True
        if stage.kind not in _PASSING_ALL:
            return False
    return False
