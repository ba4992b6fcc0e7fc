"""The Orbit evaluator for one split of a Task."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.compat.variables import tf_variable
from controller.engine.passes import MemoryPass, Pass
from controller.engine.tally import Tally
from controller.errors import ConfigError
from controller.policy.cadence import StepRate
from controller.runners import steps
from controller.runners.base import Evaluator, flatten_metrics
from controller.runners.summaries import SummaryGate
from controller.task import Task, overrides

_SPAN_SECS = 0.1  # A stop waits for the span of batches that is being scored.


class TaskEvaluator(Evaluator):
    """Traces its step once, for any batch size, so that memory stays flat."""

    def __init__(self, task: Task, model: Any, batches: Pass) -> None:
        self._task, self._model, self._batches = task, model, batches
        self._step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.summaries = SummaryGate(self._step)
        self._tally = Tally(task.build_metrics(training=False))
        self._aggregates = overrides(task, "aggregate_logs")
        with self.summaries.gating():
            self._score_batch = tf.function(
                self._trace_batch, autograph=False
            ).get_concrete_function(batches.spec)
        if not self._aggregates:  # Which may update them itself.
            self._tally.drop_idle_metrics(self._score_batch, "validation_step")
        self._used = self._score_batch.variables  # The function itself holds them only weakly.
        self._preserved: Sequence[tf.Variable] = ()
        self._spans = None
        if isinstance(batches, MemoryPass) and not self._aggregates:
            self._spans = _Spans(batches, self._score_batch)

    def preserve(self, variables: Sequence[tf.Variable]) -> None:
        """Undoes what evaluation does to these, as when a sampling layer advances its seed."""
        used = {id(tf_variable(variable)) for variable in self._used}
        self._preserved = [each for each in variables if id(each) in used and not each.trainable]
        self._read_preserved = tf.function(
            lambda: [each.read_value() for each in self._preserved], autograph=False
        )

    def try_one_batch(self, eval_steps: int | None) -> dict[str, float]:
        if self._batches.is_endless and eval_steps is None:
            raise ConfigError(
                f"The {self._batches.split!r} data set never ends. Remove its repeat(), "
                "or set EvalHook.eval_steps."
            )
        return self.score(1) or {}

    def score(
        self,
        num_steps: int | None,
        *,
        record_at: int | None = None,
        should_stop: Callable[[], bool] = bool,
    ) -> dict[str, float] | None:
        before = self._read_preserved() if self._preserved else []
        try:
            return self._score(num_steps, record_at, should_stop)
        finally:
            for variable, value in zip(self._preserved, before, strict=True):
                variable.assign(value)

    def _score(
        self, num_steps: int | None, record_at: int | None, should_stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        self._tally.reset()
        calls = self._calls(num_steps)
        score_first = next(calls)
        if record_at is not None:
            self._step.assign(record_at)
            self.summaries.record_at(record_at)
        try:
            aggregate = self._aggregate(None, score_first())
        finally:
            self.summaries.close()  # Only the first batch writes summaries.
        for score_more in calls:
            if should_stop():
                return None
            aggregate = self._aggregate(aggregate, score_more())
        metrics = self._tally.results()
        if self._aggregates:
            metrics |= flatten_metrics(self._task.reduce_aggregated_logs(aggregate, record_at))
        return metrics

    def _calls(self, num_steps: int | None) -> Iterator[Callable[[], Any]]:
        """Together they score the pass. The first takes one batch."""
        if self._spans:
            return self._spans.calls(num_steps)
        batches = itertools.islice(self._batches, num_steps)
        return (functools.partial(self._score_batch, batch) for batch in batches)

    def _aggregate(self, aggregate: Any, logs: Any) -> Any:
        return self._task.aggregate_logs(aggregate, logs) if self._aggregates else None

    def _trace_batch(self, inputs: Any) -> Any:
        logs = tf_private.with_autograph(self._task.validation_step)(inputs, self._model)
        self._tally.add(logs, steps.count_examples(inputs))
        return logs if self._aggregates else None


class _Spans:
    """Scores many batches in one call, since a small batch takes less time than a call does."""

    def __init__(self, batches: MemoryPass, score_batch: Any) -> None:
        def score(number: tf.Tensor) -> list[tf.Tensor]:
            score_batch(batches.read(number))
            return [number + 1]

        def score_span(start: tf.Tensor, stop: tf.Tensor) -> None:
            tf.while_loop(lambda number: number < stop, score, [start], parallel_iterations=1)

        self._score = tf.function(score_span, [tf.TensorSpec([], tf.int64)] * 2, autograph=False)
        self._num_batches, self._rate = batches.num_batches, StepRate()

    def calls(self, num_steps: int | None) -> Iterator[Callable[[], None]]:
        start, stop, end = 0, 1, min(self._num_batches, num_steps or self._num_batches)
        while start < end:
            yield functools.partial(self._timed, start, stop)
            start, stop = stop, min(stop + self._rate.steps_in(_SPAN_SECS), end)

    def _timed(self, start: int, stop: int) -> None:
        began = time.monotonic()
        self._score(start, stop)
        self._rate.measure(stop - start, time.monotonic() - began)
