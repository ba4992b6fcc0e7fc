"""The records of one call of `controller.fit`, for a replay to follow and to be checked against."""

from collections.abc import Iterator, Sequence

from controller.checkpoints.manifest import Checkpoint
from controller.errors import ConfigError
from controller.jobs.run_history import Loan, RunHistory
from controller.keras_fit.call_records import CallRecord
from controller.keras_fit.experiment import FitExperiment
from controller.keras_fit.replaying import beginnings, first_data
from controller.keras_fit.replaying.experiment import ReplayExperiment
from controller.keras_fit.replaying.loan import ModelLoan
from controller.records.timeline import BadStep, Entry, Start, Timeline


class CallHistory(RunHistory):
    """A run's history, cut down to the steps of one call, whose model and data are at hand.

    Args:
      last_step: Where the call ended.
      diverged_in: The number of the launch in which it diverged, if it did.
    """

    # A checkpoint comes before `on_epoch_end`, which a fork calls again. So it lacks that rate.
    saves_the_next_rates = False
    steps: range

    def __init__(
        self, directory: str, call: FitExperiment, last_step: int, diverged_in: int | None
    ) -> None:
        _require_one_worker(call)
        first_data.require_rereadable(call.given.data["train"])
        super().__init__(directory, remake=lambda _: ReplayExperiment(call))
        self._call = call
        self._epochs = call.call_record.epochs
        if diverged_in is not None and diverged_in != self.record.launches[-1].number:
            raise ConfigError(
                "This call diverged, and a later call has since taken its steps in the run. Look "
                "into it before the next call, or give it a model_dir of its own."
            )
        self.has_diverged = diverged_in is not None
        self.last_step = last_step
        self._beginnings = list(filter(self._is_of_the_call, beginnings.listed(directory)))
        self.first_step = self._earliest_step()
        self.steps = range(self.first_step + 1, last_step + 1)
        self.rows = {step: row for step, row in self.rows.items() if step in self.steps}
        self.timeline = self._own_part_of(self.timeline)

    def require_reached(self, step: int) -> None:
        if step in self.steps or step == self.first_step == 0:
            return
        if step > self.last_step:
            advice = "For a later call's steps, use the history.run that it returned."
        elif self.record.parent and self.first_step == self.record.parent["step"]:
            advice = "It is a fork, so replay earlier steps in its parent."
        elif step <= self._epochs.first_step and self._call.call_record.began_at:
            advice = "For an earlier call's steps, use the history.run that it returned."
        else:
            advice = "The run has kept nothing earlier to start from. Train in a new model_dir."
        raise ConfigError(
            f"This call of fit can replay steps {self.first_step + 1:,} to {self.last_step:,}, "
            f"and not step {step:,}. {advice}"
        )

    def starting_points(self, not_after: int) -> Iterator[Checkpoint]:
        """Yields the call's checkpoints, the nearest first, and last those that it began with."""
        begun_at = {checkpoint.step for checkpoint in self._beginnings}
        saved = filter(self._is_of_the_call, super().starting_points(not_after))
        # An extended call may begin with other weights than its run saved at that step.
        yield from (checkpoint for checkpoint in saved if checkpoint.step not in begun_at)
        yield from (each for each in reversed(self._beginnings) if each.step <= not_after)

    def require_starting_point(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            raise ConfigError(
                f"{self.directory} has no whole checkpoint of this call before that step, and no "
                "seed can make a script's model again. Train in a new model_dir."
            )

    def require_configs(self, starts: Sequence[Start]) -> None:
        """Needs none, since the call's own arguments are at hand."""

    def borrow(self) -> Loan:
        return ModelLoan(self._call)

    def keeps_averages(self, step: int) -> bool:
        """Returns True within an epoch, since Keras's averages cover the epoch so far."""
        return step != self._epochs.start_of(self._epochs.after(step))

    def usual_causes(self) -> str:
        if edits := [change for start in self.timeline.starts for change in start.changes]:
            return (
                f"The call went on under a change, and a replay has only today's code and data: "
                f"{' '.join(edits)} Replay a later step, or train in a new model_dir."
            )
        return (
            "A replay calls no callback, and repeats only the learning rates that they set. So a "
            "callback has changed the weights or another variable, or the data has changed since "
            "the call. Use a checkpoint that the run has kept. To keep them all, pass "
            "hooks=[controller.CheckpointHook(max_to_keep=None)]."
        )

    def _require_replayable(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Refuses nothing, since the model is at hand."""

    def _is_of_the_call(self, checkpoint: Checkpoint) -> bool:
        if not self._epochs.first_step <= checkpoint.step < self.last_step:
            return False
        return CallRecord.of(checkpoint).began_at == self._call.call_record.began_at

    def _earliest_step(self) -> int:
        """Returns the step of the first checkpoint that a replay could start from."""
        steps = []
        if self.timeline.starts:
            steps = [checkpoint.step for checkpoint in self.starting_points(self.last_step)]
        if not steps:
            raise ConfigError(
                f"{self.directory} has no checkpoint of this call before its last step, so a "
                "replay has nowhere to start. Train in a new model_dir."
            )
        return min(steps)

    def _own_part_of(self, timeline: Timeline) -> Timeline:
        """Returns the entries of the call's steps, after the launch and rates then in force."""
        first = self.first_step
        in_force = [timeline.launch_going_on_from(first), timeline.rates_at(first)]
        entries: list[Entry] = [entry for entry in in_force if entry]
        for entry in timeline.entries:
            # A start or a rate at the last step is the next call's.
            is_the_next_calls = entry.step == self.last_step and not isinstance(entry, BadStep)
            if entry.step in self.steps and not is_the_next_calls:
                entries.append(entry)
        return Timeline(entries)


def _require_one_worker(call: FitExperiment) -> None:
    if call.replicas.workers.count > 1:
        raise ConfigError(
            "This call cannot be replayed, since its model belongs to several workers, and one "
            "cannot take a step alone. Use a checkpoint that the run has kept. To keep them all, "
            "pass hooks=[controller.CheckpointHook(max_to_keep=None)]."
        )
