"""Turns gin files and bindings into an Experiment.

TensorFlow takes seconds to import, so all that can fail without it is tried first.
"""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from controller.compat.gin_private import Reference
from controller.config import deeplab2, imports, moved, origins
from controller.config.bindings import Bindings
from controller.config.script import Script, SourceLine, read_text
from controller.errors import ConfigError
from controller.records import stored_config
from controller.records.config import Config, config_path

if TYPE_CHECKING:
    from controller.experiment import Experiment

_log = logging.getLogger("epicycle")


@dataclasses.dataclass
class ConfigSource:
    """Reads the files when it is made. `load` it once.

    Attributes:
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
        self.began, self._script = time.monotonic(), Script()
        for name in self.gin_files:
            self._script.add_file(name)
        self._folders = [*self._script.folders, os.getcwd()]
        self._last: list[tuple[str, str]] = []

    def given(self, name: str) -> Any:
        """The value that `bindings` give a setting, or None."""
        return self.given_values().get(name)

    def given_values(self) -> dict[str, Any]:
        self._add_bindings(script := Script())
        return {binding.name: binding.value for binding in script.bindings}

    def all_values(self) -> dict[str, Any]:
        """Those of the files too. A macro is filled in where it is a value, also in a dict."""
        values = {each.name: each.value for each in self._script.bindings} | self.given_values()

        def filled(value: Any, depth: int = 0) -> Any:
            if isinstance(value, dict):
                return {key: filled(each, depth) for key, each in value.items()}
            name = repr(value).removeprefix("%")
            is_macro = isinstance(value, Reference) and name in values and depth < len(values)
            return filled(values[name], depth + 1) if is_macro else value

        return {name: filled(value) for name, value in values.items()}

    def located(self, error: ConfigError) -> ConfigError:
        """With the line of a file that set the error's setting."""
        found = [each for each in self._script.bindings if each.name == error.setting]
        is_from_a_file = found and error.setting not in self.given_values()
        return found[-1].place.error(error.message) if is_from_a_file else error

    def override(self, values: Mapping[str, str], source: str) -> None:
        """In gin's syntax. They win over all others, and messages say they are from `source`."""
        self._last.append(("\n".join(f"{name} = {text}" for name, text in values.items()), source))

    def load(self, *, for_training: bool = False) -> "Experiment":
        """Only an experiment `for_training` starts its strategy, and is made in its scope."""
        stored = self._add_stored(self.stored_in) if self.stored_in and not self.gin_files else None
        if self.deeplab2_config is not None:
            self._add_deeplab2_config(self.deeplab2_config)
        self._add_bindings(self._script)
        for text, source in self._last:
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
        translation, rows = deeplab2.translate(text, path), text.split("\n")
        for each in translation.settings:
            place = SourceLine(path, each.line, rows[each.line - 1])
            self._script.add_setting(each.name, each.value, place)
        report = [f"# {path}, as gin", *map(str, translation.settings)]
        report += [f"# Not used: {section}" for section in translation.unused]
        _log.info("%s", "\n".join(report))

    def _add_stored(self, directory: str) -> Config:
        text = self.stored_text or stored_config.require_text(directory)
        self._script.add_text(text, config_path(directory))
        config = Config.parse(text)
        folders = moved.import_folders(directory, config.imports)
        self._folders = list(dict.fromkeys([*folders, *self._folders]))
        return config
