"""Stores the config in the run directory, and says how it changed."""

import functools
import logging
import os
import re
from collections.abc import Callable, Sequence

from controller.errors import ConfigError
from controller.hooks.base import BuiltinHook, Stage, State
from controller.records.config import Config

_log = logging.getLogger("epicycle")

# Cadences, retention, the time limit and the length of the run.
_SAME_EXPERIMENT = re.compile(
    r"(.*[./])?(CheckpointHook\.\w+|Controller\.steps_per_loop"
    r"|Experiment\.(train_steps|max_run_secs)"
    r"|EvalHook\.(throttle_secs|max_time_share|continuous_timeout_secs)"
    r"|\w+\.(every_steps|every_secs|at_steps))"
)


class ConfigHook(BuiltinHook):
    stage = Stage.SETUP

    def __init__(self, read_config: Callable[[], Config], import_folders: Sequence[str]) -> None:
        self._read_config, self._import_folders = read_config, import_folders

    @functools.cached_property
    def _config(self) -> Config:
        """Read late, since the defaults used are known only once everything is built."""
        return self._read_config()

    def on_start(self, state: State) -> None:
        earlier = Config.read(state.model_dir)
        if earlier and (changes := self._config.changes_from(earlier)):
            _log.info("The config has changed:%s", "".join(f"\n  {each}" for each in changes))
        # The folders go first, since a waiting evaluator starts as soon as it sees the config.
        self.run.journal.import_folders = [
            _portable(folder, state.model_dir) for folder in self._import_folders
        ]
        self.run.timesheet.write()
        self._config.write(state.model_dir)

    def stop_settings(self) -> str:
        return repr(sorted({**self._config.defaults, **self._config.bindings}.items()))


def refuse_another_experiment(config: Config, directory: str) -> None:
    """Keeps two experiments from merging in a directory that the user did not name."""
    earlier = Config.read(directory)
    changes = config.changes_from(earlier) if earlier else []
    if others := [each for each in changes if not _keeps_the_experiment(each.setting, config)]:
        raise ConfigError(
            f"{directory} holds a run with other settings:"
            + "".join(f"\n  {each}" for each in others)
            + "\nPass --model_dir=<a new directory> to start another run, or "
            f"--model_dir={os.path.relpath(directory)} to go on with this one."
        )


def _keeps_the_experiment(setting: str, config: Config) -> bool:
    if "." in setting:
        return bool(_SAME_EXPERIMENT.fullmatch(setting))
    reference = re.compile(rf"%{re.escape(setting)}\b")
    users = [name for name, value in config.bindings.items() if reference.search(value)]
    return all(_keeps_the_experiment(name, config) for name in users if name != setting)


def _portable(folder: str, directory: str) -> str:
    is_inside = f"{folder}/".startswith(f"{directory}/")
    return os.path.relpath(folder, directory) if is_inside else folder
