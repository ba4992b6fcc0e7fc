"""Turns gin files and bindings into an Experiment.

TensorFlow takes seconds to import, so all that can fail without it is tried first.
"""

import copy
import dataclasses
import logging
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from controller.compat.gin_private import Reference
from controller.config import deeplab2, imports, origins, relocation
from controller.config.bindings import Bindings
from controller.config.script import Script, SourceLine, read_text
from controller.errors import ConfigError
from controller.migration import stored_config as migration
from controller.records import stored_config
from controller.records.config import Config, config_path

if TYPE_CHECKING:
    from controller.experiment import Experiment

_log = logging.getLogger("epicycle")

_SOURCES: "weakref.WeakKeyDictionary[Experiment, ConfigSource]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class ConfigSource:
    """The gin files and bindings that describe one Experiment.

    It reads the files when it is made. Call `load` only once.

    Attributes:
      began: When it was made, by `time.monotonic`. The launch's time limit counts from then.
      stored_in: A run directory, whose stored config stands in for `gin_files` if there are none.
      stored_text: Another of that run's configs, in place of its last.
    """

    gin_files: Sequence[str] = ()
    bindings: Sequence[str] = ()
    deeplab2_config: str | None = None
    stored_in: str | None = None
    show_tf_logs: bool = False
    stored_text: str | None = None

    def __post_init__(self) -> None:
        self.began = time.monotonic()
        self._script = Script()
        for name in self.gin_files:
            self._script.add_file(name)
        self._folders = [*self._script.folders, os.getcwd()]
        self._overrides: list[tuple[str, str]] = []  # Each one's text, and where it is from.

    def given(self, name: str) -> Any:
        """Returns the value that `bindings` give a setting, or None."""
        return self.given_values().get(name)

    def given_values(self) -> dict[str, Any]:
        """Returns the values that `bindings` give, by name."""
        script = Script()
        self._add_bindings(script)
        return {binding.name: binding.value for binding in script.bindings}

    def all_values(self) -> dict[str, Any]:
        """Returns the values of the files and of `bindings`, by name.

        A macro is filled in where it is a whole value, also in a dict.
        """
        values = {binding.name: binding.value for binding in self._script.bindings}
        values |= self.given_values()

        def filled(value: object, depth: int = 0) -> object:
            if isinstance(value, dict):
                return {key: filled(item, depth) for key, item in value.items()}
            macro = value.macro if isinstance(value, Reference) else None
            if macro in values and depth < len(values):  # A longer chain of macros is a cycle.
                return filled(values[macro], depth + 1)
            return value

        return {name: filled(value) for name, value in values.items()}

    def located(self, error: ConfigError) -> ConfigError:
        """Returns the error with the line that set its setting, if a file did."""
        found = [binding for binding in self._script.bindings if binding.name == error.setting]
        if not found or error.setting in self.given_values():
            return error
        return found[-1].place.error(error.message)

    def override(self, values: Mapping[str, str], source: str) -> None:
        """Adds values in gin's syntax that win over all others. Messages name their `source`."""
        text = "\n".join(f"{name} = {value}" for name, value in values.items())
        self._overrides.append((text, source))

    def load(self, *, for_training: bool = False) -> "Experiment":
        """Imports TensorFlow and the user's modules, and makes the Experiment.

        Only an experiment `for_training` starts its strategy, and is made in its scope.
        """
        unloaded = copy.deepcopy(self)
        experiment = self._load(for_training=for_training)
        _SOURCES[experiment] = unloaded
        return experiment

    def _load(self, *, for_training: bool) -> "Experiment":
        stored = None
        if self.stored_in and not self.gin_files:
            stored = self._add_stored(self.stored_in)
        if self.deeplab2_config is not None:
            self._add_deeplab2_config(self.deeplab2_config)
        self._add_bindings(self._script)
        for text, source in self._overrides:
            self._script.add_text(text, source)
        imports.import_tensorflow(show_logs=self.show_tf_logs)
        flags.FLAGS.mark_as_parsed()  # So that the user's modules can read their defaults.
        bindings = Bindings(self._script, self._folders, stored)

        from controller.cluster.heartbeat import ending_together
        from controller.experiment import Experiment, start_bound_replicas

        with bindings.applied():
            bindings.require_secrets(calls_hooks=for_training and self.stored_text is None)
            if not for_training:
                return origins.noted(Experiment(), bindings)
            replicas = start_bound_replicas(self.began)
        with ending_together(replicas.heartbeat), bindings.applied(), replicas.scope():
            return origins.noted(Experiment(replicas), bindings)

    def _add_bindings(self, script: Script) -> None:
        for number, text in enumerate(self.bindings, 1):
            script.add_text(text, f"--gin_bindings #{number}")

    def _add_deeplab2_config(self, path: str) -> None:
        text = read_text(Path(path).expanduser())
        translation = deeplab2.translate(text, path)
        lines = text.split("\n")
        for setting in translation.settings:
            place = SourceLine(path, setting.line, lines[setting.line - 1])
            self._script.add_setting(setting.name, setting.value, place)
        report = [f"# {path}, as gin", *map(str, translation.settings)]
        report += [f"# Not used: {section}" for section in translation.unused]
        _log.info("%s", "\n".join(report))

    def _add_stored(self, directory: str) -> Config:
        text = self.stored_text or stored_config.require_text(directory)
        text = migration.with_todays_imports(text)
        self._script.add_text(text, config_path(directory), is_stored=True)
        config = Config.parse(text)
        folders = relocation.import_folders(directory, config.imports)
        self._folders = list(dict.fromkeys([*folders, *self._folders]))
        return config


def source_of(experiment: "Experiment") -> ConfigSource | None:
    """Returns a source that can load the Experiment again, or None if it was made in Python."""
    return copy.deepcopy(_SOURCES.get(experiment))
