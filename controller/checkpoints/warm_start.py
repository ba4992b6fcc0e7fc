"""Starts a new run from some or all of another checkpoint's weights."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gin

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.errors import ConfigError
from controller.support import checks, files
from controller.support.messages import some

_log = logging.getLogger("epicycle")

_CHECKPOINT_PATH = re.compile(r"ckpt-([0-9]+)(\.index|\.json)?")

Spellings = Mapping[str, Sequence[str]]  # Each key, and how it reads by the names of its layers.


@gin.configurable
class WarmStart:
    """Loads model weights only: the step, the optimizer and the random state start afresh.

    Args:
      checkpoint: A run directory (its best checkpoint, else its latest), or `<run>/ckpt-<step>`.
      include: Patterns of the variables to load; all by default. A pattern matches a variable's
        path or any folder of it, with or without the leading `model/`, or else the name of a layer
        that it is in. `*` matches any text.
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
        self.checkpoint, self.takes_all = None, not (self._include or self._exclude)
        if checkpoint is not None:
            self.checkpoint = checks.text("WarmStart.checkpoint", checkpoint)
        elif not self.takes_all:
            raise ConfigError(
                "WarmStart has patterns but nothing to load: set WarmStart.checkpoint.",
                setting="WarmStart.include" if self._include else "WarmStart.exclude",
            )

    def describe(self) -> dict[str, Any]:
        """Returns its settings. Of the path it keeps the end, which a moved folder keeps too."""
        source = None
        if self.checkpoint:
            folder, name = os.path.split(files.resolve(self.checkpoint))
            match = _CHECKPOINT_PATH.fullmatch(name)
            source = f"the run {name}"
            if match:
                source = f"step {match[1]} of the run {os.path.basename(folder)}"
        return {
            "WarmStart.checkpoint": source,
            "WarmStart.include": self._include or None,
            "WarmStart.exclude": self._exclude or None,
        }

    def find(self, select: Callable[[str, str | None], Checkpoint]) -> Checkpoint | None:
        """`select` takes a run directory, and a step or None."""
        if self.checkpoint is None:
            return None
        directory, step = files.resolve(self.checkpoint), None
        match = _CHECKPOINT_PATH.fullmatch(os.path.basename(directory))
        if match and not files.is_directory(directory):
            directory, step = os.path.dirname(directory), match[1]
        try:
            return select(directory, step)
        except ConfigError as error:
            raise ConfigError(error.message, setting="WarmStart.checkpoint") from error

    def wanted(self, keys: Spellings) -> set[str]:
        def matching(patterns: Sequence[str]) -> set[str]:
            return {key for pattern in patterns for key in _matching(pattern, keys)}

        return (matching(self._include) if self._include else set(keys)) - matching(self._exclude)

    def choose(self, reader: TensorReader, keys: Spellings) -> set[str]:
        """Like `wanted`, among those that the checkpoint has. Each pattern must match."""
        shared = {key: names for key, names in keys.items() if key in reader.shapes}
        require_matches("WarmStart.include", self._include, shared)
        require_matches("WarmStart.exclude", self._exclude, keys)
        if not (chosen := self.wanted(keys) & set(shared)):
            saved = [key for key in sorted(reader.shapes) if key.startswith("model/")]
            raise ConfigError(
                f"WarmStart would load nothing from {reader.prefix}.\n"
                f"It has {some(saved)}.\nThe model has {some(keys)}.",
                setting="WarmStart.checkpoint",
            )
        return chosen

    def report(self, reader: TensorReader, keys: Sequence[str], chosen: Collection[str]) -> None:
        loaded = [key for key in keys if key in chosen]
        _log.info("Warm start from %s loaded %s.", reader.prefix, some(loaded))
        if fresh := [key for key in keys if key not in chosen]:
            _log.info("Left as initialised: %s.", some(fresh))


def require_matches(setting: str, patterns: Sequence[str], keys: Spellings) -> set[str]:
    """Returns the keys that any pattern matches. Each pattern must match some."""
    if unmatched := [each for each in patterns if not _matching(each, keys)]:
        layers = dict.fromkeys(name.partition("/")[0] for names in keys.values() for name in names)
        raise ConfigError(
            f"{unmatched[0]!r} in {setting} matches none of {some(keys)}, and none of "
            f"{some(layers, 'layer')}.",
            setting=setting,
        )
    return {key for pattern in patterns for key in _matching(pattern, keys)}


def _checked_patterns(setting: str, patterns: Any) -> list[str]:
    return [checks.text(setting, pattern) for pattern in checks.as_list(patterns)]


def _matching(pattern: str, keys: Spellings) -> list[str]:
    body = ".*".join(map(re.escape, pattern.rstrip("/").split("*")))
    matches = re.compile(f"(model/)?{body}(/.*)?").fullmatch
    return list(filter(matches, keys)) or [key for key in keys if any(map(matches, keys[key]))]
