"""What a checkpoint records of each split, and what a load does when that has changed."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.data import source as sources
from controller.data.holdout import Holdouts
from controller.engine.inputs import leaks
from controller.engine.inputs.base import Input
from controller.errors import ConfigError
from controller.fingerprints import inputs as fingerprints
from controller.fingerprints.data import DataFingerprint
from controller.fingerprints.inputs import Examples
from controller.records.acceptance import Acceptance
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Changes, Provenance
from controller.support.messages import some, warn_once

_log = logging.getLogger("epicycle")

_HELD_OUT = "held_out/"


class DataRecord:
    """Compares the splits that a job builds with those of the checkpoint that it loads.

    Every split has a `DataFingerprint`. A source also has an outline, which is all that format 2
    recorded: its size, a digest of a sample, and the id of each class that has a name.

    Args:
      held_out_splits: Those that the run must not have trained on.
    """

    def __init__(self, held_out_splits: Iterable[str], acceptance: Acceptance) -> None:
        self.holdouts, self.acceptance = Holdouts(), acceptance
        self._held_out_splits = set(held_out_splits)
        self._examples: dict[str, Callable[[], Examples]] = {}
        self._recorded = Provenance()
        self._cuts: dict[str, fingerprints.Cut | None] = {}
        self._found: dict[str, dict[str, Any]] = {}
        self._saved: Mapping[str, dict[str, Any]] = {}

    def note(self, split: str, inputs: Input) -> None:
        """Takes note of a split's inputs, each time that they are built."""
        self._found.pop(split, None)
        self._examples[split] = functools.cache(functools.partial(inputs.examine, split))
        if (source := inputs.source) is not None:
            self._found[split] = {
                "size": len(source),
                "digest": sources.digest(source),
                "classes": sources.class_ids(source),
            }
            self._require_same_classes(split)
        else:
            # It is examined now, since reading it may change what its code holds.
            self._cuts[split] = self._examples[split]().cut
            leaks.require_fixed_split(self._cuts, self._held_out_splits)

    def fingerprint(self, split: str) -> DataFingerprint:
        """Keeps the recorded digests of examples that have only been rounded another way."""
        found, recorded = self._examples[split]().fingerprint, self._recorded.data.get(split)
        if recorded and found.has_same_examples(recorded):
            return dataclasses.replace(found, examples=recorded.examples, labels=recorded.labels)
        return found

    def training_keys(self) -> list[str]:
        splits = self._held_out_splits & self._examples.keys()
        held_out = [self._examples[split]() for split in splits]
        return leaks.training_keys(self._examples[TRAIN_SPLIT](), held_out)

    def renamed_features(self, split: str) -> dict[str, str]:
        recorded = self._recorded.data.get(split)
        if not (recorded and recorded.columns):
            return {}
        return self.fingerprint(split).renamed_columns(recorded)

    def outlines(self) -> dict[str, Any]:
        return {**self._saved, **self._found}

    def tensors(self) -> dict[str, tf.Tensor]:
        return {_HELD_OUT + key: tf.constant(each) for key, each in self.holdouts.arrays().items()}

    def adopt(
        self, reader: TensorReader, outlines: Mapping[str, Any], recorded: Provenance | None
    ) -> None:
        """If `holdouts.revision` changes, the inputs must be built again."""
        self._saved, revision = outlines, self.holdouts.revision
        self._recorded = recorded or Provenance()
        saved = reader.read_many(key for key in reader.shapes if key.startswith(_HELD_OUT))
        self.holdouts.adopt({key.removeprefix(_HELD_OUT): each.numpy() for key, each in saved})
        for split in self._found if self.holdouts.revision == revision else ():
            self._require_same_classes(split)

    def check_for_training(self) -> None:
        self.holdouts.require_followed()
        self._require_no_leak(self._examples)
        self._require_same_draw()
        self._require_same_columns(self._examples)
        self._warn_of_renamed_classes(self._examples)
        if self.holdouts.is_used and not self._saved:
            _log.info(
                "The checkpoint does not say which examples were held out. If any have been added "
                "or removed since, validation now has some that were trained on."
            )

    def check_for_scoring(self, splits: Iterable[str]) -> None:
        self._require_no_leak(splits)
        self._require_same_columns(splits)
        self._warn_of_renamed_classes(splits)
        for split in splits:
            recorded, found = self._recorded.data.get(split), self.fingerprint(split)
            change = self.changes_of_samples([split]).get(f"the {split!r} data")
            if recorded and not found.has_same_examples(recorded):
                change = f"The {split!r} data has changed: {found.describe_change(recorded)}."
            if change:
                _log.info("%s Scores on it do not compete with earlier ones.", change)

    def changes_of_samples(self, splits: Iterable[str]) -> Changes:
        """Returns the changes that the outlines show, for a checkpoint with no fingerprints."""
        changes = {}
        for split in filter(self._is_comparable, () if self._recorded.data else splits):
            then, now = self._saved[split], self._found[split]
            if then["digest"] != now["digest"]:
                change = f"it had {then['size']:,} examples, and now has {now['size']:,}"
                if then["size"] == now["size"]:
                    change = "its examples have changed"
                changes[f"the {split!r} data"] = f"The {split!r} data has changed: {change}."
        return changes

    def _require_no_leak(self, splits: Iterable[str]) -> None:
        for split in sorted(self._held_out_splits.intersection(splits)):
            known = {split, TRAIN_SPLIT} & self._examples.keys()
            today = {name: self._examples[name]() for name in known}
            if leak := leaks.find(split, today, self._recorded):
                self.acceptance.require(leak, leaks.REMEDY)

    def _require_same_draw(self) -> None:
        if self._held_out_splits or self.holdouts.is_used or len(self._recorded.data) != 1:
            return
        if leak := leaks.find_without_split(self._examples[TRAIN_SPLIT](), self._recorded):
            self.acceptance.require(leak, leaks.REMEDY)

    def _require_same_columns(self, splits: Iterable[str]) -> None:
        for split in self._recorded.data.keys() & set(splits):
            moved = self.fingerprint(split).moved_columns(self._recorded.data[split])
            if moves := [f"column {old} is now column {new}" for old, new in moved.items()]:
                self.acceptance.require(
                    f"The {split!r} data has its columns in another order: {some(moves, 'move')}.",
                    "The weights would go to other columns than they were trained on. Put the "
                    "columns back in their order, or start a new run in another directory.",
                )

    def _warn_of_renamed_classes(self, splits: Iterable[str]) -> None:
        for split in filter(self._is_comparable, splits):
            if renamed := _renamed(self._saved[split]["classes"], self._found[split]["classes"]):
                warn_once(f"In the {split!r} data, {some(renamed, 'name')} changed, and no id did.")

    def _is_comparable(self, split: str) -> bool:
        return split in self._saved and split in self._found

    def _require_same_classes(self, split: str) -> None:
        if not self._is_comparable(split):
            return
        then, now = (each[split] for each in (self._saved, self._found))
        old, new = then["classes"], now["classes"]
        moved = [f"{n!r} from {old[n]} to {new[n]}" for n in old if new.get(n, old[n]) != old[n]]
        # With the same examples under each id, a class has only been renamed.
        if moved or (then["digest"] != now["digest"] and _renamed(old, new)):
            lines = {
                "Gone": [repr(name) for name in old if name not in new],
                "New": [repr(name) for name in new if name not in old],
                "Moved": moved,
            }
            raise ConfigError(
                f"The class ids of the {split!r} data are not those that the model was trained on."
                + "".join(
                    f"\n  {what}: {some(each, 'name')}" for what, each in lines.items() if each
                )
                + "\nUndo the change to the class folders, or start a new run in another "
                "--model_dir."
            )


def _renamed(old: Mapping[str, int], new: Mapping[str, int]) -> list[str]:
    arrivals = {id_: name for name, id_ in new.items() if name not in old}
    gone = ((name, id_) for name, id_ in old.items() if name not in new)
    return [f"{name!r} to {arrivals[id_]!r}" for name, id_ in gone if id_ in arrivals]
