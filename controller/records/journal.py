"""run.json: how the run stands, its policies, and where each launch spent its time."""

import dataclasses
import json
import logging
import os
import time
from typing import Any

from controller.checkpoints import manifest
from controller.policy.objective import Objective
from controller.policy.retention import Retention
from controller.records.stop import Stop
from controller.support import files, locks

RUNNING = "running"
COMPLETE = "complete"
STOPPED_EARLY = "stopped early"
INTERRUPTED = "interrupted"
FAILED = "failed"

_log = logging.getLogger("epicycle")


@dataclasses.dataclass
class Launch:
    """One trainer process."""

    number: int
    evaluates: bool
    first_step: int
    last_step: int
    started: float
    updated: float
    seconds: dict[str, float]


@dataclasses.dataclass
class Journal:
    format: int = manifest.FORMAT_VERSION  # An older one stays until the run saves again.
    status: str | None = None
    reason: str | None = None
    train_steps: int | None = None
    has_committed: bool = False
    eval_splits: list[str] = dataclasses.field(default_factory=list)
    import_folders: list[str] = dataclasses.field(default_factory=list)
    objective: Objective | None = None
    retention: Retention | None = None
    stop: Stop | None = None
    launches: list[Launch] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, directory: str) -> "Journal":
        """An empty journal if there is none: checkpoints alone are enough to resume."""
        path = journal_path(directory)
        if not files.exists(path):
            return cls()
        try:
            content = json.loads(files.read(path))
            version = int(content["format"])
            if version <= manifest.FORMAT_VERSION:
                return cls._from_json(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            _log.warning("%s is unreadable (%r), so the run's timings start afresh.", path, error)
            return cls()
        raise manifest.newer_format(path, version)

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> "Journal":
        for name, kind in (("objective", Objective), ("retention", Retention), ("stop", Stop)):
            content[name] = content[name] and kind(**content[name])
        content["launches"] = [Launch(**launch) for launch in content["launches"]]
        return cls(**content)

    def add_launch(self, after: int, step: int, *, evaluates: bool, startup_secs: float) -> None:
        """`after` is the last launch that a checkpoint names, in case this file was lost."""
        number = max([after, *(each.number for each in self.launches)]) + 1
        seconds = dict.fromkeys(("training", "saving", "evaluating", "other"), 0.0)
        started, seconds = time.time() - startup_secs, {"start-up": startup_secs, **seconds}
        self.launches.append(Launch(number, evaluates, step, step, started, time.time(), seconds))
        self.status, self.reason = RUNNING, None

    def write(self, directory: str) -> None:
        content = dataclasses.asdict(self)
        files.replace(journal_path(directory), json.dumps(content, indent=1).encode() + b"\n")

    def is_live(self, directory: str) -> bool:
        if files.is_local(directory):
            return locks.has_trainer(directory)
        return self.status == RUNNING and (
            time.time() - self.launches[-1].updated < 3 * heartbeat_secs(directory)
        )

    def still_stands(self, step: int, launch: int | None) -> bool:
        """Whether the weights that `launch` had at `step` are still those of the run.

        They are not once a later launch has resumed from before `step`. None stands for the
        last launch that evaluated, which dropped every stale row when it started.
        """
        for later in reversed(self.launches):
            if later.evaluates if launch is None else later.number <= launch:
                break
            if later.first_step < step:
                return False
        return True


def journal_path(directory: str) -> str:
    return os.path.join(directory, "run.json")


def heartbeat_secs(directory: str) -> float:
    return 1.0 if files.is_local(directory) else 60.0
