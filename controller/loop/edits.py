"""What a launch does about the edits since its checkpoint: it goes on under them, or refuses."""

import dataclasses
import logging
from collections.abc import Collection

from controller.errors import ConfigError
from controller.loop.progress import Progress
from controller.records import provenance as subjects
from controller.records.acceptance import Acceptance
from controller.records.journal import Journal
from controller.records.provenance import Changes, Provenance

PATIENCE_SETTINGS = ("EarlyStoppingHook.patience", "EarlyStoppingHook.min_delta")

_log = logging.getLogger("epicycle")


@dataclasses.dataclass(frozen=True)
class Edits:
    """How a launch differs from the one that saved its checkpoint.

    Attributes:
      provenance: This launch's provenance, which goes into its own checkpoints.
      earlier: The checkpoint's provenance.
      changes: A sentence for each subject in which the two differ.
      acceptance: Whether the user has passed `--accept_changes`, and what that has let through.
      ways_on: What a user can do, other than train a finished run further.
      length_setting: What a user raises to train it further.
    """

    provenance: Provenance
    earlier: Provenance
    changes: Changes
    acceptance: Acceptance
    ways_on: str
    length_setting: str

    @property
    def are_ruled_out(self) -> bool:
        """Whether the two launches' code could be compared, and nothing has changed."""
        return self.earlier.platform == self.provenance.platform and not self.changes

    def without(self, names: Collection[str]) -> "Edits":
        changes = {name: text for name, text in self.changes.items() if name not in names}
        return dataclasses.replace(self, changes=changes)

    def concern_only_scoring(self, splits: Collection[str]) -> bool:
        """Returns whether the changes leave the weights as they would have been."""
        scoring_subjects = (subjects.METRICS, "EvalHook.eval_steps", "validation_steps")
        return all(
            subject in scoring_subjects or any(repr(split) in subject for split in splits)
            for subject in self.changes
        )

    def going_on(self) -> "Edits":
        """Returns the changes as they are for a run that goes on from its checkpoint."""
        changes = dict(self.changes)
        if subjects.INITIAL_WEIGHTS in changes:
            changes[subjects.INITIAL_WEIGHTS] += " The checkpoint's values take their place."
        return dataclasses.replace(self, changes=changes)

    def with_length(self, record: Journal, progress: Progress) -> "Edits":
        """Takes account of a `train_steps` that is below the step which the run has reached."""
        if progress.train_steps > progress.step:
            return self
        is_lowered = progress.train_steps < min(progress.step, record.train_steps or 0)
        if is_lowered and record.has_ended:
            change = (
                f"It asks for {progress.train_steps:,} steps, and the run took {progress.step:,}."
            )
            return dataclasses.replace(self, changes={"the length": change, **self.changes})
        # The user has ended an unfinished run where it stood, and a schedule spans the length.
        is_cut_short = (self.earlier.train_steps or 0) > progress.step
        return self.without([subjects.UPDATE] if is_cut_short else [])

    def describe(self) -> list[str]:
        """Returns the lines that explain the changes to the user."""
        return self.provenance.explain(self.changes, self.earlier) if self.changes else []

    def announce(self) -> None:
        """Says what an unfinished run goes on under."""
        if lines := self.describe():
            _log.info("The run goes on under these changes:%s", _as_list(lines))

    def refuse_as_finished(self, directory: str, *, is_out_of_patience: bool = False) -> None:
        """Raises unless nothing has changed, or the user accepts the old result."""
        if not self.changes:
            return
        setting = self.length_setting
        if is_out_of_patience:
            setting += " and EarlyStoppingHook.patience"
        change = (
            f"The run in {directory} has finished, and this launch would have given another "
            f"result:{_as_list(self.describe())}"
        )
        remedy = f"{self.ways_on}, or raise {setting} to go on under the change."
        if not self.acceptance.is_given:  # The flag would only hand back the old result.
            raise ConfigError(f"{change}\n{remedy}")
        self.acceptance.require(change, remedy)


def _as_list(lines: Collection[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
