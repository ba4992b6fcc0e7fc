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
    step: int
    launch: int  # That saved it. Another may since have saved other weights at this step.
    metric: str
    mode: str
    data: str | None
    score: float | None  # None if it is one of several that may be the best.

    @property
    def measure(self) -> Measure:
        return Measure(Objective(self.metric, self.mode), self.data)


def read(directory: str) -> list[Best]:
    """Those whose checkpoints are still there."""
    listed = _listed(directory)
    gone = [each for each in listed if not _is_there(directory, each)]
    # Read again, since a live trainer may have just displaced one.
    for each in set(gone).intersection(_listed(directory)) if gone else ():
        prefix = manifest.prefix_of(directory, each.step)
        messages.warn_once(f"{prefix} was kept as best by {each.metric}, but is damaged or gone.")
    return [each for each in listed if each not in gone]


def write(directory: str, kept: Sequence[Best], *, writer: str = "") -> None:
    content = json.dumps({"kept": list(map(dataclasses.asdict, kept))}, indent=1)
    files.replace(best_path(directory), content.encode() + b"\n", writer=writer)


def best_path(directory: str) -> str:
    return os.path.join(directory, Name.BEST)


def _listed(directory: str) -> list[Best]:
    path = best_path(directory)
    if not files.exists(path):
        return []
    try:
        return [from_json(Best, each) for each in json.loads(files.read(path))["kept"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        messages.warn_once(f"{path} is unreadable ({error}). It is rebuilt from the scores.")
        return []


def _is_there(directory: str, best: Best) -> bool:
    try:
        return manifest.read_checkpoint(directory, best.step).launch == best.launch
    except (FileNotFoundError, DamagedCheckpoint):
        return False
