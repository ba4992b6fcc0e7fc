"""A run's own config, which describes its newest checkpoint: reading it, and when to write it."""

import logging

from controller.errors import ConfigError
from controller.records import config
from controller.records.config import Config
from controller.records.journal import Journal
from controller.support import messages

_log = logging.getLogger("epicycle")


def read(directory: str) -> Config | None:
    """None also if it is cut short, and cannot be rebuilt."""
    return None if (whole := whole_text(directory)) is None else Config.parse(whole)


def whole_text(directory: str) -> str | None:
    record = Journal.read(directory)
    text = _text(directory, record)
    return None if text is None or _looks_cut_short(text, record) else text


def require_text(directory: str) -> str:
    record, path = Journal.read(directory), config.config_path(directory)
    if (text := _text(directory, record)) is None:
        raise ConfigError(f"There is no {path}. Check --model_dir, or pass --gin_file.")
    if _looks_cut_short(text, record):
        raise ConfigError(
            f"{path} is cut short, and this run has no copy of it. Pass the run's gin files with "
            "--gin_file, or this one if it is whole."
        )
    return text


def at_launch(directory: str, record: Journal, launched_with: Config) -> str:
    """The text to store until the launch has weights of its own to describe."""
    earlier = read(directory)
    if earlier and (changes := launched_with.changes_from(earlier)):
        _log.info("The config has changed:%s", "".join(f"\n  {each}" for each in changes))
    if not (earlier and record.has_committed):
        return launched_with.text()
    updated = earlier.choosing_as(launched_with)
    return require_text(directory) if updated == earlier else updated.text()


def _text(directory: str, record: Journal) -> str | None:
    text, copy = config.read_text(directory), record.config
    if copy and copy.startswith(text or "") and copy != text:
        if copy != f"{text}\n":
            problem = "missing" if text is None else "cut short"
            messages.warn_once(f"{config.config_path(directory)} is {problem}. Its copy is used.")
        return copy
    return text


def _looks_cut_short(text: str, record: Journal) -> bool:
    """For format 1. Losing whole lines of defaults does no harm."""
    is_whole = config.DEFAULTS_HEADING in text and text.endswith("\n")
    return record.has_committed and record.config is None and not is_whole
