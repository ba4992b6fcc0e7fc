"""Scores many batches in one call, since a small batch takes less time than a call does."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from controller.engine.evaluation.eval_progress import Counts
from controller.engine.inputs.blocks import Block
from controller.engine.inputs.input_wait import InputWait
from controller.engine.inputs.reader import PassReader, first_batch
from controller.engine.kernels import tuning
from controller.engine.kernels.choice import Kernels
from controller.engine.step import compilation, multi_step
from controller.engine.step.multi_step import Outcome
from controller.policy.cadence import StepRate
from controller.support.abandoning import Abandoned
from controller.types import Batch, ConcreteFunction, Nest, ShouldStop

_CALL_SECS = 0.1  # A stop waits for the call that is under way.
_MIN_BATCHES = 12  # Fewer would not repay the trace.
_MIN_BATCHES_COMPILED = 32  # Fewer would not repay compilation.
_POSITION = tf.TensorSpec([], tf.int64)


def suits(reader: PassReader) -> bool:
    """Returns whether this split is quicker to score with a `MultiBatchScorer`."""
    return reader.gives_blocks and (reader.num_batches or math.inf) >= _MIN_BATCHES


class MultiBatchScorer:
    """Scores a split in a traced loop, which it calls for a tenth of a second at a time.

    A stop leaves a pipeline that hangs. That is done between batches, so none is half scored.

    Args:
      score_batch: Returns a batch's logs, and whether its ids were in range.

    Attributes:
      is_compiled: Whether XLA scores the batches. It gives NaN for a label that is out of range.
      saw_bad_id: Whether XLA met an id that was out of range, for which it gives no error.
    """

    def __init__(
        self,
        reader: PassReader,
        score_batch: ConcreteFunction,
        *,
        may_compile: bool,
        kernels: Kernels,
    ) -> None:
        self.is_compiled = False
        self.saw_bad_id = tf.Variable(False, trainable=False)
        self._reader = reader
        self._score_batch = score_batch
        self._may_compile = may_compile
        self._kernels = kernels
        self._rate = StepRate()
        self._wait = None if reader.is_in_memory else InputWait()
        self._traced: ConcreteFunction | None = None
        # The only reference to the open iterator, so that the input thread can drop it.
        self._iterators: list[tf.data.Iterator] = []

    def score(self, num_steps: int | None, should_stop: ShouldStop) -> Counts:
        """Yields the count of batches scored, from 1 on. Raises Abandoned on a stop."""
        end = min(num_steps or math.inf, self._reader.num_batches or math.inf)
        self.saw_bad_id.assign(False)
        with self._opened(should_stop) as first:
            self._score_batch(first)  # By itself, since only the first batch writes summaries.
            scored = 1
            yield scored
            while scored < end:
                if should_stop():
                    raise Abandoned
                wanted = min(scored + self._rate.steps_in(_CALL_SECS), end)
                began = time.monotonic()
                reached = self._score_between(scored, wanted, should_stop)
                if reached < wanted:  # The split has ended.
                    end = reached
                self._rate.measure(max(reached - scored, 1), time.monotonic() - began)
                scored = reached
                yield scored

    @contextlib.contextmanager
    def _opened(self, should_stop: ShouldStop) -> Iterator[Batch]:
        """Begins a pass, and yields its first batch."""
        if self._wait is None:
            yield self._reader.sample
            return
        if self._wait.was_abandoned:  # The loop that was left still uses the old one.
            self._wait = InputWait()
            self._traced = None
        wait = self._wait
        wait.clear_stop()
        iterators: list[tf.data.Iterator] = []

        def start() -> Batch:
            iterator = self._reader.start()
            self._reader.sample = first_batch(iterator, self._reader.split)
            iterators.append(iterator)
            return self._reader.sample

        first = wait.ask_pipeline(start, should_stop)
        self._iterators = iterators
        try:
            yield first
        except BaseException:
            wait.let_go(functools.partial(self._reader.close, iterators.pop()), should_stop)
            raise
        with contextlib.suppress(Abandoned):  # Dropping an iterator waits for its read ahead.
            wait.ask_pipeline(iterators.clear, should_stop)
        self._iterators = []

    def _score_between(self, start: int, stop: float, should_stop: ShouldStop) -> int:
        """Scores the batches from `start` up to `stop`, and returns the position reached."""
        iterator = self._iterators[0] if self._wait else None
        if self._traced is None:
            self._traced = self._trace(iterator)
        call = functools.partial(
            self._traced, tf.constant(start, tf.int64), tf.constant(stop, tf.int64), iterator
        )
        return int(self._wait.run_loop(call, should_stop) if self._wait else call())

    def _trace(self, iterator: tf.data.Iterator | None) -> ConcreteFunction:
        reader = self._reader
        self.is_compiled = (
            self._may_compile
            and (reader.num_batches or math.inf) >= _MIN_BATCHES_COMPILED
            and not compilation.why_unsuited(self._score_batch, reader.spec, reader.batch_size)
            and not compilation.why_uncompilable(self._score_batch, reader.sample)
        )
        score_next = self._score_one
        if self.is_compiled:
            compilation.skip_announcement()
            take_steps = multi_step.compiled_steps(self._score_noting_ids)
            score_next = functools.partial(self._score_block, take_steps, reader.block_size)

        def loop(start: tf.Tensor, stop: tf.Tensor, iterator: tf.data.Iterator) -> tf.Tensor:
            reached, _ = multi_step.while_going(
                start, stop, lambda position: score_next(iterator, position, stop)
            )
            return reached

        iterator_spec = None if iterator is None else tf.type_spec_from_value(iterator)
        function = tf.function(loop, autograph=False)
        traced = function.get_concrete_function(_POSITION, _POSITION, iterator_spec)
        return tuning.tuned(traced, self._kernels)

    def _score_one(
        self, iterator: tf.data.Iterator, position: tf.Tensor, stop: tf.Tensor
    ) -> Outcome:
        """Scores the next batch. Returns the position after it, and whether there may be more."""
        if self._wait is None:
            self._score_batch(self._reader.read(None, position))
            return position + 1, tf.constant(True)
        scored = self._wait.trace_step(iterator.get_next_as_optional, self._score_if_there)
        return position + scored, scored > 0

    def _score_block(
        self,
        take_steps: Callable[[Nest, tf.Tensor], Outcome],
        block_size: int,
        iterator: tf.data.Iterator,
        position: tf.Tensor,
        stop: tf.Tensor,
    ) -> Outcome:
        """Scores a block as `_score_one` does a batch. One of another size does without XLA."""
        count = tf.minimum(stop - position, block_size)

        def read() -> Block:
            return self._reader.read_block(iterator, position, count, is_halted=False)

        def score(block: Block) -> tf.Tensor:
            taken, _ = take_steps(block.stacked, block.length)
            return taken + self._score_if_there(block.odd)

        scored = self._wait.trace_step(read, score) if self._wait else score(read())
        return position + scored, scored > 0

    def _score_noting_ids(self, batch: Batch) -> tf.Tensor:
        _, ids_are_in_range = self._score_batch(batch)
        self.saw_bad_id.assign(self.saw_bad_id | ~ids_are_in_range)
        return tf.constant(True)

    def _score_if_there(self, batch: tf.experimental.Optional) -> tf.Tensor:
        """Returns how many batches it scored, which is 1 or 0."""

        def score() -> tf.Tensor:
            self._score_batch(batch.get_value())
            return tf.constant(1, tf.int64)

        return tf.cond(batch.has_value(), score, lambda: tf.constant(0, tf.int64))
