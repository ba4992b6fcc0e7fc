"""The optimizers' part of a checkpoint, in which each slot is keyed by its variable."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from controller.checkpoints import manifest
from controller.checkpoints.tensors import TensorReader
from controller.compat import optimizers_private, variables
from controller.compat.variables import handles_of
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.parts import ModelParts
from controller.support.messages import some
from controller.types import Optimizer

_log = logging.getLogger("epicycle")

# The prefix for the optimizers that the model or the Task keeps and applies itself.
HELD = "optimizer/held"
_SLOT = re.compile(r"(optimizer/.+?)/of/((?:model|task|other)/.+)")


class _SlotKey(NamedTuple):
    """The two halves of a slot's key, such as `optimizer/momentums` and `model/dense/kernel`."""

    kind: str
    owner: str


class OptimizerVariables:
    """Finds the variables of the optimizers that a step uses.

    Args:
      ours: The optimizers that Epicycle applies, by the prefix of their keys.
      used: The variables that the step uses.

    Attributes:
      roots: `ours`, and those that the model or the Task applies itself.
      by_position: Their variables, with slots keyed as in `optimizer/momentums/0`.
    """

    def __init__(
        self, ours: Mapping[str, Optimizer], parts: ModelParts, used: Sequence[tf.Variable]
    ) -> None:
        self.namer = parts.namer
        self.roots = dict(ours)
        handles = handles_of(used)
        for path, held in parts.optimizers.items():
            is_new = not any(held is root for root in self.roots.values())
            is_used = not handles.isdisjoint(
                handles_of(optimizers_private.optimizer_variables(held))
            )
            if is_new and is_used:
                self.roots[f"{HELD}/{path}"] = held
        self.by_position: dict[str, tf.Variable] = {}
        for prefix, optimizer in self.roots.items():
            self.by_position |= self.namer.name(prefix, optimizer)
            rest = optimizers_private.optimizer_variables(optimizer)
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
        new_paths: dict[str, str] = {}
        orders = []
        for path, optimizer in found.namer.optimizers.items():
            if path.startswith("optimizer"):
                order = optimizers_private.slot_order(optimizer, trained)
                orders.append(order)
                new_paths |= _paths_by_owner(path, optimizer, order)
        self.new_keys = {key: _rekeyed(key, new_paths) for key in found.by_position}
        self.variables = {
            self.new_keys[key]: variable for key, variable in found.by_position.items()
        }
        self.slot_order = manifest.sha256(repr(orders).encode())
        self.settings = {
            key: float(variable.read_value())
            for key, variable in self.variables.items()
            if not _SLOT.fullmatch(key) and optimizers_private.is_optimizer_setting(key, variable)
        }

    def restore(
        self, reader: TensorReader, record: TrainerRecord, absent: Collection[str] = ()
    ) -> None:
        """Loads the optimizers. The variables with the `absent` keys start afresh."""
        saved_keys = [key for key in reader.shapes if key.startswith("optimizer/")]
        fresh = set(absent)
        fresh |= self._reconcile_settings(reader, record.optimizer_settings)
        fresh |= _slots_of_changed_owners(self.variables, saved_keys)
        if record.slot_order != self.slot_order:  # What is keyed by position would change hands.
            fresh |= self._arrays_keyed_by_position(reader, saved_keys)
        reader.load(
            {key: variable for key, variable in self.variables.items() if key not in fresh},
            all_of=("optimizer/",),
            except_for=fresh,
            remedy="Undo the change to the optimizer, or start a new run in another --model_dir. "
            "WarmStart can carry over the weights.",
        )
        owners = owners_of_slots(self.variables)
        saved_owners = owners_of_slots(saved_keys)
        if thawed := sorted(owners - saved_owners):
            _log.info("Newly trainable, with optimizer slots that start fresh: %s.", some(thawed))
        if frozen := sorted(saved_owners - owners):
            _log.info("Newly frozen, with their optimizer slots dropped: %s.", some(frozen))

    def _reconcile_settings(self, reader: TensorReader, before: Mapping[str, float]) -> set[str]:
        """Corrects `settings`, and returns the keys of those that the user has configured anew.

        A rate that a hook has changed comes back, unless the user has configured a new one.
        """
        for key in before.keys() & self.settings.keys():
            if self.settings[key] != before[key] and self.settings[key] == float(reader.read(key)):
                self.settings[key] = before[key]  # The optimizer is still that of the last launch.
        keys = {*before, *self.settings}
        return {key for key in keys if before.get(key) != self.settings.get(key)}

    def _arrays_keyed_by_position(self, reader: TensorReader, saved_keys: list[str]) -> set[str]:
        """Returns the keys, here or in the checkpoint, of the arrays that name no owner."""
        shapes = {key: reader.shapes[key] for key in saved_keys}
        shapes |= {key: variable.shape for key, variable in self.variables.items()}
        return {key for key, shape in shapes.items() if len(shape) and not _SLOT.fullmatch(key)}


def owners_of_slots(keys: Iterable[str]) -> set[str]:
    """Returns the keys of the variables that have a slot among a checkpoint's `keys`."""
    return {slot.owner for slot in _slots_among(keys).values()}


def _slots_among(keys: Iterable[str]) -> dict[str, _SlotKey]:
    slots = {}
    for key in keys:
        if match := _SLOT.fullmatch(key):
            slots[key] = _SlotKey(kind=match[1], owner=match[2])
    return slots


def _slots_of_changed_owners(keys: Collection[str], saved_keys: Collection[str]) -> set[str]:
    """Returns the keys of the slots of the variables that were frozen or thawed since the save."""
    slots = _slots_among(keys)
    saved_slots = _slots_among(saved_keys)
    if {slot.kind for slot in slots.values()} != {slot.kind for slot in saved_slots.values()}:
        return set()  # The optimizer itself has changed, which is for the load to report.
    changed = owners_of_slots(keys) ^ owners_of_slots(saved_keys)
    return {key for key, slot in (slots | saved_slots).items() if slot.owner in changed}


def _paths_by_owner(path: str, optimizer: Optimizer, order: Sequence[str | None]) -> dict[str, str]:
    """Maps each position in an optimizer's lists of slots to a path that names its variable."""
    new_paths = {}
    for name, slots in variables.attributes(optimizer).items():
        if not _has_one_for_each(slots, order):
            continue
        kind = f"{path}/{name.strip('_/')}"
        for index, owner in enumerate(order):
            if owner:
                new_paths[f"{kind}/{index}"] = f"{kind}/of/{owner}"
    return new_paths


def _has_one_for_each(slots: object, order: Sequence[str | None]) -> bool:
    """Returns whether an optimizer's attribute lists an entry for each of its variables."""
    if not isinstance(slots, list | tuple) or len(slots) != len(order):
        return False
    return not any(isinstance(entry, variables.OPTIMIZERS) for entry in slots)


def _rekeyed(key: str, new_paths: Mapping[str, str]) -> str:
    """Replaces the path that a key begins with, since one position may hold several slots."""
    path = key
    while path and path not in new_paths:
        path = path.rpartition("/")[0]
    return new_paths[path] + key.removeprefix(path) if path else key
