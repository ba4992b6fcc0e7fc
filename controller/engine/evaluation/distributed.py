"""Spreads an evaluation over every device and worker, a whole batch at a time.

Batch n goes to worker n modulo their number. They score in rounds, and report after each. The
chief adds up their sums at the end, and is handed each batch's logs in the split's order.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.cluster.workers import Workers
from controller.engine import checksums, microbatches
from controller.engine.evaluation.device_pool import DevicePool
from controller.engine.evaluation.eval_progress import Counts
from controller.engine.inputs.reader import PassReader
from controller.policy.cadence import StepRate
from controller.support.abandoning import Abandoned, Caller
from controller.support.messages import describe_failure

_ROUND_SECS = 0.5  # A stop waits for the round that the other workers are in.
_MAX_LOG_BYTES = 64 << 20  # Of all workers, in a round.


class CannotDistribute(Exception):
    """The parts would not add up to the whole. No sum has been changed."""


@dataclasses.dataclass(frozen=True)
class ScoringDevices:
    """Who there is to score. `held_step` gives that of a checkpoint that the chief has loaded."""

    devices: Sequence[str]
    replicas: Replicas
    held_step: Callable[[], int | None]

    @property
    def size(self) -> int:
        return len(self.devices) * self.replicas.workers.count


class _Report(NamedTuple):
    batches: int = 0
    checksum: int = 0  # Of all workers' batches, where each reads them all.
    next_length: int = 0  # The chief's counts.
    failure: str | None = None
    is_stopped: bool = False


class DistributedEvaluation:
    """`score_batch` is a concrete function, which returns its logs or None, and something else."""

    def __init__(self, batches: PassReader, score_batch: Any, crew: ScoringDevices) -> None:
        self._batches, self._crew, self._workers = batches, crew, crew.replicas.workers
        logs, whole_variable = score_batch.structured_outputs[0], crew.replicas.whole_variable
        # aggregate_logs may read a metric, which must then hold the batches so far.
        self._has_logs = logs is not None
        self._lanes = DevicePool(score_batch, crew.devices, whole_variable, itemises=self._has_logs)
        self._logs_like = logs, self._lanes.sums()
        self._caller, self._rate = Caller(), StepRate()

    def lead(
        self, num_steps: int | None, should_stop: Callable[[], bool], fold: Callable[[Any], None]
    ) -> Counts:
        """Raises Abandoned and CannotDistribute."""
        self._workers.exchange(
            ["evaluate", [self._batches.split, num_steps, self._crew.held_step()]]
        )
        before = [each.read_value() for each in self._lanes.written]
        try:
            for count, all_logs in self._rounds(num_steps, should_stop):
                for logs, amounts in all_logs:
                    self._add(amounts)
                    fold(logs)
                yield count
        except CannotDistribute:
            for variable, value in zip(self._lanes.written, before, strict=True):
                variable.assign(value)
            raise
        for amounts in self._workers.exchange_tensors(self._lanes.sums()):
            self._add(amounts)

    def _add(self, amounts: Sequence[tf.Tensor]) -> None:
        for variable, amount in zip(self._lanes.written, amounts, strict=True):
            variable.assign_add(amount)

    def follow(self, num_steps: int | None) -> None:
        heartbeat = self._crew.replicas.heartbeat
        assert heartbeat
        with contextlib.suppress(Abandoned, CannotDistribute):  # The chief has raised them too.
            for _ in self._rounds(num_steps, should_stop=lambda: heartbeat.is_stopping):
                pass
            self._workers.exchange_tensors(self._lanes.sums())

    def _rounds(
        self, num_steps: int | None, should_stop: Callable[[], bool]
    ) -> Iterator[tuple[int, list[Any]]]:
        workers = self._workers
        self._require_alike()
        self._lanes.start()
        deal = functools.partial(self._batches.share, workers.index, workers.count, num_steps)
        length, taken, scored = 1, 0, 0  # The first batch is by itself, as it writes summaries.
        with contextlib.closing(self._caller.each(deal, should_stop)) as dealt:
            while True:
                report, logs = self._take_round(dealt, taken, length, should_stop)
                reports = [_Report(*each) for each in workers.exchange(report)]
                _require_sound(reports)
                taken, scored = taken + length, scored + sum(each.batches for each in reports)
                yield scored, self._in_order(logs)
                if any(each.batches < length for each in reports):
                    return
                length = reports[0].next_length

    def _take_round(
        self, dealt: Iterator[Any], first: int, length: int, should_stop: Callable[[], bool]
    ) -> tuple[_Report, list[Any]]:
        checksums, logs, began = [], [], time.monotonic()

        def read() -> Iterator[Any]:
            for _ in range(length):
                if first and should_stop():
                    raise Abandoned
                batch, checksum = next(dealt, (None, 0))
                checksums.append(checksum)
                if batch is None:
                    return
                yield batch

        try:
            with contextlib.closing(self._lanes.map(read(), first)) as results:
                logs = [self._logs_in(future.result()) for _, future in results]
        except Abandoned:
            return _Report(is_stopped=True), []
        except Exception as error:  # The chief meets it again by itself, if it is the split's.
            return _Report(failure=describe_failure(error)), []
        self._rate.measure(length, time.monotonic() - began)
        checksum = hash(tuple(filter(None, checksums)))
        return _Report(len(logs), checksum, self._next_length(logs)), logs

    def _logs_in(self, result: Any) -> Any:
        """With what their batch added to the sums."""
        return (result[0][0], result[1]) if self._has_logs else None

    def _next_length(self, logs: list[Any]) -> int:
        size = sum(int(tf.size(each)) * each.dtype.size for each in _leaves(logs[:1]))
        fitting = _MAX_LOG_BYTES // max(size * self._workers.count, 1)
        lanes = len(self._lanes)
        return max(min(self._rate.steps_in(_ROUND_SECS), fitting) // lanes, 1) * lanes

    def _in_order(self, own: list[Any]) -> list[Any]:
        """Every worker's logs, for the chief."""
        if not self._has_logs:
            return []
        if self._workers.count == 1:
            return own
        is_chief = self._workers.is_chief
        every = self._workers.exchange_tensors([] if is_chief else _leaves(own))
        by_worker = [own, *(self._unpacked(each) for each in every[1:])] if is_chief else []
        rows = itertools.zip_longest(*by_worker)
        return [logs for row in rows for logs in row if logs is not None]

    def _unpacked(self, leaves: list[tf.Tensor]) -> list[Any]:
        specs = microbatches.spec_of(self._logs_like)
        places, coming = tf.nest.flatten(self._logs_like, expand_composites=True), iter(leaves)
        return [
            tf.nest.pack_sequence_as(
                specs,
                [each if each is None else next(coming) for each in places],
                expand_composites=True,
            )
            for _ in range(len(leaves) // max(len(_leaves(self._logs_like)), 1))
        ]

    @functools.cached_property
    def _digest(self) -> checksums.Checksum:
        return checksums.Checksum(self._lanes.read)

    def _require_alike(self) -> None:
        if self._workers.count == 1:
            return
        lanes = self._lanes
        own = {
            "examples": [self._batches.digest, self._batches.batch_size],
            "metrics": [tf.shape(each).numpy().tolist() for each in lanes.written],
            "variables": self._digest(),
        }
        for number, theirs in enumerate(every := self._workers.exchange(own)):
            if "failure" in theirs:
                raise CannotDistribute(f"worker {number} failed ({theirs['failure']})")
            for name, chiefs in every[0].items():
                if chiefs != theirs[name]:
                    raise CannotDistribute(f"worker {number} has other {name} than the chief")


def decline(workers: Workers, failure: str) -> None:
    """For a worker that cannot `follow`."""
    workers.exchange({"failure": failure})


def _require_sound(reports: Sequence[_Report]) -> None:
    if any(each.is_stopped for each in reports):
        raise Abandoned
    for number, report in enumerate(reports):
        if report.failure:
            who = f"worker {number}" if len(reports) > 1 else "a device"
            raise CannotDistribute(f"{who} failed ({report.failure})")
    if len({each.checksum for each in reports}) > 1:
        raise CannotDistribute("its pipeline gives each worker other batches")


def _leaves(logs: Any) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(logs, expand_composites=True) if each is not None]
