"""A run's own config, which describes its newest checkpoint: reading it, and when to write it."""

import logging
import re

from controller.checkpoints import manifest
from controller.errors import ConfigError
from controller.migration import stored_config as migration
from controller.records import config
from controller.records.config import Config
from controller.records.journal import Journal
from controller.records.ranking.scores import Scores
from controller.support import messages

_log = logging.getLogger("epicycle")

_IMPORT_OR_REFERENCE = re.compile(r"(?m)^(?:import|from) .*|@[\w./]+")


def read(directory: str) -> Config | None:
    """Returns the run's config, or None if it is missing or cut short and cannot be rebuilt."""
    text = whole_text(directory)
    return None if text is None else Config.parse(text)


def whole_text(directory: str) -> str | None:
    """Returns the text of the config that `read` returns."""
    record = Journal.read(directory)
    text = _text_or_copy(directory, record)
    if text is None or _is_cut_short_with_no_copy(text, record):
        return None
    return text


def require_text(directory: str) -> str:
    """Returns the text of the run's config, or raises an error that says why it has none."""
    record = Journal.read(directory)
    path = config.config_path(directory)
    text = _text_or_copy(directory, record)
    if text is None:
        raise ConfigError(f"There is no {path}. Check --model_dir, or pass --gin_file.")
    if _is_cut_short_with_no_copy(text, record):
        raise ConfigError(
            f"{path} is cut short, and this run has no copy of it. Pass the run's gin files with "
            "--gin_file, or this one if it is whole."
        )
    return text


def at_launch(
    directory: str, record: Journal, launched_with: Config, *, is_unedited: bool = False
) -> str:
    """Returns the text to store until the launch has weights of its own to describe.

    Args:
      is_unedited: Whether the launch is known to compute what the newest checkpoint's did.
    """
    earlier = read(directory)
    changes = launched_with.changes_from(earlier) if earlier else []
    if changes:
        _log.info("The config has changed:%s", "".join(f"\n  {change}" for change in changes))
    if not (earlier and record.has_committed):
        return launched_with.text()
    if is_unedited and _names_in(earlier) - _names_in(launched_with):
        return launched_with.text()  # The user's code has been renamed, and the old names are gone.
    newest = max(manifest.committed_steps(directory), default=-1)
    scores = Scores(directory, record, record.objective).at(newest)
    gives_its_metric = record.objective is None or record.objective.metric in scores
    updated = earlier.with_checkpoint_rules_of(launched_with, gives_its_metric=gives_its_metric)
    return require_text(directory) if updated == earlier else updated.text()


def _names_in(named_by: Config) -> set[str]:
    """Returns the modules that a config imports, and the configurables that it refers to."""
    return set(_IMPORT_OR_REFERENCE.findall(named_by.text()))


def _text_or_copy(directory: str, record: Journal) -> str | None:
    """Returns config.gin, or the journal's copy if the file is missing or only a part of that."""
    text = config.read_text(directory)
    copy = record.config
    if not copy or copy == text or not copy.startswith(text or ""):
        return text
    if copy != f"{text}\n":  # An editor may have dropped only the last newline.
        problem = "missing" if text is None else "cut short"
        messages.warn_once(f"{config.config_path(directory)} is {problem}. Its copy is used.")
    return copy


def _is_cut_short_with_no_copy(text: str, record: Journal) -> bool:
    return record.has_committed and record.config is None and migration.looks_cut_short(text)
