"""Reads what one run has on record, for a comparison with another. It replays nothing."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable

from controller.checkpoints import manifest
from controller.checkpoints.tensors import TensorReader
from controller.errors import ConfigError, EpicycleError
from controller.jobs.run_history import RunHistory
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance
from controller.records.timeline import Timeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class GivenRun:
    """A run to compare, as the API hands it over.

    Attributes:
      open_history: Returns the context in which it can be replayed.
      is_portable: Whether that can be pickled and called in another process, since the run's
        stored config makes all of it.
    """

    directory: str
    open_history: Callable[[], contextlib.AbstractContextManager[RunHistory]]
    is_portable: bool


class RunRecords:
    """The records of one run. For a call of `fit`, they are those up to the end of that call.

    Attributes:
      digests: Those of its weights, by step.
      first_step: The earliest step at which a replay of it can stand.
      last_step: The furthest step that it has reached.
      provenance: That of its newest checkpoint which has one.
      shapes: Those of its model's floating-point variables, by key.
    """

    def __init__(self, run: GivenRun) -> None:
        self.run = run
        self.directory = directory = run.directory
        journal = Journal.read(directory)
        self.timeline = Timeline.read(directory, journal)
        if not self.timeline.starts:
            raise ConfigError(f"No Task has trained in {directory}, so it cannot be compared.")
        rows = curves.read(directory, TRAIN_SPLIT, journal)
        checkpoints, _ = manifest.list_checkpoints(directory)
        reached = [launch.last_step for launch in journal.launches[-1:]]
        saved = [checkpoint.step for checkpoint in checkpoints]
        self.first_step = 0
        self.last_step = max([0, *reached, *saved, *(row.step for row in rows)])
        # If it cannot be replayed, the search will say why.
        with contextlib.suppress(EpicycleError), run.open_history() as history:
            self.first_step = history.first_step
            if history.last_step < self.last_step:  # A later call of `fit` took the other steps.
                self.last_step = history.last_step
                at_end = [each for each in checkpoints if each.step == self.last_step]
                checkpoints = [*reversed(list(history.starting_points(self.last_step))), *at_end]
        self.digests = {
            row.step: row.digest for row in rows if row.digest and row.step <= self.last_step
        }
        self.provenance = next(filter(None, map(Provenance.of, reversed(checkpoints))), None)
        self.shapes = _shapes_in(checkpoints[-1]) if checkpoints else {}


def require_related(first: RunRecords, second: RunRecords) -> None:
    """Refuses two runs whose models have too little in common for a comparison to say anything.

    They are related if half of their weights have the same shapes, or if the same layers have been
    resized for the same data.
    """
    if not (first.shapes and second.shapes):
        return
    shared = collections.Counter(first.shapes.values()) & collections.Counter(
        second.shapes.values()
    )
    larger = max(len(first.shapes), len(second.shapes))
    if 2 * shared.total() >= larger:
        return
    has_shared_keys = 2 * len(first.shapes.keys() & second.shapes.keys()) >= larger
    if has_shared_keys and _training_features(first) == _training_features(second):
        return
    raise ConfigError(
        f"{first.directory} and {second.directory} train unrelated models: of their "
        f"{len(first.shapes)} and {len(second.shapes)} weights, {shared.total()} have the same "
        "shape. --mode=compare sets any runs' scores and settings side by side."
    )


def _training_features(records: RunRecords) -> str | None:
    data = records.provenance.data.get(TRAIN_SPLIT) if records.provenance else None
    return data.features if data else None


def _shapes_in(checkpoint: manifest.Checkpoint) -> dict[str, tuple[int, ...]]:
    reader = TensorReader(checkpoint.prefix)
    return {
        key: tuple(shape)
        for key, shape in reader.shapes.items()
        if key.startswith("model/") and reader.dtypes[key].is_floating
    }
