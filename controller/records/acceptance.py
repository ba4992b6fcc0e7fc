"""`--accept_changes`: whether a job may use a checkpoint despite a change, and the record of it."""

import dataclasses
import json
import logging
import os
import time

from controller.errors import ConfigError
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")


@dataclasses.dataclass
class Acceptance:
    """One job's answer to the changes that it meets.

    Attributes:
      is_given: Whether the user passed `--accept_changes`.
      changes: The changes that it has let through.
    """

    is_given: bool = False
    changes: list[str] = dataclasses.field(default_factory=list)

    def require(self, change: str, remedy: str) -> None:
        """Refuses the change, unless the user accepts it."""
        if not self.is_given:
            raise ConfigError(
                f"{change}\n{remedy} To go on all the same, pass --accept_changes, or in Python "
                "accept_changes=True."
            )
        if change not in self.changes:
            self.changes.append(change)
            _log.info("Going on, since changes are accepted. %s", change)

    def record(self, directory: str, job: str, output: str | None = None) -> None:
        """Notes what was let through: in the run directory, or else beside the job's `output`."""
        if not self.changes:
            return
        if output:
            path = f"{output}.{Name.ACCEPTED_CHANGES}"
        else:
            path = os.path.join(directory, Name.ACCEPTED_CHANGES)
        entry = {"time": time.time(), "job": job, "changes": self.changes}
        files.make_directory(os.path.dirname(path))
        files.append(path, json.dumps(entry).encode() + b"\n")
