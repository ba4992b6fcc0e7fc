"""Finds the first step at which two runs' weights part, by the digests and then by replays.

One run is replayed through the stretch where the digests part, and gives a digest for each step.
The other follows until its own differs, and measures that step. Then the first measures it too,
from a bookmark at the start of the stretch. Only one trainer is ever in memory.
"""

import dataclasses
import logging
import tempfile

from controller.jobs.diff import passes, processes
from controller.jobs.diff.passes import Failure, Request, Result, Snapshot
from controller.jobs.diff.run_records import RunRecords

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Digests:
    """What the recorded digests show.

    Attributes:
      differ_at: The first step at which both runs have one, and they differ.
      same_at: The last such step before that, at which they are the same.
    """

    same_at: int | None
    differ_at: int | None

    @classmethod
    def of(cls, this: RunRecords, other: RunRecords) -> "Digests":
        shared = sorted(this.digests.keys() & other.digests.keys())
        differ_at = next((at for at in shared if this.digests[at] != other.digests[at]), None)
        same = [at for at in shared if differ_at is None or at < differ_at]
        return cls(same_at=max(same, default=None), differ_at=differ_at)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replayed:
    """One replay of a run, from step `first` to step `last`."""

    model_dir: str
    first: int
    last: int


class Search:
    """Replays two runs to find where they part.

    Attributes:
      replayed: Each replay so far.
      failures: Why a run could not be replayed, if one could not.
      is_proven: Whether recorded digests have confirmed the replays of both runs.
      same_through: The last step up to which the replays had the same weights.
    """

    def __init__(self, this: RunRecords, other: RunRecords) -> None:
        self.replayed: list[Replayed] = []
        self.failures: list[Failure] = []
        self.is_proven = True
        self.same_through: int | None = None
        self._this = this
        self._other = other

    def between(self, first: int, last: int) -> tuple[Snapshot, Snapshot] | None:
        """Returns this run and the other at the first step of a stretch at which they differ."""
        latest = max(self._this, self._other, key=lambda records: records.first_step)
        if latest.first_step <= first:
            return self._replay_both(first, last)
        # A later call of `fit`, or a fork of one, cannot go back to where the digests agree.
        if latest.first_step < last:
            found = self._replay_both(latest.first_step, last)
            if found is None or found[0].record:
                return found
        reason = (
            f"This call of fit cannot go back before step {latest.first_step:,}. Compare the "
            "history.run of an earlier call, or of the run that it was forked from."
        )
        self.failures.append(Failure(latest.directory, reason))
        return None

    def _replay_both(self, first: int, last: int) -> tuple[Snapshot, Snapshot] | None:
        """Searches a stretch that both runs can replay, each in the process that it needs."""
        this, other = self._this, self._other
        is_this_apart = processes.needs_own_process(this, first, beside=None)
        is_other_apart = processes.needs_own_process(
            other, first, beside=None if is_this_apart else this
        )
        # The leader is replayed twice, so it is the one that needs no new process.
        if is_this_apart and not is_other_apart:
            found = self._search(_Side(other, False), _Side(this, True), first, last)
            return found and (found[1], found[0])
        return self._search(_Side(this, is_this_apart), _Side(other, is_other_apart), first, last)

    def _search(
        self, leader: "_Side", follower: "_Side", first: int, last: int
    ) -> tuple[Snapshot, Snapshot] | None:
        with tempfile.TemporaryDirectory(prefix="epicycle-diff-") as bookmarks:
            ask_leader = Request(
                run=leader.records.run, first=first, last=last, bookmarks=bookmarks
            )
            led = self._pass(leader, ask_leader)
            if led is None:
                return None
            reached = max(led.digests)
            request = Request(
                run=follower.records.run, first=first, last=reached, rival=led.digests
            )
            followed = self._pass(follower, request)
            if followed is None:
                return None
            self.is_proven = self.is_proven and led.is_proven and followed.is_proven
            if followed.snapshot is None:
                self.same_through = max(followed.digests)
                return None
            step = followed.snapshot.step
            record = followed.snapshot.record
            ask_again = dataclasses.replace(
                ask_leader,
                last=step,
                rival=followed.digests,
                rival_batch=record.batch if record else None,
            )
            again = self._pass(leader, ask_again)
        if again is None:
            return None
        if again.snapshot is None or again.digests.get(step) != led.digests[step]:
            reason = "Two replays of it gave different weights."
            self.failures.append(Failure(leader.records.directory, reason))
            return None
        return again.snapshot, followed.snapshot

    def _pass(self, side: "_Side", request: Request) -> Result | None:
        directory = side.records.directory
        if side.is_apart:
            _log.info("Going through %s, in a process with its own threads and code.", directory)
            outcome = processes.run_elsewhere(request, side.records)
        else:
            _log.info("Going through %s.", directory)
            outcome = passes.run(request)
        if isinstance(outcome, Failure):
            self.failures.append(outcome)
            return None
        replayed = Replayed(model_dir=directory, first=outcome.began_at, last=outcome.ended_at)
        self.replayed.append(replayed)
        return outcome


@dataclasses.dataclass(frozen=True)
class _Side:
    """One of the runs, and whether it is replayed in another process."""

    records: RunRecords
    is_apart: bool
