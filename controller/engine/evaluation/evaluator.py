"""The Orbit evaluator for one split of a Task."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, lookups, tf_private
from controller.compat.variables import handles_of, tf_variable
from controller.engine.evaluation import distributed
from controller.engine.evaluation.eval_progress import Counts, EvalProgress
from controller.engine.evaluation.multi_batch import make_spans
from controller.engine.inputs import bad_input, read_errors
from controller.engine.inputs.passes import Pass
from controller.engine.model import computations
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.engine.step.metric_accumulator import MetricAccumulator
from controller.errors import ConfigError
from controller.fingerprints.data import DataFingerprint
from controller.fingerprints.digests import of_parts
from controller.keras_fit.keras_task import KerasTask
from controller.keras_fit.step import KerasMetricAccumulator, call_as_fit_does
from controller.records.logs.metrics import Scoring
from controller.runners.base import EvaluationWatcher, Evaluator
from controller.runners.summaries import SummaryGate
from controller.solver import steps, weighted
from controller.support.abandoning import Abandoned, Caller
from controller.task import Task, overrides

_log = logging.getLogger("epicycle")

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
        *,
        may_compile: bool = False,
        crew: distributed.ScoringDevices | None = None,
        fingerprint: Callable[[], DataFingerprint],
        model_began_at: int = 0,
    ) -> None:
        """Whatever scoring does to variables other than `spared` and its own metrics is undone."""
        self._task, self._model, self._batches, self._as_scored = task, model, batches, as_scored
        self.summaries, self._progress = summaries, EvalProgress(batches.split)
        is_keras = isinstance(task, KerasTask)
        self._accumulator = (
            KerasMetricAccumulator(model)
            if is_keras
            else MetricAccumulator(task.build_metrics(training=False))
        )
        self._watcher, self._first_batch = watcher or _NOBODY, batches.sample if is_keras else None
        self._aggregates = overrides(task, "aggregate_logs")
        with self.summaries.gating():
            step = tf.function(self._trace_batch, autograph=False).get_concrete_function(
                batches.spec
            )
        if not self._aggregates:  # Which may update them itself.
            self._accumulator.drop_idle_metrics(step, "validation_step")
        self._step, self._fingerprint, self._model_began_at = step, fingerprint, model_began_at
        self._parts = ModelParts(model, task)
        self._aggregation_digest = computations.of_aggregation(task)
        self._score_batch = self._accumulator.around(step, model)
        self._used = step.variables  # The function itself holds them only weakly.
        self._rollback = Rollback(
            step,
            spared={*spared, *handles_of(self._accumulator.sums())},
            zeroed=keras_compat.recurrent_states(model),
            reset=[tf_variable(v) for each in model.metrics for v in each.variables if is_keras],
        )
        self._aggregate: Any = None
        self._caller, self._spans = Caller(), None
        if not (self._aggregates or self._watcher.watches_batches):
            self._spans = make_spans(batches, self._score_batch, may_compile=may_compile)
        self._crew, self._spread = crew, None
        if crew and crew.size > 1:
            if why_not := self._why_not_spread(step, crew):
                _log.info("One device evaluates the %r split, since %s.", batches.split, why_not)
            else:
                self._spread = distributed.DistributedEvaluation(batches, self._score_batch, crew)

    @property
    def is_spread(self) -> bool:
        return self._spread is not None

    def _why_not_spread(self, step: Any, crew: distributed.ScoringDevices) -> str | None:
        if self._watcher.watches_batches:
            return "a callback follows it batch by batch"
        if self._batches.has_cache_file and crew.replicas.workers.count > 1:
            return "only one worker can fill its cache file"
        return self._accumulator.why_unmergeable(step, crew.replicas.whole_variable)

    def take_share(self, num_steps: int | None) -> None:
        """Another worker's part in the chief's `evaluate`."""
        if self._spread:
            with self._as_scored():
                self._spread.follow(num_steps)
        elif self._crew:
            distributed.decline(self._crew.replicas.workers, "its step is another")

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
        return self._batches.digest + self._part_scored(eval_steps)

    def describe_scoring(self, eval_steps: int | None) -> Scoring:
        fingerprint, part = self._fingerprint(), self._part_scored(eval_steps)
        return Scoring(
            examples=of_parts(fingerprint.examples, fingerprint.part) + part,
            labels=of_parts(fingerprint.labels, fingerprint.part) + part,
            code=of_parts(self.code_digest, fingerprint.preparation),
            platform=self._platform_digest,
            model_began_at=self._model_began_at,
        )

    @functools.cached_property
    def code_digest(self) -> str:
        """Covers the model, the loss and the metrics."""
        is_keras = isinstance(self._task, KerasTask)
        metrics = self._model.metrics if is_keras else self._accumulator.metrics
        traced = computations.of_evaluation(self._step, self._parts, metrics)
        return of_parts(traced, self._aggregation_digest)

    @functools.cached_property
    def _platform_digest(self) -> str:
        return of_parts(computations.describe_platform(self._parts))

    def _part_scored(self, eval_steps: int | None) -> str:
        batches = self._batches
        is_cut = eval_steps and eval_steps < (batches.num_batches or math.inf)
        return f", first {eval_steps * batches.batch_size}" if eval_steps and is_cut else ""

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
            if step is not None:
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
    ) -> dict[str, float]:
        """Raises Abandoned."""
        score_alone = functools.partial(
            self._score_alone, num_steps, record_at, should_stop, watcher
        )
        if not self._spread or record_at is None:  # A trial at launch needs no other worker.
            score_alone()
        elif why_not := self._score_together(num_steps, record_at, should_stop):
            score_alone()  # First, since it raises any fault that is the split's own.
            self._spread, split = None, self._batches.split
            _log.warning("From now on one device evaluates the %r split, since %s.", split, why_not)
        metrics = self._accumulator.results()
        if self._aggregates:
            aggregate, self._aggregate = self._aggregate, None
            metrics |= self._accumulator.flattened(
                self._task.reduce_aggregated_logs(aggregate, record_at)
            )
        return metrics

    def _score_together(
        self, num_steps: int | None, record_at: int | None, should_stop: Callable[[], bool]
    ) -> str | None:
        """Returns why it could not, if so."""
        assert self._spread
        self._open_summaries(record_at)
        try:
            self._follow(self._spread.lead(num_steps, should_stop, self._fold), num_steps)
        except distributed.CannotDistribute as why:
            return str(why)
        return None

    def _open_summaries(self, record_at: int | None) -> None:
        if record_at is not None:
            self.summaries.step.assign(record_at)
            self.summaries.record_at(record_at)

    def _fold(self, logs: Any) -> None:
        self._aggregate = self._task.aggregate_logs(self._aggregate, logs)

    def _score_alone(
        self,
        num_steps: int | None,
        record_at: int | None,
        should_stop: Callable[[], bool],
        watcher: EvaluationWatcher,
    ) -> None:
        self._open_summaries(record_at)
        one_by_one = functools.partial(self._score_each, num_steps, should_stop, watcher)
        if not (spans := self._spans):
            self._follow(one_by_one(), num_steps)
        else:
            go_back = self._rollback.mark()
            # Only a batch by itself, and without XLA, shows what is wrong with it.
            try:
                self._follow(spans.score(num_steps, should_stop), num_steps)
            except tf.errors.OpError:
                self._follow(one_by_one(), num_steps)
                raise
            are_finite = all(map(math.isfinite, self._accumulator.means().values()))
            if spans.is_compiled and (spans.saw_bad_id or not are_finite):
                go_back()
                self._follow(one_by_one(), num_steps)

    def _follow(self, counts: Counts, num_steps: int | None) -> None:
        self._accumulator.reset()
        self._aggregate = None
        known = [count for count in (num_steps, self._batches.num_batches) if count]
        self._progress.start(min(known, default=None))
        before = self.batches_scored
        try:
            for number, count in enumerate(counts):
                if number == 0:  # Only the first batch writes summaries.
                    self.summaries.close()
                self._progress.reach(count)
                self.batches_scored = before + count
        finally:
            counts.close()  # Now, since at exit there is no thread left to drop its pipeline on.
            self.summaries.close()
        self._progress.finish()

    def _score_each(
        self, num_steps: int | None, should_stop: Callable[[], bool], watcher: EvaluationWatcher
    ) -> Counts:
        batches = self._caller.each(lambda: itertools.islice(self._batches, num_steps), should_stop)
        with contextlib.closing(batches):
            for number, batch in enumerate(batches):
                if number and should_stop():
                    raise Abandoned
                watcher.before_test_batch(number)
                try:
                    logs, _ = self._score_batch(batch)
                except tf.errors.OpError:
                    self._explain(self._batches.suspect(number, batch))
                    raise
                if self._aggregates:
                    self._fold(logs)
                if watcher.watches_batches:
                    watcher.after_test_batch(number, self._accumulator.results())
                yield number + 1

    def _explain(self, suspect: bad_input.Suspect) -> None:
        bad_input.explain(self._score_batch, suspect, self._model, self._batches.sample)

    def _trace_batch(self, inputs: Any) -> Any:
        def step(batch: Any) -> Any:
            return tf_private.with_autograph(self._task.validation_step)(batch, self._model)

        if isinstance(self._task, KerasTask):
            logs, ratios = call_as_fit_does(step, inputs, self._first_batch, self._model), []
        else:
            with weighted.collecting() as ratios:
                logs = step(inputs)
        self._accumulator.add(logs, ratios, steps.count_examples(inputs))
        return logs if self._aggregates else None, lookups.ids_are_in_range()
