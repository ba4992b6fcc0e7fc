"""The note inside each export that says whether its model was scored."""

import dataclasses
import json
import os
import zipfile

from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.support import files

FOLDER = "assets.extra"  # Where a SavedModel keeps what TensorFlow itself does not read.
_NAME = "epicycle.json"


@dataclasses.dataclass(frozen=True)
class ExportNote:
    """What an export was made from.

    Attributes:
      steps: The step of its checkpoint, or those of the several that it is the mean of.
      is_scored: Whether the run has scores of exactly this model.
      accepted_changes: What `--accept_changes` let through when the model was loaded.
    """

    steps: list[int]
    is_scored: bool
    accepted_changes: list[str]

    @classmethod
    def of(cls, scored: ScoredModel, directory: str) -> "ExportNote":
        """Returns the note for a model that was loaded from the run in `directory`."""
        steps = [checkpoint.step for checkpoint in scored.checkpoints]
        changes = scored.acceptance.changes
        has_scores = bool(Scores(directory, Journal.read(directory), None).at(steps[0]))
        is_scored = has_scores and len(steps) == 1 and not changes
        return cls(steps=steps, is_scored=is_scored, accepted_changes=list(changes))

    def require_may_replace(self, target: str) -> None:
        """Refuses to put a model that was never scored in the place of one that was."""
        if self.is_scored or not files.exists(target):
            return
        was_scored = _was_scored(target)
        if was_scored or (was_scored is None and self.accepted_changes):
            raise ConfigError(
                f"{target} holds a model that was scored, and this one was not. Name another "
                "--output, or delete that export first."
            )

    def write_into_folder(self, saved_model: str) -> None:
        files.make_directory(os.path.join(saved_model, FOLDER))
        files.write(os.path.join(saved_model, FOLDER, _NAME), self._as_bytes())

    def write_into_archive(self, keras_file: str) -> None:
        with zipfile.ZipFile(keras_file, "a") as archive:
            archive.writestr(_NAME, self._as_bytes())

    def _as_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1).encode() + b"\n"


def is_only_a_note(saved_model: str) -> bool:
    """Returns whether the folder for extra assets holds nothing of the user's."""
    folder = os.path.join(saved_model, FOLDER)
    return not files.exists(folder) or files.list_names(folder) == [_NAME]


def _was_scored(target: str) -> bool | None:
    """Returns what an export's note says, or None if it has none, as in earlier releases."""
    if files.is_directory(target):
        if not files.list_names(target):
            return False
        path = os.path.join(target, FOLDER, _NAME)
        return json.loads(files.read(path))["is_scored"] if files.exists(path) else None
    with files.reading(target), files.open_for_reading(target) as file:
        if not zipfile.is_zipfile(file):
            return None
        with zipfile.ZipFile(file) as archive:
            has_note = _NAME in archive.namelist()
            return json.loads(archive.read(_NAME))["is_scored"] if has_note else None
