"""Distributes an evaluation over every device and worker, a whole batch at a time.

Batch n goes to worker n modulo their number. They score in rounds, and report after each. The
chief adds up their sums at the end, and is handed each batch's logs in the split's order.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.cluster.workers import Workers
from controller.engine import checksums, microbatches
from controller.engine.evaluation.device_pool import DevicePool
from controller.engine.evaluation.eval_progress import Counts
from controller.engine.inputs.reader import PassReader
from controller.policy.cadence import StepRate
from controller.support.abandoning import AbandonableCaller, Abandoned
from controller.support.messages import describe_failure
from controller.types import Batch, ConcreteFunction, Logs, Nest, ShouldStop

_ROUND_SECS = 0.5  # A stop waits for the round that the other workers are in.
_MAX_LOG_BYTES = 64 << 20  # Of all workers, in a round.


class CannotDistribute(Exception):
    """The parts would not add up to the whole. No sum has been changed."""


@dataclasses.dataclass(frozen=True)
class ScoringDevices:
    """The devices and workers that may share an evaluation.

    Attributes:
      devices: This process's devices.
      held_step: Returns the step of the checkpoint that the chief has loaded, if it has.
    """

    devices: Sequence[str]
    replicas: Replicas
    held_step: Callable[[], int | None]

    @property
    def size(self) -> int:
        """The number of devices on all workers together."""
        return len(self.devices) * self.replicas.workers.count


class _Report(NamedTuple):
    """What a worker tells the others after a round.

    Attributes:
      batches: How many it scored.
      checksum: Of all workers' batches, where each reads them all.
      next_length: The batches that it proposes for each worker's next round. The chief's counts.
    """

    batches: int = 0
    checksum: int = 0
    next_length: int = 0
    failure: str | None = None
    is_stopped: bool = False


class _BatchResult(NamedTuple):
    """A batch's logs, and what it added to each of the metrics' sums."""

    logs: Logs
    amounts: list[tf.Tensor]


class DistributedEvaluation:
    """Scores a split on all devices. The chief calls `lead`, and every other worker `follow`.

    Args:
      score_batch: Returns a pair, of which the first is a batch's logs or None.
    """

    def __init__(
        self, batches: PassReader, score_batch: ConcreteFunction, devices: ScoringDevices
    ) -> None:
        self._batches = batches
        self._devices = devices
        self._workers = devices.replicas.workers
        logs = score_batch.structured_outputs[0]
        self._has_logs = logs is not None
        self._pool = DevicePool(
            score_batch,
            devices.devices,
            devices.replicas.whole_variable,
            # aggregate_logs may read a metric, which must then hold the batches so far.
            itemises=self._has_logs,
        )
        self._result_template = _BatchResult(logs, self._pool.sums())
        self._caller = AbandonableCaller()
        self._rate = StepRate()

    def lead(
        self, num_steps: int | None, should_stop: ShouldStop, fold: Callable[[Logs], None]
    ) -> Counts:
        """Scores the split with the other workers, and yields the count of batches so far.

        Args:
          fold: Is given each batch's logs, in the split's order.

        Raises:
          Abandoned: If any worker was stopped.
          CannotDistribute: If a worker failed, or the workers differ.
        """
        request = [self._batches.split, num_steps, self._devices.held_step()]
        self._workers.exchange(["evaluate", request])
        before = [variable.read_value() for variable in self._pool.written]
        try:
            for count, results in self._rounds(num_steps, should_stop):
                for logs, amounts in results:
                    self._add(amounts)
                    fold(logs)
                yield count
        except CannotDistribute:
            for variable, value in zip(self._pool.written, before, strict=True):
                variable.assign(value)
            raise
        for amounts in self._workers.exchange_tensors(self._pool.sums()):
            self._add(amounts)

    def follow(self, num_steps: int | None) -> None:
        """Scores this worker's share of the split, and sends its sums to the chief."""
        heartbeat = self._devices.replicas.heartbeat
        assert heartbeat
        with contextlib.suppress(Abandoned, CannotDistribute):  # The chief has raised them too.
            for _ in self._rounds(num_steps, should_stop=lambda: heartbeat.is_stopping):
                pass
            self._workers.exchange_tensors(self._pool.sums())

    def _add(self, amounts: Sequence[tf.Tensor]) -> None:
        for variable, amount in zip(self._pool.written, amounts, strict=True):
            variable.assign_add(amount)

    def _rounds(
        self, num_steps: int | None, should_stop: ShouldStop
    ) -> Iterator[tuple[int, list[_BatchResult]]]:
        """Yields after each round the count of all workers' batches so far, and its results."""
        workers = self._workers
        self._require_alike()
        self._pool.start()
        open_share = functools.partial(self._batches.share, workers.index, workers.count, num_steps)
        length = 1  # The first batch is by itself, as it writes summaries.
        taken = 0  # By this worker.
        scored = 0  # By all of them.
        with contextlib.closing(self._caller.each(open_share, should_stop)) as share:
            while True:
                own_report, results = self._take_round(
                    share, first=taken, length=length, should_stop=should_stop
                )
                reports = [_Report(*fields) for fields in workers.exchange(own_report)]
                _require_sound(reports)
                taken += length
                scored += sum(report.batches for report in reports)
                yield scored, self._gather_in_order(results)
                has_ended = any(report.batches < length for report in reports)
                if has_ended:
                    return
                length = reports[0].next_length

    def _take_round(
        self,
        share: Iterator[tuple[Batch, int]],
        *,
        first: int,
        length: int,
        should_stop: ShouldStop,
    ) -> tuple[_Report, list[_BatchResult]]:
        """Scores this worker's next `length` batches. There are results only if there are logs."""
        batch_checksums = []
        began = time.monotonic()

        def read() -> Iterator[Batch]:
            for _ in range(length):
                if first and should_stop():
                    raise Abandoned
                batch, checksum = next(share, (None, 0))
                batch_checksums.append(checksum)
                if batch is None:
                    return
                yield batch

        count = 0
        results = []
        try:
            with contextlib.closing(self._pool.map(read(), first)) as submitted:
                for _, future in submitted:
                    outputs = future.result()
                    count += 1
                    if self._has_logs:
                        (logs, _), amounts = outputs
                        results.append(_BatchResult(logs, amounts))
        except Abandoned:
            return _Report(is_stopped=True), []
        except Exception as error:  # The chief meets it again by itself, if it is the split's.
            return _Report(failure=describe_failure(error)), []
        self._rate.measure(length, time.monotonic() - began)
        report = _Report(
            batches=count,
            checksum=hash(tuple(filter(None, batch_checksums))),
            next_length=self._next_length(results),
        )
        return report, results

    def _next_length(self, results: list[_BatchResult]) -> int:
        """Returns how many batches suit a round's time and memory, as many for each device."""
        bytes_each = sum(int(tf.size(leaf)) * leaf.dtype.size for leaf in _leaves(results[:1]))
        fitting = _MAX_LOG_BYTES // max(bytes_each * self._workers.count, 1)
        wanted = min(self._rate.steps_in(_ROUND_SECS), fitting)
        num_devices = len(self._pool)
        return max(wanted // num_devices, 1) * num_devices

    def _gather_in_order(self, own: list[_BatchResult]) -> list[_BatchResult]:
        """Returns every worker's results on the chief, in the split's order, and none elsewhere."""
        if not self._has_logs:
            return []
        if self._workers.count == 1:
            return own
        if not self._workers.is_chief:
            self._workers.exchange_tensors(_leaves(own))
            return []
        of_others = self._workers.exchange_tensors([])[1:]
        by_worker = [own, *map(self._unpack, of_others)]
        rows = itertools.zip_longest(*by_worker)
        return [result for row in rows for result in row if result is not None]

    def _unpack(self, leaves: list[tf.Tensor]) -> list[_BatchResult]:
        """Rebuilds the results that another worker sent as one flat list of tensors."""
        specs = microbatches.spec_of(self._result_template)
        template = tf.nest.flatten(self._result_template, expand_composites=True)
        leaves_each = max(len(_leaves(self._result_template)), 1)
        remaining = iter(leaves)
        results = []
        for _ in range(len(leaves) // leaves_each):
            flat = [None if leaf is None else next(remaining) for leaf in template]
            results.append(tf.nest.pack_sequence_as(specs, flat, expand_composites=True))
        return results

    @functools.cached_property
    def _checksum_of_variables(self) -> checksums.Checksum:
        return checksums.Checksum(self._pool.read)

    def _require_alike(self) -> None:
        """Raises CannotDistribute unless all workers have the same data, metrics and weights."""
        if self._workers.count == 1:
            return
        own = {
            "examples": [self._batches.source_digest, self._batches.batch_size],
            "metrics": [tf.shape(variable).numpy().tolist() for variable in self._pool.written],
            "variables": self._checksum_of_variables(),
        }
        by_worker = self._workers.exchange(own)
        for number, theirs in enumerate(by_worker):
            if "failure" in theirs:
                raise CannotDistribute(f"worker {number} failed ({theirs['failure']})")
            for name, chiefs in by_worker[0].items():
                if chiefs != theirs[name]:
                    raise CannotDistribute(f"worker {number} has other {name} than the chief")


def decline(workers: Workers, failure: str) -> None:
    """Tells the chief why this worker cannot `follow`, in place of doing so."""
    workers.exchange({"failure": failure})


def _require_sound(reports: Sequence[_Report]) -> None:
    """Raises if any worker stopped, failed or saw other batches in a round."""
    if any(report.is_stopped for report in reports):
        raise Abandoned
    for number, report in enumerate(reports):
        if report.failure:
            who = f"worker {number}" if len(reports) > 1 else "a device"
            raise CannotDistribute(f"{who} failed ({report.failure})")
    if len({report.checksum for report in reports}) > 1:
        raise CannotDistribute("its pipeline gives each worker other batches")


def _leaves(nest: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if leaf is not None]
