"""Reads a checkpoint of format 1 under the keys of format 2. It changes no file.

Format 1 keys slots by position, takes an optimizer on the model for part of the model, and numbers
the variables of helper objects in no fixed order. It has no vocabularies and no probe.
"""

import collections
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.compat.variables import handles_of
from controller.errors import ConfigError
from controller.types import Optimizer

_log = logging.getLogger("epicycle")

_HELD = "optimizer/held"  # Where format 2 has the optimizers that the model or the Task holds.


class KeyedOptimizers(Protocol):
    """What this module needs of the engine's `OptimizerState`, which describes the attributes."""

    roots: dict[str, Optimizer]
    variables: dict[str, tf.Variable]
    new_keys: dict[str, str]
    settings: dict[str, float]


class RenamedOptimizers(NamedTuple):
    """The settings that format 2 would have recorded, and the keys of slots that start afresh."""

    settings: dict[str, float]
    absent: set[str]


def applies_to(checkpoint: Checkpoint) -> bool:
    return checkpoint.format == 1


def set_optimizers_apart(reader: TensorReader, paths: Iterable[str]) -> None:
    """Moves the keys of the optimizers at these paths out from among the model's."""
    prefixes = tuple(f"{path}/" for path in paths)
    reader.rename({key: f"{_HELD}/{key}" for key in reader.shapes if key.startswith(prefixes)})


def rename_unnamed(
    reader: TensorReader,
    *,
    on_helpers: Mapping[str, tf.Variable],
    unnamed: Mapping[str, tf.Variable],
    used: Iterable[tf.Variable],
) -> dict[str, tf.Variable]:
    """Returns the variables that were numbered. One is found if no other has its shape and type."""
    handles = handles_of(used)
    numbered = {key: each for key, each in on_helpers.items() if handles & handles_of([each])}
    numbered |= unnamed
    stored = [key for key in reader.shapes if key.startswith("other/")]
    fitting = {
        key: [old for old in stored if not reader.misfit(old, variable)]
        for key, variable in numbered.items()
    }
    claims = collections.Counter(old for olds in fitting.values() for old in olds)
    found = {olds[0]: key for key, olds in fitting.items() if [claims[o] for o in olds] == [1]}
    reader.rename({old: found.get(old, f"unknown/{old}") for old in stored})
    return numbered


def rename_optimizers(
    reader: TensorReader,
    optimizers: KeyedOptimizers,
    *,
    saved_settings: Mapping[str, float],
    held: Mapping[str, Optimizer],
    on_helpers: Collection[str],
) -> RenamedOptimizers:
    """Keys each slot by its variable.

    Args:
      held: The optimizers that the model or the Task holds, by path.
      on_helpers: The keys of the variables on helper objects.
    """
    stored = set(reader.shapes)
    new_keys = {}
    for key, new_key in optimizers.new_keys.items():
        prefix = max((each for each in optimizers.roots if key.startswith(f"{each}/")), key=len)
        paths = [p for p, each in held.items() if each is optimizers.roots[prefix]]
        olds = (place + key.removeprefix(prefix) for place in (prefix, *paths))
        if old := next((each for each in olds if each in stored), None):
            new_keys[old] = new_key
    settings = {*saved_settings, *optimizers.settings}
    absent = set(optimizers.variables) - set(new_keys.values()) - settings
    # Those of an optimizer on the Task were numbered too, and those of helpers were never made.
    excused = {
        key for key in absent if key.startswith(_HELD) or key.partition("/of/")[2] in on_helpers
    }
    left = {key for key in stored if key.startswith("optimizer/")} - set(new_keys) - settings
    if absent - excused or left:
        raise ConfigError(
            f"{reader.prefix} does not fit: {min((absent - excused) | left)} is only in the "
            f"{'optimizer' if absent - excused else 'checkpoint'}.\nIt has format 1, which keys "
            "slots by position. Resume it with the optimizer and the frozen layers that it had. "
            "From its next checkpoint on, you can freeze and unfreeze."
        )
    if any(key.startswith(_HELD) for key in excused):
        _log.warning(
            "Format 1 did not name the slots of the Task's own optimizer. They start afresh."
        )
    reader.rename(new_keys)
    before = {key: value for key, value in optimizers.settings.items() if key in new_keys.values()}
    before |= saved_settings
    return RenamedOptimizers(before, excused)
