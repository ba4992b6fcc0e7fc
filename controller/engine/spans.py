"""Scores many batches in one call, since a small batch takes less time than a call does."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from controller.engine import compilation
from controller.engine.blocks import Outcome, while_going
from controller.engine.feeds import first_batch
from controller.engine.input_wait import InputWait
from controller.engine.passes import MemoryPass, Pass, PipelinePass
from controller.policy.cadence import StepRate
from controller.support.abandoning import Abandoned

_SPAN_SECS = 0.1  # A stop waits for the span that is being scored.
_MIN_BATCHES_COMPILED = 32  # Fewer would not repay the compilation.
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

    def score(self, num_steps: int | None, should_stop: Callable[[], bool]) -> Iterator[int]:
        """Yields the count of batches scored so far, which is 1 at first. Raises Abandoned."""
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

    def _trace(self, score_span: Callable[..., Any], first: Any, *specs: Any) -> Any:
        batches, score = self._batches, self._score_batch
        self.is_compiled = (
            self._may_compile
            and (batches.num_batches or math.inf) >= _MIN_BATCHES_COMPILED
            and not compilation.why_unsuited(score, batches.spec, batches.batch_size)
            and not compilation.why_uncompilable(score, first)
        )
        if self.is_compiled:
            compilation.skip_announcement()
            score = compilation.compiled(self._score_noting_ids)
        traceable = tf.function(functools.partial(score_span, score), autograph=False)
        return traceable.get_concrete_function(*specs, _NUMBER, _NUMBER)

    def _score_noting_ids(self, batch: Any) -> None:
        self.saw_bad_id.assign(self.saw_bad_id | ~self._score_batch(batch)[1])


def make_spans(batches: Pass, score_batch: Any, *, may_compile: bool) -> Spans | None:
    kind = {MemoryPass: _MemorySpans, PipelinePass: _PipelineSpans}.get(type(batches))
    return kind(batches, score_batch, may_compile=may_compile) if kind else None


class _MemorySpans(Spans):
    def _opened(self, should_stop: Callable[[], bool]) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._batches.sample)

    def _score_span(self, *span: tf.Tensor, should_stop: Callable[[], bool]) -> tf.Tensor:
        def score_span(score: Any, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
            def score_one(number: tf.Tensor) -> Outcome:
                score(self._batches.read(number))
                return number + 1, tf.constant(True)

            return while_going(start, stop, score_one)[0]

        if self._traced is None:
            self._traced = self._trace(score_span, self._batches.sample)
        return self._traced(*span)


class _PipelineSpans(Spans):
    """A stop leaves a pipeline that hangs. That is done between batches, so none is half scored."""

    _wait: InputWait | None = None

    @contextlib.contextmanager
    def _opened(self, should_stop: Callable[[], bool]) -> Iterator[Any]:
        if self._wait is None or self._wait.was_left:
            self._wait, self._traced = InputWait(), None
        self._wait.relax()

        def start() -> tuple[Any, Any]:
            iterator = self._batches.start()
            return iterator, first_batch(iterator, self._batches.split)

        self._open = list(self._wait.ask_pipeline(start, should_stop))
        try:
            yield self._open[1]
        finally:  # Dropping an iterator waits for its read ahead.
            with contextlib.suppress(Abandoned):
                self._wait.ask_pipeline(self._open.clear, should_stop)

    def _score_span(self, *span: tf.Tensor, should_stop: Callable[[], bool]) -> tf.Tensor:
        wait = self._wait
        assert wait is not None

        def score_span(score: Any, iterator: Any, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
            def score_if_any(batch: Any) -> tf.Tensor:
                def score_it() -> tf.Tensor:
                    score(batch.get_value())
                    return tf.constant(True)

                return tf.cond(batch.has_value(), score_it, lambda: tf.constant(False))

            def score_one(number: tf.Tensor) -> Outcome:
                has_come = wait.trace_step(iterator.get_next_as_optional, score_if_any)
                return number + tf.cast(has_come, tf.int64), has_come

            return while_going(start, stop, score_one)[0]

        if self._traced is None:
            spec = tf.type_spec_from_value(self._open[0])
            self._traced = self._trace(score_span, self._open[1], spec)
        return wait.run_loop(functools.partial(self._traced, self._open[0], *span), should_stop)
