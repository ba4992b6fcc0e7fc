"""Reads what a run has on record, for a replay to follow and to be checked against."""

from collections.abc import Callable, Iterator

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.engine.model.trainer_record import TrainerRecord
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.records import replays
from controller.records.journal import Journal
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.timeline import Start, Timeline


class RunHistory:
    """The records of a run that can be replayed. Making one refuses any other run.

    Attributes:
      bookmarks: Checkpoints outside the run, which a replay of it saved for a later one.
      remake: Returns the Experiment that a launch had.
      rows: The training summaries, by step.
      last_step: The furthest step that the run has reached.
    """

    def __init__(self, directory: str, remake: Callable[[Start], Experiment]) -> None:
        self.directory = directory
        self.remake = remake
        self.bookmarks: list[Checkpoint] = []
        self.record = Journal.read(directory)
        self.timeline = Timeline.read(directory, self.record)
        self.rows = {row.step: row for row in curves.read(directory, TRAIN_SPLIT, self.record)}
        checkpoints, _ = manifest.list_checkpoints(directory)
        if checkpoints and not TrainerRecord.required_of(checkpoints[-1]).can_be_replayed:
            raise ConfigError(
                "A run of controller.fit cannot be replayed, since your script made its model. "
                "One of a controller.KerasTask can."
            )
        if not self.timeline.starts:
            raise ConfigError(f"No Task has trained in {directory}. Check --model_dir.")
        reached = [launch.last_step for launch in self.record.launches[-1:]]
        saved = [checkpoint.step for checkpoint in checkpoints]
        self.last_step = max([0, *reached, *self.rows, *saved])

    def require_reached(self, step: int) -> None:
        if step > self.last_step:
            raise ConfigError(f"{self.directory} has only reached step {self.last_step:,}.")

    def next_digest_step(self, step: int) -> int | None:
        """Returns the first step from `step` on with a digest, which can prove a replay exact."""
        return next((at for at, row in self.rows.items() if at >= step and row.digest), None)

    def starting_points(self, not_after: int) -> Iterator[Checkpoint]:
        """Yields the checkpoints that a replay can begin from, the nearest first."""
        rebuilt = filter(replays.is_proven, replays.standing(self.directory, self.record).values())
        saved, _ = manifest.list_checkpoints(self.directory)
        candidates = [*saved, *rebuilt, *self.bookmarks]
        for checkpoint in sorted(candidates, key=lambda checkpoint: -checkpoint.step):
            start = self.timeline.launch_going_on_from(checkpoint.step)
            # A launch that would lose something in a restart can be followed only from its start.
            loses_nothing = not start.inexact or start.step == checkpoint.step
            if checkpoint.step <= not_after and loses_nothing:
                yield checkpoint
