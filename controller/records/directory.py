"""A run directory, as the launch that holds its lock writes to it."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import RunError
from controller.records import claim, journal, split_log
from controller.records.config import Config
from controller.records.metrics import TRAIN_SPLIT, Row
from controller.records.scores import Scores
from controller.records.stop import Stop
from controller.records.timesheet import Timesheet

_log = logging.getLogger("epicycle")


class RunDirectory:
    """Make it with `opened`. One thread at a time may `commit` or `prune`."""

    def __init__(
        self,
        store: CheckpointStore,
        record: journal.Journal,
        logs: Mapping[str, split_log.SplitLog],
        timesheet: Timesheet,
    ) -> None:
        assert record.retention is not None
        self.path, self.logs, self.timesheet = store.directory, logs, timesheet
        self.scores = Scores(self.path, record, record.objective)
        self._store, self._journal, self._retention = store, record, record.retention
        self._launch = record.launches[-1]

    def commit(
        self, step: int, write: Callable[[str], object], state: Any, surplus: list[int]
    ) -> Checkpoint:
        try:
            for log in self.logs.values():
                log.sync()  # A restart from this checkpoint will not write these rows again.
            checkpoint = self._store.save(step, write, state, self._launch.number)
            self._journal.has_committed, self._journal.format = True, checkpoint.format
            self._store.delete(surplus)
        except OSError as error:
            raise RunError(f"Could not write to {self.path}: {error}") from error
        return checkpoint

    def surplus(self, new_step: int | None = None) -> list[int]:
        """The checkpoints that no rule keeps, once that of `new_step` is committed."""
        times = {step: checkpoint.time for step, checkpoint in self._store.checkpoints.items()}
        if new_step is not None:
            times[new_step] = time.time()
        # The claim is read first: an evaluator records its score before it lets go.
        is_claimed = not self._launch.evaluates and claim.is_held(self.path)
        self.refresh_scores()
        unevaluated = self.scores.unevaluated(times) if is_claimed else []
        reasons = self._retention.reasons(times, self.scores.rank(times), unevaluated)
        return [step for step, why in reasons.items() if not why]

    def prune(self) -> None:
        with self.timesheet.charging("saving"):
            self._store.delete(self.surplus())

    def is_among_the_best(self, step: int) -> bool:
        if step not in self.scores.history:
            return False
        ranked = self.scores.rank({*self._store.checkpoints, step})
        return step in ranked[: self._retention.keep_best]

    def refresh_scores(self) -> None:
        """Picks up those of a separate evaluator."""
        if not self._launch.evaluates:
            self.scores.refresh()

    def record_stop(self, stop: Stop | None) -> None:
        self._journal.stop = stop
        self.timesheet.write()

    def record_ending(self, status: str, reason: str | None) -> None:
        self._journal.status, self._journal.reason = status, reason
        self.timesheet.write()


@contextlib.contextmanager
def opened(
    store: CheckpointStore,
    record: journal.Journal,
    writers: Mapping[str, Any],
    read_step: Callable[[], int],
    config: Config | None,
) -> Iterator[RunDirectory]:
    """Clears away all that came after the newest checkpoint. `record` lists this launch."""
    path, last = store.directory, max(store.checkpoints, default=-1)
    earlier = journal.Journal(launches=record.launches[:-1])

    def stands(row: Row) -> bool:
        return row.step <= last and earlier.still_stands(row.step, row.launch)

    store.recover()
    of_evaluation = {split: each for split, each in writers.items() if split != TRAIN_SPLIT}
    of_training = {TRAIN_SPLIT: writers[TRAIN_SPLIT]}
    with (
        split_log.opened(path, of_training, lambda row: row.step <= last, last) as train_log,
        split_log.opened(path, of_evaluation, stands) as eval_logs,
    ):
        if config:  # The folders go first, since an evaluator starts as soon as it sees a config.
            record.import_folders = [_portable(each, path) for each in config.import_folders]
        with contextlib.closing(Timesheet(path, record, read_step)) as timesheet:
            if config:
                _store_config(config, path)
            yield RunDirectory(store, record, train_log | eval_logs, timesheet)


def _store_config(config: Config, directory: str) -> None:
    earlier = Config.read(directory)
    if earlier and (changes := config.changes_from(earlier)):
        _log.info("The config has changed:%s", "".join(f"\n  {each}" for each in changes))
    config.write(directory)


def _portable(folder: str, directory: str) -> str:
    is_inside = f"{folder}/".startswith(f"{directory}/")
    return os.path.relpath(folder, directory) if is_inside else folder
