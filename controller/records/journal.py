"""run.json: how the run stands, its policies, and where each launch spent its time."""

import dataclasses
import json
import os
import time
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeVar

from controller.checkpoints import manifest
from controller.migration import journal as migration
from controller.policy.objective import Objective
from controller.policy.retention import Retention
from controller.records import lost_journal
from controller.records.stop import Stop, period_as_json
from controller.support import files, locks, messages
from controller.support.layout import Name
from controller.types import Json

RUNNING = "running"
COMPLETE = "complete"
STOPPED_EARLY = "stopped early"
INTERRUPTED = "interrupted"
FAILED = "failed"
PRUNED = "pruned by its sweep"  # A reason for stopping early.

_Dataclass = TypeVar("_Dataclass")


@dataclasses.dataclass
class LaunchRecord:
    """The journal's entry for one trainer process.

    Attributes:
      evaluates: False if it leaves the scoring to a separate evaluator.
      seconds: The time that it has spent on each activity.
      input_wait_secs: How much of its training was a wait for batches, if the trainer can tell.
    """

    number: int
    evaluates: bool
    first_step: int
    last_step: int
    started: float
    updated: float
    seconds: dict[str, float]
    input_wait_secs: float | None = None


@dataclasses.dataclass
class Journal:
    """The content of run.json. Each checkpoint holds a copy, from which a lost one is rebuilt.

    Attributes:
      has_committed: Whether the run has ever saved a checkpoint.
      earlier_objectives: The objectives of earlier launches, whose best checkpoints stay.
      config: The text of config.gin, to tell when that is cut short.
      last_rows: The step of each split's last row, to tell when rows are lost. None if unknown.
      stall: While the run makes no progress, what the log has said of that.
      late_multipliers: By a checkpoint's step, a rate multiplier that was set just after its save.
      parent: The `model_dir` and `step` that it was forked from.
      made_in: Where the run directory was when `import_folders` were recorded.
      has_diverged: Whether the last launch failed because training diverged.
      diverged_after: The newest checkpoint's step when a launch last followed one that diverged.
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
    parent: dict[str, Json] | None = None
    made_in: str | None = None
    has_diverged: bool = False
    diverged_after: int | None = None

    @classmethod
    def read(cls, directory: str) -> "Journal":
        """Returns the run's journal, or an empty one if the directory holds no run."""
        path = journal_path(directory)
        problem = "missing"
        if files.exists(path):
            try:
                content = json.loads(files.read(path))
                version = int(content["format"])
                if version <= manifest.FORMAT_VERSION:
                    return cls._from_json(content)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                problem = f"unreadable ({error})"
            else:
                raise manifest.newer_format(path, version)
        rebuilt = lost_journal.rebuilt(directory)
        if rebuilt is None:
            return cls()
        messages.warn_once(f"{path} is {problem}. It is rebuilt, without the run's timings.")
        return cls._from_json(rebuilt)

    @classmethod
    def _from_json(cls, content: dict[str, Json]) -> "Journal":
        content = migration.upgraded(content)
        retention = content["retention"]
        if retention and isinstance(retention.get("keep_every_steps"), str):
            retention["keep_every_steps"] = Fraction(retention["keep_every_steps"])
        for name, kind in (("objective", Objective), ("retention", Retention), ("stop", Stop)):
            if content[name]:
                content[name] = from_json(kind, content[name])
        for name, item_kind in (("launches", LaunchRecord), ("earlier_objectives", Objective)):
            content[name] = [from_json(item_kind, item) for item in content[name]]
        return from_json(cls, content)

    def _as_json(self) -> dict[str, Json]:
        content = dataclasses.asdict(self)
        if self.retention:
            period = period_as_json(self.retention.keep_every_steps)
            content["retention"]["keep_every_steps"] = period
        return content

    def copy_for_checkpoint(self) -> dict[str, Json]:
        """Returns the journal as JSON values, without the launches' timings."""
        content = dataclasses.replace(self, launches=[], stall=None)._as_json()
        brief = [[launch.number, launch.evaluates, launch.first_step] for launch in self.launches]
        return content | {"launches": brief}

    def take_stop_from(self, checkpoint: manifest.Checkpoint) -> None:
        """Takes the early stop that the newest checkpoint records, unless a later launch followed.

        In a bucket run.json goes up after the checkpoint, so a crash may leave it without the stop.
        """
        has_later_launch = any(launch.number > checkpoint.launch for launch in self.launches)
        has_the_stop = self.stop is not None and self.stop.step >= checkpoint.step
        if has_later_launch or has_the_stop or checkpoint.format < manifest.FORMAT_VERSION:
            return
        copy = checkpoint.read_state().get("run")
        if copy and copy["stop"]:
            self.stop = from_json(Stop, copy["stop"])

    @property
    def has_ended(self) -> bool:
        """Whether the run is finished, as it is not after an interruption or a failure."""
        return self.status in (COMPLETE, STOPPED_EARLY)

    def set_objective(self, objective: Objective | None) -> None:
        """Sets the objective, and remembers the one that it replaces."""
        used = dict.fromkeys([*self.earlier_objectives, self.objective])
        self.earlier_objectives = [earlier for earlier in used if earlier and earlier != objective]
        self.objective = objective

    def add_launch(self, after: int, step: int, *, evaluates: bool, startup_secs: float) -> None:
        """Lists a launch that begins at `step`, and marks the run as running.

        Args:
          after: The last launch that a checkpoint names, in case run.json was lost.
        """
        activities = dict.fromkeys(("training", "saving", "evaluating", "other"), 0.0)
        launch = LaunchRecord(
            number=max([after, *(earlier.number for earlier in self.launches)]) + 1,
            evaluates=evaluates,
            first_step=step,
            last_step=step,
            started=time.time() - startup_secs,
            updated=time.time(),
            seconds={"start-up": startup_secs, **activities},
        )
        self.launches.append(launch)
        self.status = RUNNING
        self.reason = None
        self.stall = None
        if self.has_diverged:
            self.diverged_after = step
        self.has_diverged = False

    def has_diverged_from(self, step: int) -> bool:
        """Returns whether training diverged when it went on from the newest checkpoint, `step`."""
        return self.has_diverged or self.diverged_after == step

    def write(self, directory: str) -> None:
        content = self._as_json()
        files.replace(journal_path(directory), json.dumps(content, indent=1).encode() + b"\n")

    def is_live(self, directory: str) -> bool:
        """Returns whether a trainer is running in the directory."""
        if locks.are_possible_in(directory):
            return locks.has_trainer(directory)
        # The file system of a plugin has no locks, so the heartbeat has to tell.
        if self.status != RUNNING:
            return False
        return time.time() - self.launches[-1].updated < 3 * heartbeat_secs(directory)

    def still_stands(self, step: int, launch: int | None) -> bool:
        """Returns whether the weights that `launch` had at `step` are still those of the run.

        They are not once a later launch has resumed from before `step`. None stands for the
        last launch that evaluated, which dropped every stale row when it started.
        """
        for later in reversed(self.launches):
            has_reached_it = later.evaluates if launch is None else later.number <= launch
            if has_reached_it:
                break
            if later.first_step < step:
                return False
        return True


def from_json(kind: type[_Dataclass], content: Mapping[str, Json]) -> _Dataclass:
    """Makes a dataclass, and passes over the keys that it does not know."""
    assert dataclasses.is_dataclass(kind)
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in content.items() if name in known})


def journal_path(directory: str) -> str:
    return os.path.join(directory, Name.JOURNAL)


def heartbeat_secs(directory: str) -> float:
    """Returns how often a live trainer writes the journal."""
    return 1.0 if locks.are_possible_in(directory) else 60.0
