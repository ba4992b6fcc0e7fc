"""Reads what a run has on record, for a replay to follow and to be checked against."""

from collections.abc import Callable, Iterator, Sequence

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


class Loan:
    """What a replay borrows from its caller. For a Task, which builds a new model, nothing."""

    def take(self) -> None:
        """Has the borrowed objects hold this replay's state. It comes before each use of them."""

    def close(self) -> None:
        """Gives them back as they were."""


class RunHistory:
    """The records of a run that can be replayed. Making one refuses any other run.

    Attributes:
      bookmarks: Checkpoints outside the run, which a replay of it saved for a later one.
      remake: Returns the Experiment that a launch had.
      rows: The training summaries, by step.
      first_step: The earliest step at which a replay can stand.
      last_step: The furthest step that the run has reached.
      steps: The steps among which one is the best, if not all.
      has_diverged: Whether training diverged at `last_step`.
      saves_the_next_rates: Whether a step's checkpoint has the rates that were set after that step.
    """

    saves_the_next_rates = True

    def __init__(self, directory: str, remake: Callable[[Start], Experiment]) -> None:
        self.directory = directory
        self.remake = remake
        self.bookmarks: list[Checkpoint] = []
        self.record = Journal.read(directory)
        self.timeline = Timeline.read(directory, self.record)
        self.rows = {row.step: row for row in curves.read(directory, TRAIN_SPLIT, self.record)}
        checkpoints, _ = manifest.list_checkpoints(directory)
        self._require_replayable(checkpoints)
        self.first_step = 0
        self.steps: range | None = None
        self.has_diverged = self.record.has_diverged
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

    def require_starting_point(self, checkpoint: Checkpoint | None) -> None:
        """Raises if a replay cannot begin there. With no checkpoint, a Task has its seed."""

    def require_configs(self, starts: Sequence[Start]) -> None:
        """Raises unless `remake` can tell the settings of all these launches."""
        for start in starts:
            if start.config is None:
                raise ConfigError(
                    f"The run does not say which config it had from step {start.step:,} on, so "
                    "those steps cannot be replayed."
                )

    def borrow(self) -> Loan:
        """Returns a loan of whatever the trainer of a remade Experiment will change."""
        return Loan()

    def keeps_averages(self, step: int) -> bool:
        """Returns whether the training averages ran on past `step`. A summary starts them again."""
        return step not in self.rows

    def usual_causes(self) -> str:
        """Returns why a replay may differ from the run, when the records show no reason."""
        return "The code, the data or the processor has changed, or a hook changed the weights."

    def _require_replayable(self, checkpoints: Sequence[Checkpoint]) -> None:
        if checkpoints and not TrainerRecord.required_of(checkpoints[-1]).can_be_replayed:
            raise ConfigError(
                "A script made this run's model, so only that script can replay it. Use the "
                "history.run that controller.fit returns there. A finished call trains nothing "
                "when the script is run again."
            )
        if not self.timeline.starts:
            raise ConfigError(f"No Task has trained in {self.directory}. Check --model_dir.")
