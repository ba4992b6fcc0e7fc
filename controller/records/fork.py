"""Starts a run directory from a step of another. It reads the parent, and never writes there."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.records import replays, status
from controller.records.config import Config, config_path
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, Row, metrics_path
from controller.records.ranking.scores import Scores
from controller.records.timeline import Timeline
from controller.support import files, locks

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Fork:
    """A fork that has yet to be made.

    Attributes:
      parent: The run directory that it is forked from.
      config: The text with which the parent went on from `step`, if that is known.
    """

    parent: str
    step: int
    config: str | None

    def best_steps(self, after: int = -1) -> list[int]:
        """Returns the parent's checkpoints `after` a step that were its best as of the fork's."""
        record = Journal.read(self.parent)
        scores = Scores(
            self.parent, record, record.objective, within=range(after + 1, self.step + 1)
        )
        ranked = scores.rank(manifest.committed_steps(self.parent))
        keep_best = record.retention.keep_best if record.retention else 0
        return [step for step in ranked[:keep_best] if step != self.step]

    def write(self, directory: str, checkpoint: Checkpoint) -> Journal:
        """Writes all but the checkpoint, which commits the fork. Returns the fork's journal."""
        record = Journal.read(self.parent)
        timeline = Timeline.read(self.parent, record)
        splits = (TRAIN_SPLIT, *record.eval_splits)
        last_rows = {split: self._copy_rows(split, directory) for split in splits}
        timeline.up_to(self.step).write(directory)
        if self.config:
            files.replace(config_path(directory), self.config.encode())
        own_record = Journal(
            format=checkpoint.format,
            has_committed=True,
            eval_splits=record.eval_splits,
            import_folders=[os.path.join(self.parent, folder) for folder in record.import_folders],
            objective=record.objective,
            retention=record.retention,
            config=self.config,
            last_rows=last_rows,
            late_multipliers=self._late_multipliers(record, timeline),
            parent={"model_dir": self.parent, "step": self.step},
        )
        own_record.write(directory)
        return own_record

    def _copy_rows(self, split: str, directory: str) -> int:
        """Copies a split's rows up to the fork's step, and returns the step of the last or -1."""
        rows = _rows_up_to(self.parent, split, self.step)
        files.make_directory(os.path.join(directory, split))
        files.replace(metrics_path(directory, split), b"".join(row.line() for row in rows))
        return rows[-1].step if rows else -1

    def _late_multipliers(self, record: Journal, timeline: Timeline) -> dict[str, float]:
        """Returns the multiplier that hooks may have set after the parent saved this step."""
        key = str(self.step)
        if key in record.late_multipliers:
            return {key: record.late_multipliers[key]}
        if self.step in timeline.rates:
            return {key: timeline.rates[self.step].of_hooks}
        return {}


def plan(parent: str, wanted: str | None, directory: str) -> Fork | None:
    """Returns the fork to make, or None if `directory` holds it already.

    It does not start TensorFlow.

    Args:
      wanted: "best", "latest" or a step. None means the best if there is one, or else the latest.
    """
    if directory == parent:
        raise ConfigError("A fork needs a --model_dir of its own.")
    wanted_step = None if wanted in (None, "best", "latest") else str(wanted)
    if _is_made_already(directory, parent, wanted_step):
        return None
    step = _choose_step(parent, wanted)
    timeline = Timeline.read(parent, Journal.read(parent))
    if not timeline.starts:
        return Fork(parent, step, config=None)
    text = timeline.launch_going_on_from(step).config
    last_text = timeline.starts[-1].config
    if text and last_text and not Config.parse(last_text).trains_like(Config.parse(text)):
        _log.info("The parent's settings changed later. These are those of step %d.", step)
    return Fork(parent, step, config=text)


@contextlib.contextmanager
def removed_if_refused(directory: str) -> Iterator[None]:
    """Removes what the block has put in `directory`, if it raises before a launch is on record."""
    was_there = files.exists(directory)
    names_before = set(files.list_names(directory))
    try:
        yield
    except Exception:
        if not (locks.has_trainer(directory) or Journal.read(directory).launches):
            for name in set(files.list_names(directory)) - names_before:
                files.remove(os.path.join(directory, name))
            if not was_there:
                files.remove(directory)
        raise


def _is_made_already(directory: str, parent: str, wanted_step: str | None) -> bool:
    """Returns whether `directory` holds this fork, and raises if it holds another run."""
    record = Journal.read(directory)
    step = record.parent.get("step") if record.parent else None
    saved_steps = manifest.committed_steps(directory)
    # A fork is made once it has the checkpoint of its step, which is copied last.
    has_its_checkpoint = bool(saved_steps) if step is None else step in saved_steps
    if not (record.launches or has_its_checkpoint):
        return False
    is_same_step = wanted_step is None or int(wanted_step) == step
    if not (is_same_step and _is_fork_of(directory, record, parent)):
        raise ConfigError(
            f"{directory} holds another run. Give the fork a new --model_dir, or leave out "
            "--fork_from to go on with that run."
        )
    if step is not None and _has_other_digests(directory, parent, up_to=step):
        raise ConfigError(
            f"{parent} has been trained anew since {directory} was forked from it. Give the fork a "
            "new --model_dir, or leave out --fork_from to go on with the old one."
        )
    _log.info("%s is the fork of step %d, and goes on.", directory, step)
    return True


def _is_fork_of(directory: str, record: Journal, parent: str) -> bool:
    if record.parent is None:
        return False
    if record.parent["model_dir"] == parent:
        return True
    # The project may have been moved. A fork has its parent's rows, with their times.
    splits = (TRAIN_SPLIT, *record.eval_splits)
    ours = _row_times(directory, splits, before=record.parent["step"])
    theirs = _row_times(parent, splits, before=record.parent["step"])
    has_same_name = os.path.basename(record.parent["model_dir"]) == os.path.basename(parent)
    return ours == theirs and bool(ours or has_same_name)


def _has_other_digests(directory: str, parent: str, up_to: int) -> bool:
    """Returns whether the parent now records other weights for a step that the fork took over."""
    ours = {row.step: row.digest for row in _rows_up_to(directory, TRAIN_SPLIT, up_to)}
    theirs = [row for row in _rows_up_to(parent, TRAIN_SPLIT, up_to) if row.digest]
    return any(ours.get(row.step) not in (None, row.digest) for row in theirs)


def _row_times(directory: str, splits: Sequence[str], before: int) -> list[tuple[int, float]]:
    rows = [row for split in splits for row in _rows_up_to(directory, split, before - 1)]
    return [(row.step, row.time) for row in rows]


def _rows_up_to(directory: str, split: str, step: int) -> list[Row]:
    record = Journal.read(directory)
    rows = [row for row in curves.read(directory, split, record) if row.step <= step]
    if split == TRAIN_SPLIT:
        return rows
    return [row for row in rows if record.still_stands(row.step, row.launch)]


def _choose_step(parent: str, wanted: str | None) -> int:
    if not (Journal.read(parent).launches or manifest.committed_steps(parent)):
        raise ConfigError(f"There is no run in {parent}. Check --fork_from.")
    report = status.gather(parent)
    if wanted not in (None, "best", "latest"):
        step = int(str(wanted))
        replays.require_step(parent, step)
        return step
    for name in ("best", "latest"):
        if wanted in (None, name) and report[f"{name}_step"] is not None:
            return report[f"{name}_step"]
    raise ConfigError(f"{parent} has no {wanted or 'usable'} checkpoint.")
