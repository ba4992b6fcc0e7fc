"""A run directory, as the launch that holds its lock writes to it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from controller.checkpoints import positions
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import Diverged, EpicycleError, RunError
from controller.records import config, journal, stored_config
from controller.records.checkpoint_state import CheckpointState
from controller.records.logs import events, split_log
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.records.ranking import best, claim
from controller.records.ranking.scores import Scores
from controller.records.stop import Stop
from controller.records.timeline import Start, TimelineLog
from controller.records.timesheet import Timesheet
from controller.support import files, secrets


@dataclasses.dataclass(frozen=True)
class Pruning:
    """Decided on the loop's thread, and carried out on the saver's."""

    surplus: list[int]
    kept_as_best: list[best.Best]


class RunDirectory:
    """Make it with `opened`. One thread at a time may `commit` or `prune`."""

    def __init__(
        self,
        store: CheckpointStore,
        record: journal.Journal,
        logs: Mapping[str, split_log.SplitLog],
        timesheet: Timesheet,
        timeline: TimelineLog,
        config_text: str | None,
    ) -> None:
        assert record.retention is not None
        self.path, self.logs, self.timesheet = store.directory, logs, timesheet
        self.timeline = timeline
        self.scores = Scores(self.path, record, record.objective)
        self._store, self._journal, self._retention = store, record, record.retention
        self._launch, self._config_text = record.launches[-1], config_text
        self._listed = self.scores.listed

    def commit(
        self,
        step: int,
        write: Callable[[str], object],
        state: CheckpointState,
        pruning: Pruning,
        private: Mapping[str, Any],
    ) -> Checkpoint:
        """Saves a checkpoint, and apart from it the `private` tensors, which hold examples."""
        record = self._journal
        try:
            self.timeline.sync()
            for log in self.logs.values():
                log.sync()  # A restart from this checkpoint will not write these rows again.
            if self._config_text not in (None, record.config):
                _store_config(self.path, record, self._config_text, self.timesheet)
            content = dataclasses.replace(state, run=record.copy_for_checkpoint()).as_json()
            if private:
                positions.save(self.path, step, private)
            checkpoint = self._store.save(step, write, content, self._launch.number)
            record.has_committed, record.format = True, checkpoint.format
            _note_last_rows(record, self.logs)
            self._carry_out(pruning)
        except OSError as error:
            raise RunError(f"Could not write to {self.path}: {error}") from error
        return checkpoint

    def pruning(self, new_step: int | None = None) -> Pruning:
        """For once the checkpoint of `new_step` is committed."""
        times = {step: each.time for step, each in self._store.checkpoints.items()}
        launches = {step: each.launch for step, each in self._store.checkpoints.items()}
        if new_step is not None:
            times[new_step], launches[new_step] = time.time(), self._launch.number
        # The claim is read first: an evaluator records its score before it lets go.
        is_claimed = not self._launch.evaluates and claim.is_held(self.path)
        self.refresh_scores()
        unevaluated = self.scores.unevaluated(times) if is_claimed else []
        reasons = self.scores.reasons(self._retention, times, unevaluated)
        return Pruning(
            [step for step, why in reasons.items() if not why],
            self.scores.list_best(launches, self._retention.keep_best),
        )

    def prune(self) -> None:
        with self.timesheet.charging("saving"):
            self._carry_out(self.pruning())

    def _carry_out(self, pruning: Pruning) -> None:
        if pruning.kept_as_best != self._listed:
            best.write(self.path, pruning.kept_as_best)
            self._listed = pruning.kept_as_best
        self._store.delete(pruning.surplus)

    def newest(self) -> Checkpoint | None:
        return self._store.checkpoints.get(max(self._store.checkpoints, default=-1))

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

    def record_late_multiplier(self, step: int, multiplier: float) -> None:
        kept = set(map(str, self._store.checkpoints))
        earlier = {at: each for at, each in self._journal.late_multipliers.items() if at in kept}
        self._journal.late_multipliers = earlier | {str(step): multiplier}
        self.timesheet.write()

    def record_stall(self, message: str | None) -> None:
        self._journal.stall = message  # The heartbeat writes it.

    def record_failure(self, error: BaseException) -> None:
        self._journal.has_diverged = isinstance(error, Diverged)
        reason = error.message if isinstance(error, EpicycleError) else repr(error)
        self.record_ending(journal.FAILED, reason)

    def record_ending(self, status: str, reason: str | None) -> None:
        _note_last_rows(self._journal, self.logs)
        if status in (journal.COMPLETE, journal.STOPPED_EARLY):
            positions.remove_all(self.path)
        self._journal.status, self._journal.reason = status, reason and secrets.scrubbed(reason)
        self.timesheet.write()


@contextlib.contextmanager
def opened(
    store: CheckpointStore,
    record: journal.Journal,
    writers: Mapping[str, Any],
    read_step: Callable[[], int],
    launched_with: config.Config | None,
    start: Start | None = None,
) -> Iterator[RunDirectory]:
    """Clears away all that came after the newest checkpoint. `record` lists this launch."""
    path, last = store.directory, max(store.checkpoints, default=-1)
    earlier = journal.Journal(launches=record.launches[:-1])

    def stands(row: Row) -> bool:
        return row.step <= last and earlier.still_stands(row.step, row.launch)

    store.recover()
    positions.remove_after(path, last)
    _list_best(store, record)
    of_evaluation = {split: each for split, each in writers.items() if split != TRAIN_SPLIT}
    of_training = {TRAIN_SPLIT: writers[TRAIN_SPLIT]}
    # A split that was renamed still has scores, which no log of this launch would cut back.
    for split in {each.split for each in record.earlier_objectives} - set(writers):
        if of_evaluation and files.exists(folder := os.path.join(path, split)):
            split_log.cut_back(folder, stands, -1, events.rows_in(folder))
    with (
        split_log.opened(path, of_training, lambda row: row.step <= last, last) as train_log,
        split_log.opened(path, of_evaluation, stands) as eval_logs,
    ):
        logs = train_log | eval_logs
        _note_last_rows(record, logs)
        timeline = TimelineLog(path, earlier, start)
        text = launched_with and stored_config.at_launch(path, record, launched_with)
        if launched_with:  # These go first, since an evaluator starts once it sees a config.
            record.import_folders = [_portable(each, path) for each in launched_with.import_folders]
            record.made_in = path
        with contextlib.closing(Timesheet(path, record, read_step)) as timesheet:
            if text:
                _store_config(path, record, text, timesheet)
            own = launched_with.text() if launched_with else None
            yield RunDirectory(store, record, logs, timesheet, timeline, own)


def _list_best(store: CheckpointStore, record: journal.Journal) -> None:
    """By the journal as the last launch left it, before any score is cut back."""
    assert record.retention is not None
    before = journal.Journal.read(store.directory)
    launches = {step: each.launch for step, each in store.checkpoints.items()}
    scores = Scores(store.directory, before, before.objective)
    listed = scores.list_best(launches, record.retention.keep_best)
    if listed or files.exists(best.best_path(store.directory)):
        best.write(store.directory, listed)


def _note_last_rows(record: journal.Journal, logs: Mapping[str, split_log.SplitLog]) -> None:
    record.last_rows = {split: log.last_step for split, log in logs.items()}


def _store_config(directory: str, record: journal.Journal, text: str, timesheet: Timesheet) -> None:
    config.write_text(directory, text)
    record.config = text
    timesheet.write()


def _portable(folder: str, directory: str) -> str:
    is_inside = f"{folder}/".startswith(f"{directory}/")
    return os.path.relpath(folder, directory) if is_inside else folder
