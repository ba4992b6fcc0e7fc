"""Starts a run directory from a step of another. It reads the parent, and never writes there."""

import dataclasses
import logging
import os

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.records import config, replays, status
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, Row, metrics_path
from controller.records.ranking.scores import Scores
from controller.records.timeline import Timeline
from controller.support import files

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Fork:
    """`config` is the text with which the parent went on from `step`, if that is known."""

    parent: str
    step: int
    config: str | None

    def best_steps(self) -> list[int]:
        """Returns the parent's checkpoints that were its best as of the fork's step."""
        record = Journal.read(self.parent)
        scores = Scores(self.parent, record, record.objective, range(self.step + 1))
        ranked = scores.rank(manifest.committed_steps(self.parent))
        keep_best = record.retention.keep_best if record.retention else 0
        return [step for step in ranked[:keep_best] if step != self.step]

    def write(self, directory: str, checkpoint: Checkpoint) -> Journal:
        """All but the checkpoint, which commits the fork."""
        record = Journal.read(self.parent)
        timeline, last_rows = Timeline.read(self.parent, record), {}
        for split in (TRAIN_SPLIT, *record.eval_splits):
            rows = _rows_up_to(self.parent, split, self.step)
            files.make_directory(os.path.join(directory, split))
            files.replace(metrics_path(directory, split), b"".join(row.line() for row in rows))
            last_rows[split] = rows[-1].step if rows else -1
        timeline.up_to(self.step).write(directory)
        if self.config:
            files.replace(config.config_path(directory), self.config.encode())
        at, late = str(self.step), {}  # Hooks may have set a multiplier after the save.
        if at in record.late_multipliers:
            late[at] = record.late_multipliers[at]
        elif self.step in timeline.rates:
            late[at] = timeline.rates[self.step].of_hooks
        own = Journal(
            format=checkpoint.format,
            has_committed=True,
            eval_splits=record.eval_splits,
            import_folders=[os.path.join(self.parent, each) for each in record.import_folders],
            objective=record.objective,
            retention=record.retention,
            config=self.config,
            last_rows=last_rows,
            late_multipliers=late,
            parent={"model_dir": self.parent, "step": self.step},
        )
        own.write(directory)
        return own


def plan(parent: str, wanted: str | None, directory: str) -> Fork | None:
    """None if `directory` holds that fork already. It does not start TensorFlow."""
    if directory == parent:
        raise ConfigError("A fork needs a --model_dir of its own.")
    own = Journal.read(directory)
    step, saved = (own.parent or {}).get("step"), manifest.committed_steps(directory)
    # A fork is made once it has the checkpoint of its step, which is copied last.
    if own.launches or (saved and (step is None or step in saved)):
        is_same_step = wanted in (None, "best", "latest") or int(str(wanted)) == step
        if is_same_step and _is_fork_of(directory, own, parent):
            _log.info("%s is the fork of step %d, and goes on.", directory, step)
            return None
        raise ConfigError(
            f"{directory} holds another run. Give the fork a new --model_dir, or leave out "
            "--fork_from to go on with that run."
        )
    step, record = _step_of(parent, wanted), Journal.read(parent)
    timeline = Timeline.read(parent, record)
    text = timeline.launch_going_on_from(step).config if timeline.starts else None
    if text and (last := timeline.starts[-1].config):
        then, now = (config.Config.parse(each).for_weights() for each in (text, last))
        if then != now:
            _log.info("The parent's settings changed later. These are those of step %d.", step)
    return Fork(parent, step, text)


def _is_fork_of(directory: str, own: Journal, parent: str) -> bool:
    if own.parent is None:
        return False
    if own.parent["model_dir"] == parent:
        return True
    # The project may have been moved. A fork has its parent's rows, with their times.
    step, splits = own.parent["step"], (TRAIN_SPLIT, *own.eval_splits)
    ours, theirs = (
        [(row.step, row.time) for split in splits for row in _rows_up_to(run, split, step - 1)]
        for run in (directory, parent)
    )
    has_same_name = os.path.basename(own.parent["model_dir"]) == os.path.basename(parent)
    return ours == theirs and bool(ours or has_same_name)


def _rows_up_to(directory: str, split: str, step: int) -> list[Row]:
    record = Journal.read(directory)
    return [
        row
        for row in curves.read(directory, split, record)
        if row.step <= step
        if split == TRAIN_SPLIT or record.still_stands(row.step, row.launch)
    ]


def _step_of(parent: str, wanted: str | None) -> int:
    if not (Journal.read(parent).launches or manifest.committed_steps(parent)):
        raise ConfigError(f"There is no run in {parent}. Check --fork_from.")
    report = status.gather(parent)
    if wanted not in (None, "best", "latest"):
        replays.require_step(parent, step := int(str(wanted)))
        return step
    for name in ("best", "latest"):
        if wanted in (None, name) and report[f"{name}_step"] is not None:
            return report[f"{name}_step"]
    raise ConfigError(f"{parent} has no {wanted or 'usable'} checkpoint.")
