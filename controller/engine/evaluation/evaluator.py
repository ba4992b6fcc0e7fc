"""The Orbit evaluator for one split of a Task."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from controller.cluster import devices as cluster_devices
from controller.compat import keras_compat, lookups
from controller.compat.variables import handles_of
from controller.engine.eager import digests as eager_digests
from controller.engine.evaluation import distributed, multi_batch
from controller.engine.evaluation.eval_progress import Counts, EvalProgress
from controller.engine.inputs import bad_input, read_errors
from controller.engine.inputs.reader import PassReader
from controller.engine.kernels import tuning
from controller.engine.kernels.choice import Kernels
from controller.engine.model import computations
from controller.engine.model.builder import Builder
from controller.engine.parts import ModelParts
from controller.engine.rollback import Rollback
from controller.engine.step.factory import Evaluation
from controller.engine.tracer import Argument, Surroundings
from controller.errors import ConfigError
from controller.exact import step_draws
from controller.fingerprints.digests import of_parts
from controller.records.logs.metrics import Scoring
from controller.runners.base import Evaluator
from controller.runners.listener import LoopListener
from controller.runners.summaries import SummaryGate
from controller.solver import steps
from controller.support.abandoning import AbandonableCaller, Abandoned
from controller.task import overrides
from controller.types import Batch, Logs, Model, Nest, ShouldStop

_log = logging.getLogger("epicycle")

_NOBODY = LoopListener()


class TaskEvaluator(Evaluator):
    """Scores one split. It traces its step once, for any batch size, so that memory stays flat.

    Args:
      spared: The handles of variables that keep what scoring does to them. Whatever it does to any
        other, apart from its own metrics, is undone.
      as_scored: Returns a context within which the model has the weights to be scored.
      devices: Those that may share the work.
      began_with: The kernels of a run that goes on training, since its scores may steer it.
    """

    batches_scored: int = 0

    def __init__(
        self,
        *,
        builder: Builder,
        model: Model,
        batches: PassReader,
        summaries: SummaryGate,
        spared: Collection[int],
        as_scored: Callable[[], contextlib.AbstractContextManager[None]],
        listener: LoopListener | None,
        devices: distributed.ScoringDevices,
        began_with: Kernels | None = None,
    ) -> None:
        self.summaries = summaries
        self._builder = builder
        self._task = builder.task
        self._model = model
        self._batches = batches
        self._as_scored = as_scored
        self._listener = listener or _NOBODY
        self._devices = devices
        self._progress = EvalProgress(batches.split)
        self._caller = AbandonableCaller()
        self._aggregates = overrides(self._task, "aggregate_logs")
        self._aggregate: Any = None  # Whatever `aggregate_logs` last returned.

        self._validation_step = builder.step_factory.validation_step(model, batches)
        self.accumulator = self._validation_step.accumulator
        # It is put back after each evaluation, so that all of them have the same draws.
        self._draws = tf.random.Generator.from_seed(0)
        self._tracer = builder.tracer(model)
        with self.summaries.gating():
            step = self._tracer.trace(self._trace_batch, Argument.batch_of(batches))
        self._parts = ModelParts(model, self._task)
        surroundings = Surroundings(
            settings=self.summaries.gating,
            draws=self._draws,
            seed=0,
            position=lambda: int(self.accumulator.counts()[0]),
            may_write=self._parts.variables.values,
        )
        self._step = self._tracer.within(step, surroundings)
        # `aggregate_logs` may itself update the metrics that the Task keeps.
        kept = self._parts.of_metrics().values() if self._aggregates else ()
        self.accumulator.drop_idle_metrics(self._step, "validation_step", spared=kept)
        self._aggregation_digest = computations.of_aggregation(self._task)
        self._aggregation_digest += builder.step_factory.describe_evaluation(model)
        is_eager = self._tracer.is_eager
        self._kernels = Kernels.STOCK if is_eager else builder.kernels(model, began_with)
        self._is_heavy = tuning.is_heavy(self._step, batches.batch_size)
        score_batch = self.accumulator.around(self._step, model)
        self._score_batch = tuning.tuned(score_batch, self._kernels, is_heavy=self._is_heavy)
        self._kept_alive = self._step.variables  # A function's hold on them is weak.
        self._rollback = Rollback(
            self._step,
            spared={*spared, *handles_of(self.accumulator.sums())},
            zeroed=keras_compat.recurrent_states(model),
            reset=[*self._validation_step.list_reset_variables(), self._draws.state],
        )
        self._multi_batch = self._make_multi_batch()
        self._distributed = self._make_distributed()

    def _make_multi_batch(self) -> multi_batch.MultiBatchScorer | None:
        is_watched = self._aggregates or self._listener.watches_batches
        needs_each_batch = is_watched or self._tracer.is_eager
        if needs_each_batch or self._is_heavy or not multi_batch.suits(self._batches):
            return None
        return multi_batch.MultiBatchScorer(
            self._batches,
            self._score_batch,
            may_compile=self._builder.may_compile,
            kernels=self._kernels,
        )

    def _make_distributed(self) -> distributed.DistributedEvaluation | None:
        if self._devices.size <= 1:
            return None
        if why_not := self._why_not_distributed():
            _log.info("One device evaluates the %r split, since %s.", self._batches.split, why_not)
            return None
        return distributed.DistributedEvaluation(self._batches, self._score_batch, self._devices)

    def _why_not_distributed(self) -> str | None:
        replicas = self._devices.replicas
        if self._listener.watches_batches:
            return "a callback follows it batch by batch"
        if self._batches.has_cache_file and replicas.workers.count > 1:
            return "only one worker can fill its cache file"
        return self.accumulator.why_unmergeable(self._step, replicas.whole_variable)

    @property
    def is_distributed(self) -> bool:
        """Whether several devices or workers share its passes."""
        return self._distributed is not None

    def take_share(self, num_steps: int | None) -> None:
        """Does this worker's part while the chief is in `evaluate`."""
        if self._distributed:
            with self._as_scored():
                self._distributed.follow(num_steps)
        else:
            distributed.decline(self._devices.replicas.workers, "its step is another")

    def try_one_batch(self, eval_steps: int | None) -> dict[str, float]:
        """Returns the first batch's metrics, so that a mistake shows before any training."""
        if self._batches.is_endless and eval_steps is None:
            raise ConfigError(
                f"The {self._batches.split!r} data set never ends. Remove its repeat(), "
                "or set EvalHook.eval_steps."
            )
        batches = self._batches
        if eval_steps is None and batches.source and keras_compat.fixed_batch_size(self._model):
            last = (len(batches.source) - 1) // batches.batch_size  # It may be too short.
            self._explain(batches.suspect(last))
        with self._tracer.rehearsing():
            return self.evaluate(1) or {}

    def try_whole_evaluation(self) -> dict[str, float]:
        """Returns the first batch's metrics, with any that the model's own code adds to them."""
        with self._tracer.rehearsing():
            return self.evaluate(1, is_whole=True) or {}

    def describe_data(self, eval_steps: int | None) -> str | None:
        digest = self._batches.source_digest
        if eval_steps and self._may_leave_some_out(eval_steps):
            return f"{digest}, first {eval_steps * self._batches.batch_size}"
        return digest

    def describe_scoring(self, eval_steps: int | None) -> Scoring:
        fingerprint = self._builder.data.fingerprint(self._batches.split)
        count = self.count_scored(eval_steps)
        part = "" if count is None else f", first {count}"
        return Scoring(
            examples=of_parts(fingerprint.examples, fingerprint.part) + part,
            labels=of_parts(fingerprint.labels, fingerprint.part) + part,
            code=of_parts(self.code_digest, fingerprint.preparation),
            platform=self._platform_digest,
            model_began_at=self._builder.model_began_at,
        )

    @functools.cached_property
    def code_digest(self) -> str:
        """A digest of what the model, the loss and the metrics compute."""
        metrics = self._validation_step.list_metrics()
        if self._tracer.is_eager:
            step = eager_digests.of_evaluation(self._parts, metrics)
        else:
            step = computations.of_evaluation(self._step, self._parts, metrics)
        return of_parts(step, self._aggregation_digest)

    @functools.cached_property
    def _platform_digest(self) -> str:
        platform = computations.describe_platform(self._parts)
        return of_parts(f"{platform}, eager" if self._tracer.is_eager else platform)

    def count_scored(self, eval_steps: int | None) -> int | None:
        """Returns how many examples are scored, if `eval_steps` may leave some out."""
        if not (eval_steps and self._may_leave_some_out(eval_steps)):
            return None
        # A pipeline or a generator has a batch size of its own.
        return eval_steps * int(steps.count_examples(self._batches.sample))

    def _may_leave_some_out(self, eval_steps: int) -> bool:
        return eval_steps < (self._batches.num_batches or math.inf)

    def evaluate(
        self,
        num_steps: int | tf.Tensor,
        *,
        step: int | None = None,
        should_stop: ShouldStop = bool,
        is_whole: bool = False,
    ) -> dict[str, float] | None:
        listener = _NOBODY if step is None else self._listener
        keeps_changes = step is not None and listener.lets_evaluation_last(step)
        undoing: Any = self._rollback.undoing_resets if keeps_changes else self._rollback.undoing
        limit = None if num_steps < 0 else int(num_steps)

        def score() -> dict[str, float]:
            listener.before_evaluation()
            metrics = self._score(limit, step, should_stop, listener)
            if step is not None:
                listener.after_evaluation(step, metrics)
            return metrics

        evaluation = Evaluation(
            score=score,
            split=self._batches.split,
            batch_size=self._batches.batch_size,
            num_steps=limit,
            step=step,
            listener=listener,
        )
        with (
            self._as_scored(),
            undoing() as undo,
            contextlib.ExitStack() as counters,
            read_errors.explained(self._batches.split),
        ):
            if not keeps_changes:
                counters.enter_context(self._tracer.keeping_counters())
            try:
                if step is None and not is_whole:  # The model's own code may count its calls.
                    return score()
                metrics = self._builder.step_factory.evaluate(self._model, evaluation)
            except Abandoned:
                return None
            if keeps_changes:
                undo.pop_all()
            return metrics

    def _score(
        self,
        num_steps: int | None,
        record_at: int | None,
        should_stop: ShouldStop,
        listener: LoopListener,
    ) -> dict[str, float]:
        """Makes one pass and returns its metrics, or raises Abandoned on a stop.

        Args:
          record_at: The step of the summaries. It is None for a trial, which writes none.
        """
        score_alone = functools.partial(
            self._score_alone, num_steps, record_at, should_stop, listener
        )
        if not self._distributed or record_at is None:  # A trial at launch needs no other worker.
            score_alone()
        elif why_not := self._score_distributed(num_steps, record_at, should_stop):
            score_alone()  # This comes first, since it raises any fault that is the split's own.
            self._distributed = None
            split = self._batches.split
            _log.warning("From now on one device evaluates the %r split, since %s.", split, why_not)
        metrics = self.accumulator.results()
        if self._aggregates:
            aggregate = self._aggregate
            self._aggregate = None
            reduced = self._task.reduce_aggregated_logs(aggregate, record_at)
            metrics |= self.accumulator.flattened(reduced)
        return metrics

    def _score_distributed(
        self, num_steps: int | None, record_at: int | None, should_stop: ShouldStop
    ) -> str | None:
        """Makes a pass on all devices. If it cannot, it returns the reason."""
        assert self._distributed
        self._open_summaries(record_at)
        try:
            self._run_pass(self._distributed.lead(num_steps, should_stop, self._fold), num_steps)
        except distributed.CannotDistribute as why:
            return str(why)
        return None

    def _score_alone(
        self,
        num_steps: int | None,
        record_at: int | None,
        should_stop: ShouldStop,
        listener: LoopListener,
    ) -> None:
        """Makes a pass on one device, with many batches in a call if it can."""

        def score_one_by_one() -> None:
            self._run_pass(self._score_each(num_steps, should_stop, listener), num_steps)

        self._open_summaries(record_at)
        scorer = self._multi_batch
        if scorer is None:
            score_one_by_one()
            return
        go_back = self._rollback.mark()
        # Only a batch by itself, and without XLA, shows what is wrong with it.
        try:
            self._run_pass(scorer.score(num_steps, should_stop), num_steps)
        except tf.errors.OpError:
            score_one_by_one()
            raise
        are_finite = all(map(math.isfinite, self.accumulator.means().values()))
        if scorer.is_compiled and (scorer.saw_bad_id or not are_finite):
            go_back()
            score_one_by_one()

    def _run_pass(self, counts: Counts, num_steps: int | None) -> None:
        """Resets the metrics, and then runs a generator that scores, reporting its progress."""
        self.accumulator.reset()
        self._aggregate = None
        limits = [limit for limit in (num_steps, self._batches.num_batches) if limit]
        self._progress.start(min(limits, default=None))
        scored_before = self.batches_scored
        try:
            for number, count in enumerate(counts):
                if number == 0:  # Only the first batch writes summaries.
                    self.summaries.close()
                self._progress.reach(count)
                self.batches_scored = scored_before + count
        finally:
            counts.close()  # At exit there would be no thread left to drop its pipeline on.
            self.summaries.close()
        self._progress.finish()

    def _score_each(
        self, num_steps: int | None, should_stop: ShouldStop, listener: LoopListener
    ) -> Counts:
        """Scores one batch a call, and yields the count so far."""
        batches = self._caller.each(lambda: itertools.islice(self._batches, num_steps), should_stop)
        with contextlib.closing(batches):
            for number, batch in enumerate(batches):
                if number and should_stop():
                    raise Abandoned
                listener.before_test_batch(number)
                try:
                    logs, _ = self._score_batch(batch)
                except tf.errors.OpError:
                    self._explain(self._batches.suspect(number, batch))
                    raise
                if self._aggregates:
                    self._fold(logs)
                if listener.watches_batches:
                    listener.after_test_batch(number, self.accumulator.results())
                yield number + 1
                if listener.ends_evaluation():
                    return

    def _open_summaries(self, record_at: int | None) -> None:
        if record_at is not None:
            self.summaries.step.assign(record_at)
            self.summaries.record_at(record_at)

    def _fold(self, logs: Nest) -> None:
        self._aggregate = self._task.aggregate_logs(self._aggregate, logs)

    def _explain(self, suspect: bad_input.Suspect) -> None:
        if not self._tracer.is_eager:  # An eager step's own traceback shows more.
            bad_input.explain(self._score_batch, suspect, self._model, self._batches.sample)

    def _trace_batch(self, batch: Batch) -> tuple[Logs | None, tf.Tensor]:
        """Returns a batch's logs if the Task folds them, and whether its ids were in range."""
        with step_draws.drawing_from(self._draws):
            logs, ratios = self._validation_step.call(batch)
        self.accumulator.add(logs, ratios, steps.count_examples(batch))
        if not cluster_devices.is_on_cpu():
            lookups.refuse_out_of_range(logs if self._aggregates else None)
        return logs if self._aggregates else None, lookups.ids_are_in_range()
