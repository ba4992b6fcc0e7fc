"""config.gin: every binding and the defaults used, and how they changed between launches."""

import ast
import dataclasses
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from controller.support import files
from controller.support.layout import Name
from controller.support.text import decode_text

DEFAULTS_HEADING = "# Defaults used"
_UNSTORABLE = "# Cannot be stored: "
# Cadences, retention, the time limit and the length of the run.
_SAME_EXPERIMENT = re.compile(
    r"(.*[./])?(CheckpointHook\.\w+|Controller\.steps_per_loop"
    r"|Experiment\.(train_steps|max_run_secs|stall_secs)"
    r"|EvalHook\.(throttle_secs|max_time_share|continuous_timeout_secs)"
    r"|\w+\.(every_steps|every_secs|at_steps))"
)
_CHOOSES_CHECKPOINTS = re.compile(
    r"(.*[./])?(Experiment\.best_\w+|CheckpointHook\.(max_to_keep|keep_\w+))"
)


@dataclasses.dataclass(frozen=True)
class Change:
    setting: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        return f"{self.setting}: {self.old or 'unset'} -> {self.new or 'unset'}"


@dataclasses.dataclass(frozen=True)
class Config:
    """Settings by name, with their values in gin's syntax. run.json keeps `import_folders`."""

    imports: tuple[str, ...]
    bindings: Mapping[str, str]
    defaults: Mapping[str, str]
    unstorable: tuple[str, ...] = ()
    import_folders: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Config":
        chosen, _, defaults = text.partition(f"\n{DEFAULTS_HEADING}")
        lines = chosen.splitlines()
        return cls(
            tuple(line.removeprefix("import ") for line in lines if line.startswith("import ")),
            _parse_settings(chosen),
            _parse_settings(defaults),
            tuple(line.removeprefix(_UNSTORABLE) for line in lines if line.startswith(_UNSTORABLE)),
        )

    def text(self) -> str:
        sections = [
            [f"import {module}" for module in self.imports],
            [f"{name} = {value}" for name, value in sorted(self.bindings.items())],
            [_UNSTORABLE + name for name in self.unstorable],
            [
                DEFAULTS_HEADING,
                *(f"{name} = {value}" for name, value in sorted(self.defaults.items())),
            ],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def values(self) -> dict[str, Any]:
        """As Python values, with macros filled in. One with a reference in it stays as text."""
        texts = {**self.defaults, **self.bindings}

        def value(text: str) -> Any:
            if text.startswith("%") and text[1:] in texts:
                return value(texts[text[1:]])
            try:
                return ast.literal_eval(text)
            except (SyntaxError, ValueError):
                return text

        return {name: value(text) for name, text in sorted(texts.items())}

    def keeps_the_experiment(self, setting: str) -> bool:
        """Whether a run is the same experiment whatever this setting or macro is."""
        if "." in setting:
            return bool(_SAME_EXPERIMENT.fullmatch(setting))
        reference = re.compile(rf"%{re.escape(setting)}\b")
        users = [name for name, value in self.bindings.items() if reference.search(value)]
        return all(self.keeps_the_experiment(name) for name in users if name != setting)

    def for_weights(self) -> dict[str, Any]:
        """The values, without those that cannot shape a weight. A schedule may use the length."""
        return {
            name: value
            for name, value in self.values().items()
            if name.endswith("train_steps") or not _SAME_EXPERIMENT.fullmatch(name)
        }

    def changes_from(self, old: "Config") -> list[Change]:
        """A default that only one side lists is no change: that side merely used more code."""
        before, after = {**old.defaults, **old.bindings}, {**self.defaults, **self.bindings}
        names = {*old.bindings, *self.bindings, *(before.keys() & after.keys())}
        return [
            Change(name, before.get(name), after.get(name))
            for name in sorted(names)
            if comparable(before.get(name)) != comparable(after.get(name))
        ]

    def choosing_as(self, other: "Config") -> "Config":
        """With `other`'s rules for which checkpoints are best and stay, which shape no weight."""
        ours, theirs = self.values(), other.values()
        changes = (each.setting for each in other.changes_from(self))
        if not all(
            _CHOOSES_CHECKPOINTS.fullmatch(n) or other.keeps_the_experiment(n) for n in changes
        ):
            # The other's best_metric may need a split or a metric that this config does not give.
            theirs = {name: value for name, value in theirs.items() if ".best_" not in name}
        changed = {
            name: repr(theirs[name])
            for name in filter(_CHOOSES_CHECKPOINTS.fullmatch, ours.keys() & theirs.keys())
            if ours[name] != theirs[name]
        }
        defaults = {name: text for name, text in self.defaults.items() if name not in changed}
        return dataclasses.replace(self, bindings={**self.bindings, **changed}, defaults=defaults)


def read_text(directory: str) -> str | None:
    """As the file has it. `stored_config` knows when that is cut short."""
    path = config_path(directory)
    return decode_text(files.read(path)) if files.exists(path) else None


def write_text(directory: str, text: str) -> None:
    """Moves a different earlier config to configs/."""
    path, earlier = config_path(directory), read_text(directory)
    if earlier == text:
        return
    if earlier and not text.startswith(earlier):
        files.make_directory(os.path.join(directory, Name.EARLIER_CONFIGS))
        places = (
            os.path.join(directory, Name.EARLIER_CONFIGS, f"{n}.gin") for n in itertools.count(1)
        )
        files.replace(next(place for place in places if not files.exists(place)), files.read(path))
    files.replace(path, text.encode())


def earlier_texts(directory: str) -> list[str]:
    places = (os.path.join(directory, Name.EARLIER_CONFIGS, f"{n}.gin") for n in itertools.count(1))
    return [decode_text(files.read(each)) for each in itertools.takewhile(files.exists, places)]


def config_path(directory: str) -> str:
    return os.path.join(directory, Name.CONFIG)


def _parse_settings(text: str) -> dict[str, str]:
    parts = (line.partition(" = ") for line in text.splitlines() if not line.startswith("#"))
    return {name: value for name, equals, value in parts if equals}


def comparable(text: str | None) -> str | None:
    """10000 and 1e4 are one value."""
    return text and text.removesuffix(".0")
