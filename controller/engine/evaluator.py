"""The Orbit evaluator for one split of a Task."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from controller.compat import graphs, keras_compat, tf_private
from controller.compat.variables import handles_of, tf_variable
from controller.engine import bad_input, read_errors
from controller.engine.eval_progress import EvalProgress
from controller.engine.keras_step import KerasTally, call_as_fit_does
from controller.engine.passes import MemoryPass, Pass
from controller.engine.rollback import Rollback
from controller.engine.tally import Tally
from controller.errors import ConfigError
from controller.interop.keras_task import KerasTask
from controller.policy.cadence import StepRate
from controller.runners.base import EvaluationWatcher, Evaluator
from controller.runners.summaries import SummaryGate
from controller.solver import steps, weighted
from controller.support.abandoning import Abandoned, Caller
from controller.task import Task, overrides

_SPAN_SECS = 0.1  # A stop waits for the span of batches that is being scored.
_NOBODY = EvaluationWatcher()


class TaskEvaluator(Evaluator):
    """Traces its step once, for any batch size, so that memory stays flat."""

    batches_scored: int = 0

    def __init__(
        self,
        task: Task,
        model: Any,
        batches: Pass,
        summaries: SummaryGate,
        spared: Collection[int],
        as_scored: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        watcher: EvaluationWatcher | None = None,
    ) -> None:
        """Whatever scoring does to variables other than `spared` and its own metrics is undone."""
        self._task, self._model, self._batches, self._as_scored = task, model, batches, as_scored
        self.summaries, self._progress = summaries, EvalProgress(batches.split)
        is_keras = isinstance(task, KerasTask)
        self._tally = KerasTally(model) if is_keras else Tally(task.build_metrics(training=False))
        self._watcher, self._first_batch = watcher or _NOBODY, batches.sample if is_keras else None
        self._aggregates = overrides(task, "aggregate_logs")
        with self.summaries.gating():
            step = tf.function(self._trace_batch, autograph=False).get_concrete_function(
                batches.spec
            )
        if not self._aggregates:  # Which may update them itself.
            self._tally.drop_idle_metrics(step, "validation_step")
        self._tally.warn_of_hidden_loss()
        self._score_batch = self._tally.around(step, model)
        self._used = step.variables  # The function itself holds them only weakly.
        self._rollback = Rollback(
            step,
            spared={*spared, *handles_of(self._tally.sums())},
            zeroed=keras_compat.recurrent_states(model),
            reset=[tf_variable(v) for each in model.metrics for v in each.variables if is_keras],
        )
        self._caller, self._spans = Caller(), None
        if isinstance(batches, MemoryPass) and not (
            self._aggregates or self._watcher.watches_batches
        ):
            self._spans = _Spans(batches, self._score_batch)

    def try_one_batch(self, eval_steps: int | None) -> dict[str, float]:
        if self._batches.is_endless and eval_steps is None:
            raise ConfigError(
                f"The {self._batches.split!r} data set never ends. Remove its repeat(), "
                "or set EvalHook.eval_steps."
            )
        batches = self._batches
        if eval_steps is None and batches.source and keras_compat.fixed_batch_size(self._model):
            self._explain(batches.suspect((len(batches.source) - 1) // batches.batch_size))
        return self.evaluate(1) or {}

    def describe_data(self, eval_steps: int | None) -> str | None:
        batches = self._batches
        is_cut = eval_steps and eval_steps < (batches.num_batches or math.inf)
        part = f", first {eval_steps * batches.batch_size}" if eval_steps and is_cut else ""
        return batches.digest + part

    def evaluate(
        self, num_steps: Any, *, step: int | None = None, should_stop: Callable[[], bool] = bool
    ) -> dict[str, float] | None:
        watcher = _NOBODY if step is None else self._watcher
        lasts = step is not None and watcher.lets_evaluation_last(step)
        undoing: Any = self._rollback.undoing_resets if lasts else self._rollback.undoing
        with self._as_scored(), undoing() as undo, read_errors.explained(self._batches.split):
            watcher.before_evaluation()
            try:
                metrics = self._score(
                    None if num_steps < 0 else int(num_steps), step, should_stop, watcher
                )
            except Abandoned:
                return None
            if metrics is not None and step is not None:
                watcher.after_evaluation(step, metrics)
                if lasts:
                    undo.pop_all()
            return metrics

    def _score(
        self,
        num_steps: int | None,
        record_at: int | None,
        should_stop: Callable[[], bool],
        watcher: EvaluationWatcher,
    ) -> dict[str, float] | None:
        self._tally.reset()
        known = [count for count in (num_steps, self._batches.num_batches) if count]
        self._progress.start(min(known, default=None))
        if record_at is not None:
            self.summaries.step.assign(record_at)
            self.summaries.record_at(record_at)
        aggregate, is_recording = None, True
        for numbers, batch in self._calls(num_steps, should_stop):
            if numbers.start and should_stop():
                return None
            watcher.before_test_batch(numbers.start)
            try:
                logs = self._spans.score(numbers) if self._spans else self._score_batch(batch)
            except tf.errors.OpError:
                for number in numbers:
                    self._explain(self._batches.suspect(number, batch))
                raise
            finally:
                if is_recording:  # Only the first batch writes summaries.
                    is_recording = False
                    self.summaries.close()
            aggregate = self._aggregate(aggregate, logs)
            if watcher.watches_batches:
                watcher.after_test_batch(numbers.start, self._tally.results())
            self._progress.reach(numbers.stop)
            self.batches_scored += len(numbers)
        self._progress.finish()
        metrics = self._tally.results()
        if self._aggregates:
            metrics |= self._tally.flattened(
                self._task.reduce_aggregated_logs(aggregate, record_at)
            )
        return metrics

    def _calls(
        self, num_steps: int | None, should_stop: Callable[[], bool]
    ) -> Iterator[tuple[range, Any]]:
        """The numbers of the batches to score in each call, and the batch if it is not a span."""
        if self._spans:
            yield from ((span, None) for span in self._spans.cut(num_steps))
            return
        # Its pipeline is closed on the caller's thread too, since that waits for the read ahead.
        batches = itertools.islice(self._batches, num_steps)
        for number in itertools.count():
            if (batch := self._caller.call(lambda: next(batches, None), should_stop)) is None:
                return
            yield range(number, number + 1), batch

    def _explain(self, suspect: bad_input.Suspect) -> None:
        bad_input.explain(self._score_batch, suspect, self._model, self._batches.sample)

    def _aggregate(self, aggregate: Any, logs: Any) -> Any:
        return self._task.aggregate_logs(aggregate, logs) if self._aggregates else None

    def _trace_batch(self, inputs: Any) -> Any:
        def step(batch: Any) -> Any:
            return tf_private.with_autograph(self._task.validation_step)(batch, self._model)

        if isinstance(self._task, KerasTask):
            logs, ratios = call_as_fit_does(step, inputs, self._first_batch, self._model), []
        else:
            with weighted.collecting() as ratios:
                logs = step(inputs)
        self._tally.add(logs, ratios, steps.count_examples(inputs))
        return logs if self._aggregates else None


class _Spans:
    """Scores many batches in one call, since a small batch takes less time than a call does."""

    def __init__(self, batches: MemoryPass, score_batch: Any) -> None:
        def score(number: tf.Tensor) -> list[tf.Tensor]:
            score_batch(batches.read(number))
            return [number + 1]

        def score_span(start: tf.Tensor, stop: tf.Tensor) -> None:
            tf.while_loop(lambda number: number < stop, score, [start], parallel_iterations=1)

        self._score = graphs.traced_when_called(score_span, *[tf.TensorSpec([], tf.int64)] * 2)
        self._num_batches, self._rate = batches.num_batches, StepRate()

    def cut(self, num_steps: int | None) -> Iterator[range]:
        """The first span is one batch."""
        start, stop, end = 0, 1, min(self._num_batches, num_steps or self._num_batches)
        while start < end:
            yield range(start, stop)
            start, stop = stop, min(stop + self._rate.steps_in(_SPAN_SECS), end)

    def score(self, span: range) -> Any:
        began = time.monotonic()
        self._score(tf.constant(span.start, tf.int64), tf.constant(span.stop, tf.int64))
        self._rate.measure(len(span), time.monotonic() - began)
