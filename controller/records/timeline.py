"""timeline.jsonl: against its step, all that shaped the run's weights beyond the seed and the data.

It holds only what still stands: a launch drops whatever came after its checkpoint.
"""

import dataclasses
import itertools
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from controller.checkpoints import manifest
from controller.records import config, stored_config
from controller.records.checkpoint_state import CheckpointState
from controller.records.journal import Journal, from_json
from controller.support import files, messages
from controller.support.layout import Name


@dataclasses.dataclass(frozen=True)
class Start:
    """A launch that trained on from `step`.

    Attributes:
      config: Its text, or None if that is not known.
      conditions: The release, the libraries and the devices.
      inexact: What a restart within this launch would have lost, if anything.
      warm_start: The very checkpoint that it took, since a run's best may change.
      changes: The edits that it went on under, each as a sentence.
      commit: The git commit of the user's code.
    """

    step: int
    launch: int
    config: str | None = None
    conditions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    inexact: str | None = None
    warm_start: str | None = None
    changes: Sequence[str] = ()
    commit: str | None = None


@dataclasses.dataclass(frozen=True)
class Rates:
    """In force from `step` on.

    Attributes:
      multiplier: That of hooks, `of_hooks`, times that of plateaus.
      variables: The optimizers' own rates, where they are no schedules.
    """

    step: int
    multiplier: float
    of_hooks: float
    variables: Sequence[float]


@dataclasses.dataclass(frozen=True)
class BadStep:
    """One that was taken back."""

    step: int
    fault: str
    examples: Sequence[str]

    def describe(self) -> str:
        examples = f" It had {messages.some(self.examples, 'odd example')}." * bool(self.examples)
        return f"{self.fault}.{examples}"


Entry = Start | Rates | BadStep
_KINDS = {"start": Start, "rates": Rates, "bad_step": BadStep}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class Timeline:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = list(entries)
        self.starts = [each for each in entries if isinstance(each, Start)]
        self.rates = {each.step: each for each in entries if isinstance(each, Rates)}
        self.bad_steps = [each for each in entries if isinstance(each, BadStep)]

    @classmethod
    def read(cls, directory: str, record: Journal) -> "Timeline":
        entries = _read_entries(directory)
        starts = [each for each in entries if isinstance(each, Start)]
        return cls([*_unrecorded_starts(directory, record, starts), *entries])

    def up_to(self, step: int) -> "Timeline":
        """What went into the state at `step`. Starts and rates there go into the next."""
        earlier = [each for each in self.entries if each.step < step]
        return Timeline([*earlier, *(each for each in self.bad_steps if each.step == step)])

    def launch_going_on_from(self, step: int) -> Start:
        return [self.starts[0], *(each for each in self.starts if each.step <= step)][-1]

    def rates_at(self, step: int) -> Rates | None:
        return self.rates.get(max((at for at in self.rates if at <= step), default=-1))

    def write(self, directory: str) -> None:
        lines, last_config = [], None
        for entry in self.entries:
            content = _as_json(entry)
            if isinstance(entry, Start):
                if entry.config == last_config:
                    del content["config"]
                last_config = entry.config
            lines.append(_line(content))
        files.replace(_path(directory), b"".join(lines))


class TimelineLog:
    """A launch's. It writes nothing for a trainer that has no `start` to record."""

    def __init__(self, directory: str, earlier: Journal, start: Start | None) -> None:
        self._path, self._is_synced = _path(directory), True
        self._rates: Rates | None = None
        if start:
            kept = Timeline.read(directory, earlier).up_to(start.step)
            Timeline([*kept.entries, start]).write(directory)
        self._is_kept = start is not None

    def note_rates(self, rates: Rates) -> None:
        if self._rates is None or dataclasses.replace(self._rates, step=rates.step) != rates:
            self.append(rates)
            self._rates = rates

    def append(self, entry: Entry) -> None:
        if self._is_kept:
            files.append(self._path, _line(_as_json(entry)))
            self._is_synced = False

    def sync(self) -> None:
        if not self._is_synced:
            self._is_synced = True
            files.sync(self._path)


def bad_steps(directory: str) -> list[BadStep]:
    return Timeline(_read_entries(directory)).bad_steps


def _read_entries(directory: str) -> list[Entry]:
    path, last_config = _path(directory), None
    entries: list[Entry] = []
    # What follows the last newline is still being written, or was cut short.
    for line in files.read(path).split(b"\n")[:-1] if files.exists(path) else ():
        try:
            content = json.loads(line)
            if content["kind"] == "start":
                last_config = content.setdefault("config", last_config)
            if content["kind"] in _KINDS:
                entries.append(from_json(_KINDS[content["kind"]], content))
        except (ValueError, KeyError, TypeError):
            messages.warn_once(f"Passing over what is unreadable in {path}.")
    return entries


def _unrecorded_starts(directory: str, record: Journal, recorded: Sequence[Start]) -> list[Start]:
    """Format 1 has each config that it launched with, in order, but not the steps of each."""
    until = recorded[0].launch if recorded else float("inf")
    launches = [each for each in record.launches if each.number < until]
    if not launches or (recorded and recorded[0].step == 0):
        return []
    texts = _configs_of(len(launches), directory, {each.config for each in recorded})
    conditions = _conditions_in_checkpoints(directory)
    starts = [
        Start(each.first_step, each.number, text, conditions.get(each.number, {}))
        for each, text in zip(launches, texts, strict=True)
    ]
    steps = [each.step for each in (*starts, *recorded[:1])]
    return [each for n, each in enumerate(starts) if all(each.step < at for at in steps[n + 1 :])]


def _configs_of(launches: int, directory: str, later: Collection[str | None]) -> list[str | None]:
    """One for each of the first `launches`. It is None where that cannot be told."""
    stored = [*config.earlier_texts(directory), stored_config.whole_text(directory)]
    texts = list(itertools.takewhile(lambda text: text not in later, stored)) or stored[:1]
    settings = [config.Config.parse(text or "").for_weights() for text in texts]
    if all(each == settings[0] for each in settings):
        return texts[:1] * launches
    if len(texts) == launches:
        return texts
    return [texts[0], *[None] * (launches - 2), texts[-1]][-launches:]


def _conditions_in_checkpoints(directory: str) -> dict[int, dict[str, Any]]:
    """By launch."""
    checkpoints, _ = manifest.list_checkpoints(directory)
    states = {each.launch: CheckpointState.of(each).trainer or {} for each in checkpoints}
    return {launch: {"XLA": state.get("xla") or "off"} for launch, state in states.items()}


def _as_json(entry: Entry) -> dict[str, Any]:
    return {"kind": _NAMES[type(entry)], **vars(entry)}


def _line(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content).encode() + b"\n"


def _path(directory: str) -> str:
    return os.path.join(directory, Name.TIMELINE)
