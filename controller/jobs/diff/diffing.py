"""Compares two runs by their records and by replays, and returns the report."""

import dataclasses

import numpy as np

from controller.jobs.diff import causes, differences
from controller.jobs.diff.parting import Digests, Search
from controller.jobs.diff.run_records import GivenRun, RunRecords, require_related
from controller.types import Json


def diff(this_run: GivenRun, other_run: GivenRun) -> dict[str, Json]:
    """Returns what differs between two runs, the step at which their weights part, and why."""
    this = RunRecords(this_run)
    other = RunRecords(other_run)
    require_related(this, other)
    digests = Digests.of(this, other)
    end = min(this.last_step, other.last_step)

    search = Search(this, other)
    found = None
    first = digests.same_at or 0
    # The digests also cover moving averages and leave out frozen weights. So they can differ where
    # the weights do not, and then the search goes on to the last step that both runs took.
    for last in (digests.differ_at or end, end):
        if first < last and not (found or search.failures):
            found = search.between(first, last)
            first = last

    cause = None
    if found:
        with np.errstate(all="ignore"):  # A run that went wrong has values that overflow.
            cause = dataclasses.asdict(causes.find(*found))
    same_through = digests.same_at if search.same_through is None else search.same_through
    if found:
        same_through = found[0].step - 1 if found[0].step else None
    return {
        "this": {"model_dir": this.directory, "last_step": this.last_step},
        "other": {"model_dir": other.directory, "last_step": other.last_step},
        "differences": [dataclasses.asdict(each) for each in differences.between(this, other)],
        "digests": dataclasses.asdict(digests),
        "same_through": same_through,
        "first_step": found[0].step if found else None,
        "cause": cause,
        "is_proven": search.is_proven and not search.failures,
        "not_replayable": {failure.directory: failure.reason for failure in search.failures},
        "replayed": [dataclasses.asdict(each) for each in search.replayed],
    }
