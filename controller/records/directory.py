"""A run directory, as the launch that holds its lock writes to it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from controller.checkpoints import positions
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.store import CheckpointStore
from controller.errors import Diverged, EpicycleError, RunError
from controller.policy.objective import Objective
from controller.records import config, journal, stored_config
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import Journal
from controller.records.logs import events, split_log
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.records.logs.split_log import EventWriter, SplitLog
from controller.records.ranking import best, claim
from controller.records.ranking.scores import Scores
from controller.records.stop import Stop
from controller.records.timeline import Start, TimelineLog
from controller.records.timesheet import Timesheet
from controller.support import files, locks, secrets
from controller.types import Nest


@dataclasses.dataclass(frozen=True)
class Pruning:
    """The steps of the checkpoints to delete, and what best.json is to list.

    It is decided on the loop's thread, and carried out on the saver's.
    """

    surplus: list[int]
    kept_as_best: list[best.Best]


class RunDirectory:
    """Commits and prunes a launch's checkpoints, and keeps the records in step with them.

    Make it with `opened`. Only one thread at a time may `commit` or `prune`.
    """

    def __init__(
        self,
        *,
        store: CheckpointStore,
        record: Journal,
        logs: Mapping[str, SplitLog],
        timesheet: Timesheet,
        timeline: TimelineLog,
        config_text: str | None,
    ) -> None:
        assert record.retention is not None
        self.path = store.directory
        self.logs = logs
        self.timesheet = timesheet
        self.timeline = timeline
        self.scores = Scores(self.path, record, record.objective)
        self._store = store
        self._journal = record
        self._retention = record.retention
        self._launch = record.launches[-1]
        self._config_text = config_text
        self._listed_as_best = self.scores.listed

    def commit(
        self,
        step: int,
        write: Callable[[str], object],
        state: CheckpointState,
        pruning: Pruning,
        private: Mapping[str, Nest],
        elsewhere: Sequence[Checkpoint],
    ) -> Checkpoint:
        """Saves a checkpoint, and apart from it the `private` tensors, which hold examples.

        Args:
          elsewhere: Checkpoints in another store, whose frozen weights it may share.
        """
        record = self._journal
        try:
            self.timeline.sync()
            for log in self.logs.values():
                log.sync()  # A restart from this checkpoint will not write these rows again.
            if self._config_text is not None and self._config_text != record.config:
                _store_config(self.path, record, self._config_text, self.timesheet)
            content = dataclasses.replace(state, run=record.copy_for_checkpoint()).as_json()
            if private:
                positions.save(self.path, step, private)
            checkpoint = self._store.save(
                step,
                write,
                content,
                self._launch.number,
                surplus=pruning.surplus,
                elsewhere=elsewhere,
            )
            record.has_committed = True
            record.format = checkpoint.format
            _note_last_rows(record, self.logs)
            self._carry_out(pruning)
        except OSError as error:
            raise RunError(f"Could not write to {self.path}: {error}") from error
        return checkpoint

    def pruning(self, new_step: int | None = None) -> Pruning:
        """Decides what to prune once the checkpoint of `new_step` is committed."""
        times = {step: saved.time for step, saved in self._store.checkpoints.items()}
        launches = {step: saved.launch for step, saved in self._store.checkpoints.items()}
        if new_step is not None:
            times[new_step] = time.time()
            launches[new_step] = self._launch.number
        # The claim is read first: an evaluator records its score before it lets go.
        is_claimed = not self._launch.evaluates and claim.is_held(self.path)
        self.refresh_scores()
        unevaluated = self.scores.unevaluated(times) if is_claimed else []
        reasons_to_stay = self.scores.reasons(self._retention, times, unevaluated)
        return Pruning(
            surplus=[step for step, reasons in reasons_to_stay.items() if not reasons],
            kept_as_best=self.scores.list_best(launches, self._retention.keep_best),
        )

    def prune(self) -> None:
        """Deletes the checkpoints that have no reason to stay."""
        with self.timesheet.charging("saving"):
            self._carry_out(self.pruning())

    def _carry_out(self, pruning: Pruning) -> None:
        if pruning.kept_as_best != self._listed_as_best:
            best.write(self.path, pruning.kept_as_best)
            self._listed_as_best = pruning.kept_as_best
        self._store.delete(pruning.surplus)

    def newest(self) -> Checkpoint | None:
        """Returns the checkpoint of the highest step, if there is any."""
        return self._store.checkpoints.get(max(self._store.checkpoints, default=-1))

    def is_among_the_best(self, step: int) -> bool:
        """Returns whether a checkpoint of `step` would be kept for its score."""
        if step not in self.scores.history:
            return False
        ranked = self.scores.rank({*self._store.checkpoints, step})
        return step in ranked[: self._retention.keep_best]

    def refresh_scores(self) -> None:
        """Picks up the scores that a separate evaluator has recorded."""
        if not self._launch.evaluates:
            self.scores.refresh()

    def record_train_steps(self, train_steps: int) -> None:
        """Notes the step at which the run completes. The next write of the journal has it."""
        self._journal.train_steps = train_steps

    def record_stop(self, stop: Stop | None) -> None:
        """Records an early stop, or with None that there is none."""
        self._journal.stop = stop
        self.timesheet.write()

    def record_late_multiplier(self, step: int, multiplier: float) -> None:
        """Records a rate multiplier that was set after the checkpoint of `step` was saved."""
        saved_steps = set(map(str, self._store.checkpoints))
        earlier = self._journal.late_multipliers
        still_needed = {at: earlier[at] for at in earlier if at in saved_steps}
        self._journal.late_multipliers = still_needed | {str(step): multiplier}
        self.timesheet.write()

    def record_stall(self, message: str | None) -> None:
        """Notes that the run makes no progress, or with None that it does again."""
        self._journal.stall = message  # The heartbeat writes it.

    def record_failure(self, error: BaseException) -> None:
        """Records that the launch has ended with this error."""
        self._journal.has_diverged = isinstance(error, Diverged)
        reason = error.message if isinstance(error, EpicycleError) else repr(error)
        self.record_ending(journal.FAILED, reason)

    def record_ending(self, status: str, reason: str | None) -> None:
        """Records how the launch ended. A finished run drops its positions in the data."""
        _note_last_rows(self._journal, self.logs)
        if status in (journal.COMPLETE, journal.STOPPED_EARLY):
            positions.remove_all(self.path)
        if reason:
            reason = secrets.scrubbed(reason)
        self._journal.status = status
        self._journal.reason = reason
        self.timesheet.write()


@contextlib.contextmanager
def opened(
    store: CheckpointStore,
    record: Journal,
    writers: Mapping[str, EventWriter],
    read_step: Callable[[], int],
    launched_with: config.Config | None,
    start: Start | None = None,
    is_unedited: bool = False,
) -> Iterator[RunDirectory]:
    """Opens the directory for a launch, and clears away all that came after the newest checkpoint.

    Args:
      record: The journal, which already lists this launch.
      writers: The writer of each split's events.
      read_step: Returns the trainer's step, for the journal's heartbeat.
      launched_with: The launch's config, if it has one.
      start: The launch's entry in the timeline, if its trainer can be replayed.
      is_unedited: Whether the launch is known to compute what the newest checkpoint's did.
    """
    path = store.directory
    last_step = max(store.checkpoints, default=-1)
    earlier = Journal(launches=record.launches[:-1])

    store.recover()
    positions.remove_after(path, last_step)
    _list_best(store, record)
    with _opened_logs(path, record, earlier, writers, last_step) as logs:
        _note_last_rows(record, logs)
        timeline = TimelineLog(path, earlier, start)
        text_to_store = None
        if launched_with:
            text_to_store = stored_config.at_launch(
                path, record, launched_with, is_unedited=is_unedited
            )
            # These go first, since an evaluator starts once it sees a config.
            folders = launched_with.import_folders
            record.import_folders = [_portable(folder, path) for folder in folders]
            record.made_in = path
        with contextlib.closing(Timesheet(path, record, read_step)) as timesheet:
            if text_to_store:
                _store_config(path, record, text_to_store, timesheet)
            yield RunDirectory(
                store=store,
                record=record,
                logs=logs,
                timesheet=timesheet,
                timeline=timeline,
                config_text=launched_with.text() if launched_with else None,
            )


def change_objective(
    directory: str, objective: Objective | None, launched_with: config.Config
) -> None:
    """Stores another `best_metric` for a finished run, without a launch of the loop."""
    if Journal.read(directory).objective == objective:
        return
    with locks.training_lock(directory):
        record = Journal.read(directory)
        record.set_objective(objective)
        record.config = stored_config.at_launch(directory, record, launched_with)
        config.write_text(directory, record.config)
        record.write(directory)
        _list_best(CheckpointStore(directory), record)


@contextlib.contextmanager
def _opened_logs(
    directory: str,
    record: Journal,
    earlier: Journal,
    writers: Mapping[str, EventWriter],
    last_step: int,
) -> Iterator[dict[str, SplitLog]]:
    """Yields each split's log, cut back to `last_step`. `earlier` lists the earlier launches."""

    def is_saved(row: Row) -> bool:
        return row.step <= last_step

    def stands(row: Row) -> bool:
        return is_saved(row) and earlier.still_stands(row.step, row.launch)

    train_writers = {TRAIN_SPLIT: writers[TRAIN_SPLIT]}
    eval_writers = {split: writer for split, writer in writers.items() if split != TRAIN_SPLIT}
    # A split that was renamed still has scores, which no log of this launch would cut back.
    for split in {objective.split for objective in record.earlier_objectives} - set(writers):
        folder = os.path.join(directory, split)
        if eval_writers and files.exists(folder):
            split_log.cut_back(folder, stands, events_up_to=-1, of_events=events.rows_in(folder))
    with (
        split_log.opened(directory, train_writers, is_saved, events_up_to=last_step) as train_logs,
        split_log.opened(directory, eval_writers, stands) as eval_logs,
    ):
        yield train_logs | eval_logs


def _list_best(store: CheckpointStore, record: Journal) -> None:
    """Writes best.json by the journal as the last launch left it, before any score is cut back."""
    assert record.retention is not None
    before = Journal.read(store.directory)
    launches = {step: saved.launch for step, saved in store.checkpoints.items()}
    scores = Scores(store.directory, before, before.objective)
    listed = scores.list_best(launches, record.retention.keep_best)
    if listed or files.exists(best.best_path(store.directory)):
        best.write(store.directory, listed)


def _note_last_rows(record: Journal, logs: Mapping[str, SplitLog]) -> None:
    record.last_rows = {split: log.last_step for split, log in logs.items()}


def _store_config(directory: str, record: Journal, text: str, timesheet: Timesheet) -> None:
    config.write_text(directory, text)
    record.config = text
    timesheet.write()


def _portable(folder: str, directory: str) -> str:
    """Makes a folder that is inside the run relative to it, so that the run can be moved."""
    is_inside = f"{folder}/".startswith(f"{directory}/")
    return os.path.relpath(folder, directory) if is_inside else folder
