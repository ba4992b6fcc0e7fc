"""Replays a stretch of one run. What goes in and comes out can be pickled for another process."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from controller.checkpoints import manifest
from controller.errors import EpicycleError
from controller.jobs.diff import batch_rows
from controller.jobs.diff.run_records import GivenRun
from controller.jobs.measuring.meter import StepMeter
from controller.jobs.measuring.record import LayerInfo, Output, StepRecord
from controller.jobs.replayer import Replayer, replaying
from controller.jobs.run_history import RunHistory
from controller.support.messages import describe_failure


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A stretch to go through step by step.

    Attributes:
      first: The step to begin at, where the weights are thought to be the same.
      last: The step to end at.
      rival: The other run's digests by step. The pass ends at the first that is not its own, and
        measures that step. With None it only collects digests.
      rival_batch: The other run's batch in the step that will be measured, if that is known.
      bookmarks: A folder in which to save step `first`, and from which to begin if that is there.
    """

    run: GivenRun
    first: int
    last: int
    rival: Mapping[int, int] | None = None
    rival_batch: Mapping[str, np.ndarray] | None = None
    bookmarks: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A run at the step where it parts from the other.

    Attributes:
      record: The step, unless the weights differ before any step of the stretch.
      outputs: What each layer gave in that step.
      examples: By row, the names of the batch's examples, or of some if it is large.
    """

    step: int
    layers: Sequence[LayerInfo]
    weights: Mapping[str, np.ndarray]
    record: StepRecord | None = None
    outputs: Sequence[Output] = ()
    examples: Mapping[int, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What a pass found.

    Attributes:
      digests: Those of the weights at each step of the stretch that it reached.
      began_at, ended_at: The steps between which it replayed.
      is_proven: Whether a recorded digest has confirmed it.
    """

    digests: Mapping[int, int]
    snapshot: Snapshot | None
    began_at: int
    ended_at: int
    is_proven: bool


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a run cannot be replayed today."""

    directory: str
    reason: str


def run(request: Request) -> Result | Failure:
    """Replays the stretch. Any error of the run's code is a finding of the report, and no crash."""
    try:
        with request.run.open_history() as history:
            return _replay(history, request)
    except EpicycleError as error:
        reason = error.message.replace(" Nothing was written.", "")
    except Exception as error:
        reason = describe_failure(error)
    return Failure(request.run.directory, reason)


def _replay(history: RunHistory, request: Request) -> Result:
    if request.bookmarks:
        history.bookmarks, _ = manifest.list_checkpoints(request.bookmarks)
    end = history.next_digest_step(request.last) or request.last
    with replaying(history, not_after=request.first, end=end) as replayer:
        began_at = replayer.step
        replayer.advance(request.first)
        if request.bookmarks and began_at < request.first:
            replayer.save(request.bookmarks)
        meter = StepMeter(replayer)
        digests, snapshot = _step_through(replayer, meter, request)
        # A second pass is checked against the digests of the first, which was proven.
        is_second_pass = request.bookmarks is not None and request.rival is not None
        needs_proof = not (is_second_pass or meter.has_diverged)
        proof_step = history.next_digest_step(replayer.step) if needs_proof else None
        if proof_step:
            replayer.advance(proof_step)  # This raises if the replay is not the run.
        return Result(
            digests=digests,
            snapshot=snapshot,
            began_at=began_at,
            ended_at=replayer.step,
            is_proven=proof_step is not None,
        )


def _step_through(
    replayer: Replayer, meter: StepMeter, request: Request
) -> tuple[dict[int, int], Snapshot | None]:
    """Returns each step's digest, and a snapshot if the weights part from the rival's."""
    digests = {}
    while True:
        step = replayer.step
        digests[step] = meter.digest()
        if request.rival is not None and request.rival[step] != digests[step]:
            return digests, _snapshot(meter, step, request)
        if step >= request.last or meter.has_diverged:
            return digests, None
        meter.take_step()


def _snapshot(meter: StepMeter, step: int, request: Request) -> Snapshot:
    if step == request.first:
        return Snapshot(step=step, layers=meter.layers(), weights=meter.weights())
    outputs: list[Output] = []
    record = meter.measure(outputs.append)
    rows = batch_rows.worth_naming(record.batch, request.rival_batch)
    return Snapshot(
        step=step,
        layers=record.layers,
        weights=record.after,
        record=record,
        outputs=outputs,
        examples=meter.name_examples(rows),
    )
