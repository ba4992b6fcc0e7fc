"""Reads a checkpoint of format 1 under the keys of format 2. It changes no file.

Format 1 keys slots by position, takes an optimizer on the model for part of the model, and numbers
the variables of helper objects in no fixed order. It has no vocabularies and no probe.
"""

import collections
import itertools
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
# Where `rename_unnamed` puts a numbered variable that it cannot place.
UNPLACED = "unknown/other/"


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
    """Returns whether the checkpoint's keys need the functions of this module."""
    return checkpoint.format == 1


def is_obsolete(key: str) -> bool:
    """Returns whether it is the key of a counter of tf_keras's, which only format 1 saved."""
    return key.endswith("/steps_per_execution")


def has_adapted_state(names: Collection[str]) -> bool:
    """Returns whether a layer's saved parts are its whole state. Format 1 saved no vocabulary."""
    return not set(names) <= {"idf_weights"}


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
    """Renames the variables that format 1 numbered, and returns all that it would have numbered.

    A variable is found only if no other has its shape and type.
    """
    handles = handles_of(used)
    numbered = {
        key: variable for key, variable in on_helpers.items() if handles & handles_of([variable])
    }
    numbered |= unnamed
    stored = [key for key in reader.shapes if key.startswith("other/")]
    candidates = {
        key: [old_key for old_key in stored if not reader.misfit(old_key, variable)]
        for key, variable in numbered.items()
    }
    claims = collections.Counter(itertools.chain.from_iterable(candidates.values()))
    found = {}
    for key, old_keys in candidates.items():
        if len(old_keys) == 1 and claims[old_keys[0]] == 1:
            found[old_keys[0]] = key
    unplaced = {old_key: UNPLACED + old_key.removeprefix("other/") for old_key in stored}
    reader.rename(unplaced | found)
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
    new_keys = _new_keys_of_slots(stored, optimizers, held)
    settings = {*saved_settings, *optimizers.settings}
    absent = set(optimizers.variables) - set(new_keys.values()) - settings
    # Those of an optimizer on the Task were numbered too, and those of helpers were never made.
    excused = {
        key for key in absent if key.startswith(_HELD) or key.partition("/of/")[2] in on_helpers
    }
    missing = absent - excused
    surplus = {key for key in stored if key.startswith("optimizer/")} - set(new_keys) - settings
    if missing or surplus:
        raise ConfigError(
            f"{reader.prefix} does not fit: {min(missing | surplus)} is only in the "
            f"{'optimizer' if missing else 'checkpoint'}.\nIt has format 1, which keys "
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
    return RenamedOptimizers(settings=before, absent=excused)


def _new_keys_of_slots(
    stored: Collection[str], optimizers: KeyedOptimizers, held: Mapping[str, Optimizer]
) -> dict[str, str]:
    """Returns today's key for each stored one. A held optimizer may be stored under its path."""
    new_keys = {}
    for key, new_key in optimizers.new_keys.items():
        root = max((root for root in optimizers.roots if key.startswith(f"{root}/")), key=len)
        paths = [path for path, optimizer in held.items() if optimizer is optimizers.roots[root]]
        for place in (root, *paths):
            old_key = place + key.removeprefix(root)
            if old_key in stored:
                new_keys[old_key] = new_key
                break
    return new_keys
