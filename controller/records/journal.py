"""run.json: how the run stands, its policies, and where each launch spent its time."""

import dataclasses
import json
import os
import time
from fractions import Fraction
from typing import Any

from controller.checkpoints import manifest
from controller.policy.objective import Objective
from controller.policy.retention import Retention
from controller.records import lost_journal
from controller.records.stop import Stop, as_json
from controller.support import files, locks, messages
from controller.support.layout import Name

RUNNING = "running"
COMPLETE = "complete"
STOPPED_EARLY = "stopped early"
INTERRUPTED = "interrupted"
FAILED = "failed"
PRUNED = "pruned by its sweep"  # A reason for stopping early.


@dataclasses.dataclass
class LaunchRecord:
    """One trainer process."""

    number: int
    evaluates: bool
    first_step: int
    last_step: int
    started: float
    updated: float
    seconds: dict[str, float]
    input_wait_secs: float | None = None  # A part of its training, if the trainer can tell.


@dataclasses.dataclass
class Journal:
    """Each checkpoint holds a copy, from which a lost run.json is rebuilt.

    Attributes:
      earlier_objectives: Those of earlier launches, whose best checkpoints stay.
      config: The text of config.gin, to tell when that is cut short.
      last_rows: The step of each split's last row, likewise. None in format 1.
      stall: While the run makes no progress, what the log has said of that.
      late_multipliers: By a checkpoint's step, a rate multiplier that was set just after its save.
      parent: The `model_dir` and `step` that it was forked from.
      made_in: Where the run directory was when `import_folders` were recorded.
      has_diverged: Whether the last launch failed because training diverged.
    """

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
    launches: list[LaunchRecord] = dataclasses.field(default_factory=list)
    earlier_objectives: list[Objective] = dataclasses.field(default_factory=list)
    config: str | None = None
    last_rows: dict[str, int] | None = None
    stall: str | None = None
    test_splits: list[str] = dataclasses.field(default_factory=list)
    late_multipliers: dict[str, float] = dataclasses.field(default_factory=dict)
    parent: dict[str, Any] | None = None
    made_in: str | None = None
    has_diverged: bool = False

    @classmethod
    def read(cls, directory: str) -> "Journal":
        """An empty journal if the directory holds no run."""
        path, problem = journal_path(directory), "missing"
        if files.exists(path):
            try:
                content = json.loads(files.read(path))
                if (version := int(content["format"])) <= manifest.FORMAT_VERSION:
                    return cls._from_json(content)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                problem = f"unreadable ({error})"
            else:
                raise manifest.newer_format(path, version)
        if (rebuilt := lost_journal.rebuilt(directory)) is None:
            return cls()
        messages.warn_once(f"{path} is {problem}. It is rebuilt, without the run's timings.")
        return cls._from_json(rebuilt)

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> "Journal":
        # Formats 1 and 2 say that a run diverged only in the words of its reason.
        content.setdefault(
            "has_diverged", str(content.get("reason")).startswith("Training diverged")
        )
        if isinstance(period := (content["retention"] or {}).get("keep_every_steps"), str):
            content["retention"]["keep_every_steps"] = Fraction(period)
        for name, kind in (("objective", Objective), ("retention", Retention), ("stop", Stop)):
            content[name] = content[name] and from_json(kind, content[name])
        content["launches"] = [from_json(LaunchRecord, each) for each in content["launches"]]
        earlier = content.get("earlier_objectives", ())
        content["earlier_objectives"] = [from_json(Objective, each) for each in earlier]
        return from_json(cls, content)

    def _as_json(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        if self.retention:
            content["retention"]["keep_every_steps"] = as_json(self.retention.keep_every_steps)
        return content

    def copy_for_checkpoint(self) -> dict[str, Any]:
        content = dataclasses.replace(self, launches=[], stall=None)._as_json()
        brief = [[each.number, each.evaluates, each.first_step] for each in self.launches]
        return content | {"launches": brief}

    @property
    def has_ended(self) -> bool:
        return self.status in (COMPLETE, STOPPED_EARLY)

    def choose_by(self, objective: Objective | None) -> None:
        used = dict.fromkeys([*self.earlier_objectives, self.objective])
        self.earlier_objectives = [each for each in used if each and each != objective]
        self.objective = objective

    def add_launch(self, after: int, step: int, *, evaluates: bool, startup_secs: float) -> None:
        """`after` is the last launch that a checkpoint names, in case this file was lost."""
        number = max([after, *(each.number for each in self.launches)]) + 1
        seconds = dict.fromkeys(("training", "saving", "evaluating", "other"), 0.0)
        started, seconds = time.time() - startup_secs, {"start-up": startup_secs, **seconds}
        self.launches.append(
            LaunchRecord(number, evaluates, step, step, started, time.time(), seconds)
        )
        self.status, self.reason, self.stall = RUNNING, None, None
        self.has_diverged = False

    def write(self, directory: str) -> None:
        content = self._as_json()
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


def from_json(kind: Any, content: dict[str, Any]) -> Any:
    """Makes a dataclass, and passes over the keys that it does not know."""
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in content.items() if name in known})


def journal_path(directory: str) -> str:
    return os.path.join(directory, Name.JOURNAL)


def heartbeat_secs(directory: str) -> float:
    return 1.0 if files.is_local(directory) else 60.0
