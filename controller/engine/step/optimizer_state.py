"""The optimizers' part of a checkpoint, in which each slot is keyed by its variable."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from controller.checkpoints import manifest
from controller.checkpoints.tensors import TensorReader
from controller.compat import keras_private, variables
from controller.compat.variables import handles_of
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.parts import ModelParts
from controller.support.messages import some

_log = logging.getLogger("epicycle")

HELD = "optimizer/held"  # For those that the model or the Task keeps and applies itself.
_SLOT = re.compile(r"(optimizer/.+?)/of/((?:model|task|other)/.+)")


class OptimizerVariables:
    """Finds the variables of the optimizers that a step uses.

    Args:
      ours: The optimizers that Epicycle applies, by the prefix of their keys.
      used: The variables that the step uses.

    Attributes:
      roots: `ours`, and those that the model or the Task applies itself.
      by_position: Their variables, with slots keyed as in `optimizer/momentums/0`.
    """

    def __init__(self, ours: Mapping[str, Any], parts: ModelParts, used: Sequence[Any]) -> None:
        self.namer = parts.namer
        self.roots = dict(ours)
        handles = handles_of(used)
        for path, held in parts.optimizers.items():
            is_new = not any(held is each for each in self.roots.values())
            is_used = not handles.isdisjoint(handles_of(keras_private.optimizer_variables(held)))
            if is_new and is_used:
                self.roots[f"{HELD}/{path}"] = held
        self.by_position: dict[str, tf.Variable] = {}
        for prefix, optimizer in self.roots.items():
            self.by_position |= self.namer.name(prefix, optimizer)
            rest = keras_private.optimizer_variables(optimizer)
            self.by_position |= self.namer.name_by_position(f"{prefix}/unnamed", rest)


class OptimizerState:
    """Keys each slot by the variable that it belongs to, so that freezing moves no slot.

    Args:
      trained: The variables that may have slots, by key.

    Attributes:
      roots: The optimizers, by the prefix of their keys.
      variables: Their variables, keyed as in `optimizer/momentums/of/model/dense/kernel`.
      new_keys: From a variable's key by position to its key in `variables`.
      settings: Their settings as they were configured, such as a learning rate, by key.
      slot_order: A digest of the order of their slots.
    """

    def __init__(self, found: OptimizerVariables, trained: Mapping[str, tf.Variable]) -> None:
        self.roots = found.roots
        places: dict[str, str] = {}
        orders = []
        for path, optimizer in found.namer.optimizers.items():
            if path.startswith("optimizer"):
                orders.append(order := keras_private.slot_order(optimizer, trained))
                for name, slots in variables.attributes(optimizer).items():
                    if _has_one_for_each(slots, order):
                        kind = f"{path}/{name.strip('_/')}"
                        places |= {
                            f"{kind}/{n}": f"{kind}/of/{k}" for n, k in enumerate(order) if k
                        }
        self.new_keys = {key: _rekeyed(key, places) for key in found.by_position}
        self.variables = {self.new_keys[key]: each for key, each in found.by_position.items()}
        self.slot_order = manifest.sha256(repr(orders).encode())
        self.settings = {
            key: float(variable.read_value())
            for key, variable in self.variables.items()
            if not _SLOT.fullmatch(key) and keras_private.is_optimizer_setting(key, variable)
        }

    def restore(
        self, reader: TensorReader, record: TrainerRecord, absent: Collection[str] = ()
    ) -> None:
        """Loads the optimizers. The variables with the `absent` keys start afresh."""
        # A rate that a hook has changed comes back, unless the user has configured a new one.
        before = record.optimizer_settings
        for key in before.keys() & self.settings.keys():
            if self.settings[key] != before[key] and self.settings[key] == float(reader.read(key)):
                self.settings[key] = before[key]  # The optimizer is still that of the last launch.
        fresh = {
            key for key in {*before, *self.settings} if before.get(key) != self.settings.get(key)
        }
        saved = [key for key in reader.shapes if key.startswith("optimizer/")]
        slots, saved_slots = _slots(self.variables), _slots(saved)
        owners, saved_owners = (
            {owner for _, owner in each.values()} for each in (slots, saved_slots)
        )
        if {kind for kind, _ in slots.values()} == {kind for kind, _ in saved_slots.values()}:
            changed = owners ^ saved_owners
            fresh |= {key for key, (_, owner) in (slots | saved_slots).items() if owner in changed}
        if record.slot_order != self.slot_order:  # What is keyed by position would change hands.
            shapes = {key: reader.shapes[key] for key in saved}
            shapes |= {key: variable.shape for key, variable in self.variables.items()}
            fresh |= {
                key for key, shape in shapes.items() if len(shape) and not _SLOT.fullmatch(key)
            }
        fresh |= set(absent)
        reader.load(
            {key: variable for key, variable in self.variables.items() if key not in fresh},
            all_of=("optimizer/",),
            except_for=fresh,
            remedy="Undo the change to the optimizer, or start a new run in another --model_dir. "
            "WarmStart can carry over the weights.",
        )
        if thawed := sorted(owners - saved_owners):
            _log.info("Newly trainable, with optimizer slots that start fresh: %s.", some(thawed))
        if frozen := sorted(saved_owners - owners):
            _log.info("Newly frozen, with their optimizer slots dropped: %s.", some(frozen))


def owners_of_slots(keys: Iterable[str]) -> set[str]:
    """Returns the keys of the variables that have a slot among a checkpoint's `keys`."""
    return {owner for _, owner in _slots(keys).values()}


def _has_one_for_each(slots: Any, order: Sequence[Any]) -> bool:
    is_aligned = isinstance(slots, list | tuple) and len(slots) == len(order)
    return is_aligned and not any(isinstance(each, variables.OPTIMIZERS) for each in slots)


def _rekeyed(key: str, places: Mapping[str, str]) -> str:
    """A variable's place in a list may hold several slots."""
    place = key
    while place and place not in places:
        place = place.rpartition("/")[0]
    return places[place] + key.removeprefix(place) if place else key


def _slots(keys: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The kind of each slot among `keys`, and the key of its variable."""
    return {key: (match[1], match[2]) for key in keys if (match := _SLOT.fullmatch(key))}
