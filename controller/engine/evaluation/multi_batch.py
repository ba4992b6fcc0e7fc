"""Scores many batches in one call, since a small batch takes less time than a call does."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from controller.engine.evaluation.eval_progress import Counts
from controller.engine.inputs.feeds import first_batch
from controller.engine.inputs.input_wait import InputWait
from controller.engine.inputs.passes import MemoryPass, Pass, PipelinePass
from controller.engine.step import compilation, multi_step
from controller.engine.step.multi_step import Outcome, while_going
from controller.policy.cadence import StepRate
from controller.support.abandoning import Abandoned

_SPAN_SECS = 0.1  # A stop waits for the span that is being scored.
_MIN_BATCHES, _MIN_BATCHES_COMPILED = 12, 32  # Fewer would not repay the trace, and compilation.
_NUMBER = tf.TensorSpec([], tf.int64)


class Spans:
    """`score_batch` is a concrete function, which returns its logs and whether its ids were valid.

    Attributes:
      is_compiled: Then a label that is out of range gives NaN, and an id `saw_bad_id`.
    """

    def __init__(self, batches: Any, score_batch: Any, *, may_compile: bool) -> None:
        self._batches, self._score_batch, self._may_compile = batches, score_batch, may_compile
        self._rate = StepRate()
        self._traced: Any = None
        self.is_compiled, self.saw_bad_id = False, tf.Variable(False, trainable=False)

    def score(self, num_steps: int | None, should_stop: Callable[[], bool]) -> Counts:
        """The first count is 1. Raises Abandoned."""
        end = min(num_steps or math.inf, self._batches.num_batches or math.inf)
        self.saw_bad_id.assign(False)
        with self._opened(should_stop) as first:
            self._score_batch(first)
            yield (start := 1)
            while start < end:
                if should_stop():
                    raise Abandoned
                stop, began = min(start + self._rate.steps_in(_SPAN_SECS), end), time.monotonic()
                span = (tf.constant(each, tf.int64) for each in (start, stop))
                if (reached := int(self._score_span(*span, should_stop=should_stop))) < stop:
                    end = reached
                self._rate.measure(max(reached - start, 1), time.monotonic() - began)
                yield (start := reached)

    def _opened(self, should_stop: Callable[[], bool]) -> contextlib.AbstractContextManager[Any]:
        """Gives the first batch."""
        raise NotImplementedError

    def _score_span(self, *span: tf.Tensor, should_stop: Callable[[], bool]) -> tf.Tensor:
        """Returns the number of the batch that it stopped before."""
        raise NotImplementedError

    def _trace(self, first: Any, iterator_spec: Any = None) -> Any:
        batches = self._batches
        self.is_compiled = (
            self._may_compile
            and (batches.num_batches or math.inf) >= _MIN_BATCHES_COMPILED
            and not compilation.why_unsuited(self._score_batch, batches.spec, batches.batch_size)
            and not compilation.why_uncompilable(self._score_batch, first)
        )
        score_next = self._score_one
        if self.is_compiled:
            compilation.skip_announcement()
            size = multi_step.read_size(first)
            take_steps = multi_step.compiled_steps(self._score_noting_ids)
            score_next = functools.partial(self._score_block, take_steps, first, size)

        def score_span(start: tf.Tensor, stop: tf.Tensor, iterator: Any) -> tf.Tensor:
            return while_going(start, stop, lambda at: score_next(at, stop, iterator))[0]

        traceable = tf.function(score_span, autograph=False)
        return traceable.get_concrete_function(_NUMBER, _NUMBER, iterator_spec)

    def _score_one(self, start: tf.Tensor, stop: tf.Tensor, iterator: Any) -> Outcome:
        """Returns the number of the next batch, and whether there may be one."""
        raise NotImplementedError

    def _score_block(
        self,
        take_steps: Any,
        usual: Any,
        size: int,
        start: tf.Tensor,
        stop: tf.Tensor,
        iterator: Any,
    ) -> Outcome:
        """Likewise. A batch that is not of the `usual` size is scored without XLA."""
        raise NotImplementedError

    def _score_noting_ids(self, batch: Any) -> tf.Tensor:
        self.saw_bad_id.assign(self.saw_bad_id | ~self._score_batch(batch)[1])
        return tf.constant(True)

    def _score_if(self, is_there: tf.Tensor, read: Callable[[], Any]) -> tf.Tensor:
        """Returns how many it scored."""

        def score() -> tf.Tensor:
            self._score_batch(read())
            return tf.constant(1, tf.int64)

        return tf.cond(is_there, score, lambda: tf.constant(0, tf.int64))


def make_spans(batches: Pass, score_batch: Any, *, may_compile: bool) -> Spans | None:
    if (batches.num_batches or math.inf) < _MIN_BATCHES:
        return None
    kind = {MemoryPass: _MemorySpans, PipelinePass: _PipelineSpans}.get(type(batches))
    return kind(batches, score_batch, may_compile=may_compile) if kind else None


class _MemorySpans(Spans):
    def _opened(self, should_stop: Callable[[], bool]) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._batches.sample)

    def _score_span(self, *span: tf.Tensor, should_stop: Callable[[], bool]) -> tf.Tensor:
        if self._traced is None:
            self._traced = self._trace(self._batches.sample)
        return self._traced(*span, None)

    def _score_one(self, start: tf.Tensor, stop: tf.Tensor, iterator: Any) -> Outcome:
        self._score_batch(self._batches.read(start))
        return start + 1, tf.constant(True)

    def _score_block(
        self,
        take_steps: Any,
        usual: Any,
        size: int,
        start: tf.Tensor,
        stop: tf.Tensor,
        iterator: Any,
    ) -> Outcome:
        batches = self._batches
        count = tf.minimum(tf.minimum(stop, batches.num_full_batches) - start, size)
        end = start + take_steps(batches.read_block(start, size), count)[0]
        is_at_odd = (end == batches.num_full_batches) & (end < stop)
        return end + self._score_if(is_at_odd, lambda: batches.read(end)), tf.constant(True)


class _PipelineSpans(Spans):
    """A stop leaves a pipeline that hangs. That is done between batches, so none is half scored."""

    @functools.cached_property
    def _wait(self) -> InputWait:
        return InputWait()

    @contextlib.contextmanager
    def _opened(self, should_stop: Callable[[], bool]) -> Iterator[Any]:
        if self._wait.was_left:
            self._wait, self._traced = InputWait(), None
        self._wait.relax()

        def start() -> tuple[Any, Any]:
            iterator = self._batches.start()
            return iterator, first_batch(iterator, self._batches.split)

        self._open = list(self._wait.ask_pipeline(start, should_stop))
        try:
            yield self._open[1]
        except BaseException:
            self._wait.let_go(functools.partial(self._batches.close, self._open[0]), should_stop)
            raise
        else:
            with contextlib.suppress(Abandoned):  # Dropping an iterator waits for its read ahead.
                self._wait.ask_pipeline(self._open.clear, should_stop)
        finally:
            self._open = []

    def _score_span(self, *span: tf.Tensor, should_stop: Callable[[], bool]) -> tf.Tensor:
        iterator, first = self._open
        if self._traced is None:
            self._traced = self._trace(first, tf.type_spec_from_value(iterator))
        return self._wait.run_loop(functools.partial(self._traced, *span, iterator), should_stop)

    def _score_one(self, start: tf.Tensor, stop: tf.Tensor, iterator: Any) -> Outcome:
        scored = self._wait.trace_step(
            iterator.get_next_as_optional,
            lambda got: self._score_if(got.has_value(), got.get_value),
        )
        return start + scored, scored > 0

    def _score_block(
        self,
        take_steps: Any,
        usual: Any,
        size: int,
        start: tf.Tensor,
        stop: tf.Tensor,
        iterator: Any,
    ) -> Outcome:
        count = tf.minimum(stop - start, size)

        def score(read: multi_step.Read) -> tf.Tensor:
            taken, _ = take_steps(read.block, read.length)
            return taken + self._score_if(read.odd.has_value(), read.odd.get_value)

        read = functools.partial(multi_step.read, iterator, usual, count, size, False, may_end=True)
        scored = self._wait.trace_step(read, score)
        return start + scored, scored > 0
