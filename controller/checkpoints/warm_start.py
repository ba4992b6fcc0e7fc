"""Starts a new run from some or all of another checkpoint's weights."""

import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import gin

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.errors import ConfigError
from controller.support import checks, files
from controller.support.messages import some
from controller.types import Json

_log = logging.getLogger("epicycle")

_CHECKPOINT_PATH = re.compile(r"ckpt-([0-9]+)(\.index|\.json)?")
_MAX_VALUES_READ = 1 << 20

# This maps each variable's key to the ways that it reads by the names of its layers.
Spellings = Mapping[str, Sequence[str]]
# A key that begins so gives only a position. Its first spelling says where the variable is.
UNNAMED = "model/unnamed/"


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
        self.takes_all = not (self._include or self._exclude)
        self.checkpoint: str | None = None
        if checkpoint is not None:
            self.checkpoint = checks.text("WarmStart.checkpoint", checkpoint)
        elif not self.takes_all:
            raise ConfigError(
                "WarmStart has patterns but nothing to load: set WarmStart.checkpoint.",
                setting="WarmStart.include" if self._include else "WarmStart.exclude",
            )

    def describe(self) -> dict[str, Json]:
        """Returns its settings, by their gin names."""
        return {
            "WarmStart.checkpoint": _describe_path(self.checkpoint) if self.checkpoint else None,
            "WarmStart.include": self._include or None,
            "WarmStart.exclude": self._exclude or None,
        }

    def find(self, select: Callable[[str, str | None], Checkpoint]) -> Checkpoint | None:
        """Returns the checkpoint to start from, or None if none was set.

        Args:
          select: Takes a run directory and a step, or None for no step, and returns a checkpoint.
        """
        if self.checkpoint is None:
            return None
        directory = files.resolve(self.checkpoint)
        step = None
        match = _CHECKPOINT_PATH.fullmatch(os.path.basename(directory))
        if match and not files.is_directory(directory):
            directory = os.path.dirname(directory)
            step = match[1]
        try:
            return select(directory, step)
        except ConfigError as error:
            raise ConfigError(error.message, setting="WarmStart.checkpoint") from error

    def wanted(self, keys: Spellings) -> set[str]:
        """Returns the keys that are included and not excluded."""
        included = _matching_any(self._include, keys) if self._include else set(keys)
        return included - _matching_any(self._exclude, keys)

    def choose(self, reader: TensorReader, keys: Spellings) -> set[str]:
        """Returns the `wanted` keys that the checkpoint has. Each pattern must match some."""
        shared = {key: names for key, names in keys.items() if key in reader.shapes}
        require_matches("WarmStart.include", self._include, shared)
        require_matches("WarmStart.exclude", self._exclude, keys)
        chosen = self.wanted(keys) & set(shared)
        if not chosen:
            saved = [key for key in sorted(reader.shapes) if key.startswith("model/")]
            raise ConfigError(
                f"WarmStart would load nothing from {reader.prefix}.\n"
                f"It has {some(saved)}.\nThe model has {some(keys)}.",
                setting="WarmStart.checkpoint",
            )
        return chosen

    def report(self, reader: TensorReader, keys: Sequence[str], chosen: Collection[str]) -> None:
        """Logs which variables were loaded, and which were not."""
        loaded = [key for key in keys if key in chosen]
        _log.info("Warm start from %s loaded %s.", reader.prefix, some(loaded))
        if fresh := [key for key in keys if key not in chosen]:
            _log.info("Left as initialised: %s.", some(fresh))


def digest_of_weights(prefix: str) -> str:
    """Returns a digest that tells a checkpoint's model from one that was trained otherwise.

    It reads only the smallest variables, such as biases, which training changes as well.
    """
    reader = TensorReader(prefix)
    keys = [key for key, dtype in reader.dtypes.items() if dtype.is_floating]
    keys = [key for key in keys if key.startswith("model/")]
    keys.sort(key=lambda key: (math.prod(reader.shapes[key]), key))
    sizes = itertools.accumulate(math.prod(reader.shapes[key]) for key in keys)
    chosen = [key for key, size in zip(keys, sizes, strict=True) if size <= _MAX_VALUES_READ]
    values = dict(reader.read_many(chosen or keys[:1]))
    return manifest.sha256(b"".join(values[key].numpy().tobytes() for key in sorted(values)))


def require_matches(setting: str, patterns: Sequence[str], keys: Spellings) -> set[str]:
    """Returns the keys that any pattern matches. Each pattern must match some."""
    if unmatched := [pattern for pattern in patterns if not _matching(pattern, keys)]:
        layers = dict.fromkeys(name.partition("/")[0] for names in keys.values() for name in names)
        raise ConfigError(
            f"{unmatched[0]!r} in {setting} matches none of {some(keys)}, and none of "
            f"{some(layers, 'layer')}.",
            setting=setting,
        )
    return _matching_any(patterns, keys)


def _describe_path(checkpoint: str) -> str:
    """Names a run or a checkpoint by the end of its path, which a moved folder keeps."""
    folder, name = os.path.split(files.resolve(checkpoint))
    if match := _CHECKPOINT_PATH.fullmatch(name):
        return f"step {match[1]} of the run {os.path.basename(folder)}"
    return f"the run {name}"


def _checked_patterns(setting: str, patterns: object) -> list[str]:
    return [checks.text(setting, pattern) for pattern in checks.as_list(patterns)]


def _matching_any(patterns: Sequence[str], keys: Spellings) -> set[str]:
    return {key for pattern in patterns for key in _matching(pattern, keys)}


def _matching(pattern: str, keys: Spellings) -> list[str]:
    """Returns the keys that a pattern matches, or if there are none, those whose layers it does."""
    body = ".*".join(map(re.escape, pattern.rstrip("/").split("*")))
    matches = re.compile(f"(model/)?{body}(/.*)?").fullmatch

    def matches_by_key(key: str) -> bool:
        places = keys[key][:1] if key.startswith(UNNAMED) else ()
        return any(map(matches, (key, *places)))

    if by_key := list(filter(matches_by_key, keys)):
        return by_key
    return [key for key, spellings in keys.items() if any(map(matches, spellings))]
