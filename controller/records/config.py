"""config.gin: every binding and the defaults used, and how they changed between launches."""

import ast
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from controller.migration.names import Respelling
from controller.support import files
from controller.support.layout import Name
from controller.support.text import decode_text

_DEFAULTS_HEADING = "# Defaults used"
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
    """A setting with two values in gin's syntax. None means that it is unset."""

    setting: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        return f"{self.setting}: {self.old or 'unset'} -> {self.new or 'unset'}"


@dataclasses.dataclass(frozen=True)
class Config:
    """An experiment's settings by name, with their values in gin's syntax.

    Attributes:
      imports: The modules that define its configurables.
      bindings: The settings that the user gave.
      defaults: The other parameters of the configurables that were called.
      unstorable: The names of the bindings whose values gin's syntax cannot express.
      import_folders: Where the modules are found. run.json keeps these, and config.gin does not.
    """

    imports: tuple[str, ...]
    bindings: Mapping[str, str]
    defaults: Mapping[str, str]
    unstorable: tuple[str, ...] = ()
    import_folders: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Config":
        """Reads what the method `text` has written."""
        chosen, _, defaults = text.partition(f"\n{_DEFAULTS_HEADING}")
        return cls(
            imports=_lines_after("import ", chosen),
            bindings=_parse_settings(chosen),
            defaults=_parse_settings(defaults),
            unstorable=_lines_after(_UNSTORABLE, chosen),
        )

    @property
    def settings(self) -> dict[str, str]:
        """The bindings and the defaults together."""
        return {**self.defaults, **self.bindings}

    def text(self) -> str:
        """Returns the content of config.gin."""
        sections = [
            [f"import {module}" for module in self.imports],
            _format_settings(self.bindings),
            [_UNSTORABLE + name for name in self.unstorable],
            [_DEFAULTS_HEADING, *_format_settings(self.defaults)],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def values(self) -> dict[str, Any]:
        """Returns Python values, with macros filled in. One that holds a reference stays text."""
        settings = self.settings

        def value(text: str) -> object:
            if text.startswith("%") and text[1:] in settings:
                return value(settings[text[1:]])
            try:
                return ast.literal_eval(text)
            except (SyntaxError, ValueError):
                return text

        return {name: value(text) for name, text in sorted(settings.items())}

    def keeps_the_experiment(self, setting: str) -> bool:
        """Returns whether a run is the same experiment whatever this setting or macro is."""
        if "." in setting:
            return bool(_SAME_EXPERIMENT.fullmatch(setting))
        reference = re.compile(rf"%{re.escape(setting)}\b")
        users = [name for name, value in self.bindings.items() if reference.search(value)]
        return all(self.keeps_the_experiment(name) for name in users if name != setting)

    def for_weights(self) -> dict[str, Any]:
        """Returns the values that can shape a weight. The length can, through a schedule."""
        return {
            name: value
            for name, value in self.values().items()
            if name.endswith("train_steps") or not _SAME_EXPERIMENT.fullmatch(name)
        }

    def trains_like(self, old: "Config") -> bool:
        """Returns whether an earlier config has the same values, of those that shape a weight."""
        respelling = Respelling(self.settings)

        def respelled(config: Config) -> Config:
            return dataclasses.replace(
                config,
                bindings=respelling.apply(config.bindings),
                defaults=respelling.apply(config.defaults),
            )

        return respelled(self).for_weights() == respelled(old).for_weights()

    def changes_from(self, old: "Config") -> list[Change]:
        """Returns the settings that differ from those of an earlier config.

        A default that only one side lists is no change: that side merely used more code. Nor is it
        a change that a configurable has moved to another module since.
        """
        respelling = Respelling(self.settings)
        before = respelling.apply(old.settings)
        after = respelling.apply(self.settings)
        bound = respelling.apply({**old.bindings, **self.bindings})
        return [
            Change(name, before.get(name), after.get(name))
            for name in sorted({*bound, *(before.keys() & after.keys())})
            if comparable(before.get(name)) != comparable(after.get(name))
        ]

    def with_checkpoint_rules_of(self, other: "Config", *, gives_its_metric: bool) -> "Config":
        """Takes `other`'s rules for which checkpoints are best and stay. They shape no weight.

        Args:
          gives_its_metric: Whether this config is known to report the other's `best_metric`.
        """
        ours = self.values()
        theirs = other.values()
        is_same_experiment = all(
            _CHOOSES_CHECKPOINTS.fullmatch(change.setting)
            or other.keeps_the_experiment(change.setting)
            for change in other.changes_from(self)
        )
        if not (is_same_experiment or gives_its_metric):
            # The other's best_metric may need a split or a metric that this config does not give.
            theirs = {name: value for name, value in theirs.items() if ".best_" not in name}
        rules = filter(_CHOOSES_CHECKPOINTS.fullmatch, ours.keys() & theirs.keys())
        changed = {name: repr(theirs[name]) for name in rules if ours[name] != theirs[name]}
        defaults = {name: text for name, text in self.defaults.items() if name not in changed}
        return dataclasses.replace(self, bindings={**self.bindings, **changed}, defaults=defaults)


def comparable(text: str | None) -> str | None:
    """Returns a value's text in a form that makes 10000 and 1e4 equal."""
    return None if text is None else text.removesuffix(".0")


def config_path(directory: str) -> str:
    return os.path.join(directory, Name.CONFIG)


def read_text(directory: str) -> str | None:
    """Returns config.gin just as the file has it. `stored_config` knows when that is cut short."""
    path = config_path(directory)
    return decode_text(files.read(path)) if files.exists(path) else None


def write_text(directory: str, text: str) -> None:
    """Writes config.gin, and keeps a different earlier one in configs/."""
    path = config_path(directory)
    earlier = read_text(directory)
    if earlier == text:
        return
    if earlier and not text.startswith(earlier):
        files.make_directory(os.path.join(directory, Name.EARLIER_CONFIGS))
        free_path = next(itertools.filterfalse(files.exists, _earlier_paths(directory)))
        files.replace(free_path, files.read(path))
    files.replace(path, text.encode())


def earlier_texts(directory: str) -> list[str]:
    """Returns the configs in configs/, oldest first."""
    paths = itertools.takewhile(files.exists, _earlier_paths(directory))
    return [decode_text(files.read(path)) for path in paths]


def _earlier_paths(directory: str) -> Iterator[str]:
    for number in itertools.count(1):
        yield os.path.join(directory, Name.EARLIER_CONFIGS, f"{number}.gin")


def _lines_after(prefix: str, text: str) -> tuple[str, ...]:
    """Returns the rest of each line that begins with `prefix`."""
    return tuple(line.removeprefix(prefix) for line in text.splitlines() if line.startswith(prefix))


def _parse_settings(text: str) -> dict[str, str]:
    parts = (line.partition(" = ") for line in text.splitlines() if not line.startswith("#"))
    return {name: value for name, equals, value in parts if equals}


def _format_settings(settings: Mapping[str, str]) -> list[str]:
    return [f"{name} = {value}" for name, value in sorted(settings.items())]
