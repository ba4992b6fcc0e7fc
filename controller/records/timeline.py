"""timeline.jsonl: against its step, all that shaped the run's weights beyond the seed and the data.

It holds only what still stands: a launch drops whatever came after its checkpoint.
"""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence

from controller.migration import timeline as migration
from controller.records import config, stored_config
from controller.records.journal import Journal, from_json
from controller.support import files, messages
from controller.support.layout import Name
from controller.types import Json


@dataclasses.dataclass(frozen=True)
class Start:
    """A launch that trained on from `step`.

    Attributes:
      config: The text of its config, or None if that is not known.
      conditions: The release, the libraries and the devices.
      inexact: What a restart within this launch would have lost, if anything.
      warm_start: The very checkpoint that it took, since a run's best may change.
      changes: The edits that it went on under, each as a sentence.
      commit: The git commit of the user's code.
    """

    step: int
    launch: int
    config: str | None = None
    conditions: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    inexact: str | None = None
    warm_start: str | None = None
    changes: Sequence[str] = ()
    commit: str | None = None


@dataclasses.dataclass(frozen=True)
class Rates:
    """The learning rates that are in force from `step` on.

    Attributes:
      multiplier: The multiplier that hooks have set, `of_hooks`, times that of plateaus.
      variables: The optimizers' own rates, where they are no schedules.
    """

    step: int
    multiplier: float
    of_hooks: float
    variables: Sequence[float]


@dataclasses.dataclass(frozen=True)
class BadStep:
    """A step that was taken back, with what went wrong and the odd examples in its batch."""

    step: int
    fault: str
    examples: Sequence[str]

    def describe(self) -> str:
        """Returns the fault and the examples as sentences."""
        if not self.examples:
            return f"{self.fault}."
        return f"{self.fault}. It had {messages.some(self.examples, 'odd example')}."


Entry = Start | Rates | BadStep
_KINDS: dict[str, type[Entry]] = {"start": Start, "rates": Rates, "bad_step": BadStep}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class Timeline:
    """A run's entries in order, and those of each kind."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = list(entries)
        self.starts = [entry for entry in entries if isinstance(entry, Start)]
        self.rates = {entry.step: entry for entry in entries if isinstance(entry, Rates)}
        self.bad_steps = [entry for entry in entries if isinstance(entry, BadStep)]

    @classmethod
    def read(cls, directory: str, record: Journal) -> "Timeline":
        """Reads the timeline, and adds what can be told of the launches from before it began."""
        recorded = cls(_read_entries(directory))
        unrecorded = migration.unrecorded_starts(
            directory,
            launches=[vars(launch) for launch in record.launches],
            recorded=[vars(start) for start in recorded.starts],
            read_configs=lambda: _config_texts(directory),
            settings_of=lambda text: config.Config.parse(text).for_weights(),
        )
        return cls([*(from_json(Start, start) for start in unrecorded), *recorded.entries])

    def up_to(self, step: int) -> "Timeline":
        """Returns what went into the state at `step`. Starts and rates there go into the next."""
        earlier = [entry for entry in self.entries if entry.step < step]
        at_the_step = [bad_step for bad_step in self.bad_steps if bad_step.step == step]
        return Timeline([*earlier, *at_the_step])

    def launch_going_on_from(self, step: int) -> Start:
        """Returns the start of the launch that trained on from `step`, or else the first start."""
        begun = [start for start in self.starts if start.step <= step]
        return begun[-1] if begun else self.starts[0]

    def rates_at(self, step: int) -> Rates | None:
        """Returns the rates that were in force at `step`, if any are recorded."""
        return self.rates.get(max((since for since in self.rates if since <= step), default=-1))

    def write(self, directory: str) -> None:
        """Replaces the file. A start leaves out its config if the one before had the same."""
        lines = []
        last_config = None
        for entry in self.entries:
            content = _as_json(entry)
            if isinstance(entry, Start):
                if entry.config == last_config:
                    del content["config"]
                last_config = entry.config
            lines.append(_line(content))
        files.replace(_path(directory), b"".join(lines))


class TimelineLog:
    """Appends one launch's entries. It writes nothing for a trainer that has no `start`."""

    def __init__(self, directory: str, earlier: Journal, start: Start | None) -> None:
        self._path = _path(directory)
        self._is_recording = start is not None
        self._is_synced = True
        self._rates: Rates | None = None
        if start:
            kept = Timeline.read(directory, earlier).up_to(start.step)
            Timeline([*kept.entries, start]).write(directory)

    def note_rates(self, rates: Rates) -> None:
        """Appends the rates, unless they are in force already."""
        if self._rates is None or dataclasses.replace(self._rates, step=rates.step) != rates:
            self.append(rates)
            self._rates = rates

    def append(self, entry: Entry) -> None:
        if self._is_recording:
            files.append(self._path, _line(_as_json(entry)))
            self._is_synced = False

    def sync(self) -> None:
        """Waits until the entries are on the disk."""
        if not self._is_synced:
            self._is_synced = True
            files.sync(self._path)


def bad_steps(directory: str) -> list[BadStep]:
    """Returns the steps that the run has taken back."""
    return Timeline(_read_entries(directory)).bad_steps


def starts_with_changes(directory: str) -> list[Start]:
    """Returns the launches that went on under an edit."""
    return [start for start in Timeline(_read_entries(directory)).starts if start.changes]


def _read_entries(directory: str) -> list[Entry]:
    path = _path(directory)
    if not files.exists(path):
        return []
    entries: list[Entry] = []
    last_config = None
    # What follows the last newline is still being written, or was cut short.
    for line in files.read(path).split(b"\n")[:-1]:
        try:
            content = json.loads(line)
            if content["kind"] == "start":
                last_config = content.setdefault("config", last_config)
            if content["kind"] in _KINDS:
                entries.append(from_json(_KINDS[content["kind"]], content))
        except (ValueError, KeyError, TypeError):
            messages.warn_once(f"Passing over what is unreadable in {path}.")
    return entries


def _config_texts(directory: str) -> list[str | None]:
    return [*config.earlier_texts(directory), stored_config.whole_text(directory)]


def _as_json(entry: Entry) -> dict[str, Json]:
    return {"kind": _NAMES[type(entry)], **vars(entry)}


def _line(content: Mapping[str, Json]) -> bytes:
    return json.dumps(content).encode() + b"\n"


def _path(directory: str) -> str:
    return os.path.join(directory, Name.TIMELINE)
