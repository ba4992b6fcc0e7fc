"""Starts a new run from some or all of another checkpoint's weights."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from controller.checkpoints import selection
from controller.checkpoints.tensors import TensorReader
from controller.errors import ConfigError
from controller.records.journal import Journal
from controller.support import checks, files

_log = logging.getLogger("epicycle")

_CHECKPOINT_PATH = re.compile(r"ckpt-([0-9]+)(\.index|\.json)?")


@gin.configurable
class WarmStart:
    """Loads model weights only: the step, the optimizer and the random state start afresh.

    Args:
      checkpoint: A run directory (its best checkpoint, else its latest), or `<run>/ckpt-<step>`.
      include: Patterns of the variables to load; all by default. A pattern matches a variable's
        path or any folder of it, with or without the leading `model/`. `*` matches any text.
      exclude: Patterns of variables to leave as initialised.
    """

    def __init__(
        self,
        checkpoint: str | None = None,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
    ) -> None:
        self._include = _checked_patterns("WarmStart.include", include)
        self._exclude = _checked_patterns("WarmStart.exclude", exclude)
        self.checkpoint = None
        if checkpoint is not None:
            self.checkpoint = checks.text("WarmStart.checkpoint", checkpoint)
        elif self._include or self._exclude:
            raise ConfigError(
                "WarmStart has patterns but nothing to load: set WarmStart.checkpoint.",
                setting="WarmStart.include" if self._include else "WarmStart.exclude",
            )

    def load_into(self, weights: Mapping[str, tf.Variable]) -> None:
        if self.checkpoint is None:
            return
        reader = TensorReader(_find_prefix(self.checkpoint))
        shared = [key for key in weights if key in reader.shapes]
        chosen = _matching("WarmStart.include", self._include, shared) or set(shared)
        chosen -= _matching("WarmStart.exclude", self._exclude, list(weights))
        if not chosen:
            saved = [key for key in sorted(reader.shapes) if key.startswith("model/")]
            raise ConfigError(
                f"WarmStart would load nothing from {reader.prefix}.\n"
                f"It has {_some(saved)}.\nThe model has {_some(list(weights))}.",
                setting="WarmStart.checkpoint",
            )
        loaded = {key: variable for key, variable in weights.items() if key in chosen}
        reader.load(loaded, remedy="Leave such variables out with WarmStart.exclude.")
        _log.info("Warm start from %s loaded %s.", reader.prefix, _some(list(loaded)))
        if fresh := [key for key in weights if key not in chosen]:
            _log.info("Left as initialised: %s.", _some(fresh))


def _find_prefix(location: str) -> str:
    directory, step = files.resolve(location), None
    match = _CHECKPOINT_PATH.fullmatch(os.path.basename(directory))
    if match and not files.is_directory(directory):
        directory, step = os.path.dirname(directory), match[1]
    try:
        directory = files.checkpoint_directory(directory)
        return selection.select(directory, step, Journal.read(directory).objective).prefix
    except ConfigError as error:
        raise ConfigError(error.message, setting="WarmStart.checkpoint") from error


def _checked_patterns(setting: str, patterns: Any) -> list[str]:
    return [checks.text(setting, pattern) for pattern in checks.as_list(patterns)]


def _matching(setting: str, patterns: Sequence[str], keys: Sequence[str]) -> set[str]:
    matched = set()
    for pattern in patterns:
        body = ".*".join(map(re.escape, pattern.rstrip("/").split("*")))
        found = [key for key in keys if re.fullmatch(f"(model/)?{body}(/.*)?", key)]
        if not found:
            raise ConfigError(
                f"{pattern!r} in {setting} matches none of {_some(keys)}.", setting=setting
            )
        matched.update(found)
    return matched


def _some(keys: Sequence[str], limit: int = 8) -> str:
    more = ", ..." if len(keys) > limit else ""
    return f"{len(keys)} variables ({', '.join(keys[:limit])}{more})"
