"""best.json: the checkpoints that are kept as best, and their scores.

The splits' folders have those scores too. With this file, losing a folder loses no checkpoint.
"""

import dataclasses
import json
import os
from collections.abc import Sequence

from controller.checkpoints import manifest
from controller.errors import DamagedCheckpoint
from controller.policy.objective import Measure, Objective
from controller.records.journal import from_json
from controller.support import files, messages
from controller.support.layout import Name


@dataclasses.dataclass(frozen=True)
class Best:
    """A checkpoint that is kept for its score.

    Attributes:
      launch: The launch that saved it. Another may since have saved other weights at this step.
      data: The name that `MeasureNames` gave its evaluation.
      score: None if it is one of several that may be the best, since their scores are lost.
    """

    step: int
    launch: int
    metric: str
    mode: str
    data: str | None
    score: float | None

    @property
    def measure(self) -> Measure:
        return Measure(Objective(self.metric, self.mode), self.data)


def read(directory: str) -> list[Best]:
    """Returns the entries whose checkpoints are still there, and warns of the others."""
    listed = _listed(directory)
    gone = [entry for entry in listed if not _is_there(directory, entry)]
    if not gone:
        return listed
    # Read again, since a live trainer may have just displaced one.
    for entry in set(gone).intersection(_listed(directory)):
        prefix = manifest.prefix_of(directory, entry.step)
        messages.warn_once(f"{prefix} was kept as best by {entry.metric}, but is damaged or gone.")
    return [entry for entry in listed if entry not in gone]


def write(directory: str, kept: Sequence[Best], *, writer: str = "") -> None:
    """Replaces best.json. Processes that may do so at once each give a `writer` of their own."""
    content = json.dumps({"kept": list(map(dataclasses.asdict, kept))}, indent=1)
    files.replace(best_path(directory), content.encode() + b"\n", writer=writer)


def best_path(directory: str) -> str:
    return os.path.join(directory, Name.BEST)


def _listed(directory: str) -> list[Best]:
    path = best_path(directory)
    if not files.exists(path):
        return []
    try:
        return [from_json(Best, entry) for entry in json.loads(files.read(path))["kept"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        messages.warn_once(f"{path} is unreadable ({error}). It is rebuilt from the scores.")
        return []


def _is_there(directory: str, best: Best) -> bool:
    try:
        return manifest.read_checkpoint(directory, best.step).launch == best.launch
    except (FileNotFoundError, DamagedCheckpoint):
        return False
