"""Reads a checkpoint of format 1 under the keys of format 2. It changes no file.

Format 1 keys slots by position, takes an optimizer on the model for part of the model, and numbers
the variables of helper objects in no fixed order. It has no vocabularies and no probe.
"""

import collections
import logging
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat.variables import handles_of
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.engine.step.optimizer_state import HELD
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")


def set_optimizers_apart(reader: TensorReader, parts: ModelParts) -> None:
    prefixes = tuple(f"{path}/" for path in parts.optimizers)
    reader.rename({key: f"{HELD}/{key}" for key in reader.shapes if key.startswith(prefixes)})


def rename_unnamed(
    reader: TensorReader, state: TrainingState, on_helpers: Mapping[str, tf.Variable]
) -> dict[str, tf.Variable]:
    """Returns the variables that were numbered. One is found if no other has its shape and type."""
    used = handles_of(state.used)
    numbered = {key: each for key, each in on_helpers.items() if used & handles_of([each])}
    numbered |= state.unnamed
    stored = [key for key in reader.shapes if key.startswith("other/")]
    fitting = {
        key: [old for old in stored if not reader.misfit(old, variable)]
        for key, variable in numbered.items()
    }
    claims = collections.Counter(old for olds in fitting.values() for old in olds)
    found = {olds[0]: key for key, olds in fitting.items() if [claims[o] for o in olds] == [1]}
    reader.rename({old: found.get(old, f"unknown/{old}") for old in stored})
    return numbered


def rename_optimizers(reader: TensorReader, described: Any, state: TrainingState) -> Any:
    """Returns what format 2 would have recorded beside the tensors."""
    optimizers, stored, new_keys = state.optimizers, set(reader.shapes), {}
    for key, new_key in optimizers.new_keys.items():
        prefix = max((each for each in optimizers.roots if key.startswith(f"{each}/")), key=len)
        paths = [
            p for p, each in state.parts.optimizers.items() if each is optimizers.roots[prefix]
        ]
        olds = (place + key.removeprefix(prefix) for place in (prefix, *paths))
        if old := next((each for each in olds if each in stored), None):
            new_keys[old] = new_key
    now = optimizers.describe()
    settings = {*described["optimizer_settings"], *now["optimizer_settings"]}
    absent = set(optimizers.variables) - set(new_keys.values()) - settings
    # Those of an optimizer on the Task were numbered too, and those of helpers were never made.
    excused = {
        key
        for key in absent
        if key.startswith(HELD) or key.partition("/of/")[2] in state.parts.on_helpers
    }
    left = {key for key in stored if key.startswith("optimizer/")} - set(new_keys) - settings
    if absent - excused or left:
        raise ConfigError(
            f"{reader.prefix} does not fit: {min((absent - excused) | left)} is only in the "
            f"{'optimizer' if absent - excused else 'checkpoint'}.\nIt has format 1, which keys "
            "slots by position. Resume it with the optimizer and the frozen layers that it had. "
            "From its next checkpoint on, you can freeze and unfreeze."
        )
    if any(key.startswith(HELD) for key in excused):
        _log.warning(
            "Format 1 did not name the slots of the Task's own optimizer. They start afresh."
        )
    reader.rename(new_keys)
    before = {
        key: value for key, value in now["optimizer_settings"].items() if key in new_keys.values()
    }
    before |= described["optimizer_settings"]
    return {**described, **now, "optimizer_settings": before, "absent": excused}
