"""The note with each export, which says what it was made from and what was measured of it."""

import dataclasses
import json
import os

from controller.checkpoints import manifest
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export.proof import Proof
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.support import files, text
from controller.types import Json

FOLDER = "assets.extra"  # Where a SavedModel keeps what TensorFlow itself does not read.
_NAME = "epicycle.json"
_SAVED_MODEL_PARTS = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


@dataclasses.dataclass(frozen=True)
class ExportNote:
    """What an export was made from.

    Attributes:
      steps: The step of its checkpoint, or those of the several that it is the mean of.
      is_scored: Whether the run itself has recorded scores of exactly this model.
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

    def write_into_folder(self, folder: str, proof: Proof, size: int) -> None:
        """Adds the note to a folder, with a list of all else that the export has put there."""
        content = self._as_bytes(proof, bytes=size, contents=sorted(files.list_names(folder)))
        files.make_directory(os.path.join(folder, FOLDER))
        files.write(path_in(folder), content)

    def write_beside_file(self, target: str, proof: Proof, content: bytes) -> None:
        """Writes the note of an export that is one file, and has this `content`."""
        note = self._as_bytes(proof, bytes=len(content), sha256=manifest.sha256(content))
        files.replace(path_beside(target), note, writer=files.unique_name())

    def _as_bytes(self, proof: Proof, **more: Json) -> bytes:
        content = dataclasses.asdict(self) | dataclasses.asdict(proof) | more
        return text.as_strict_json(content, indent=1).encode() + b"\n"


def path_in(folder: str) -> str:
    """Returns the path of the note of an export that is a folder."""
    return os.path.join(folder, FOLDER, _NAME)


def path_beside(file: str) -> str:
    """Returns the path of the note of an export that is one file."""
    return f"{file}.{_NAME}"


def is_only_an_export(folder: str) -> bool:
    """Returns whether a folder holds an earlier export, and nothing of the user's."""
    if not files.is_directory(folder):
        return False
    extras = os.path.join(folder, FOLDER)
    if files.exists(extras) and files.list_names(extras) != [_NAME]:
        return False
    names = set(files.list_names(folder)) - {FOLDER}
    if "saved_model.pb" in names and names <= _SAVED_MODEL_PARTS:
        return True
    note = _read(folder)
    return note is not None and names <= set(note.get("contents", ()))


def _was_scored(target: str) -> bool | None:
    """Returns what an export's note says, or None if it has none, as in earlier releases."""
    if files.is_directory(target) and not files.list_names(target):
        return False
    note = _read(target)
    return None if note is None else note["is_scored"]


def _read(target: str) -> dict[str, Json] | None:
    """Returns the note of the export at `target`, if it has one."""
    path = path_in(target) if files.is_directory(target) else path_beside(target)
    return json.loads(files.read(path)) if files.exists(path) else None
