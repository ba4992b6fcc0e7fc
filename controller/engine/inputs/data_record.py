"""What a checkpoint records of each split, and what a load does when that has changed."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypedDict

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


class SourceOutline(TypedDict):
    """What a manifest holds of a source, which is all that format 2 recorded of the data.

    Attributes:
      digest: Of a sample of its examples.
      classes: The id of each class that has a name.
    """

    size: int
    digest: str
    classes: Mapping[str, int]


class DataRecord:
    """Compares the splits that a job builds with those of the checkpoint that it loads.

    Every split has a `DataFingerprint`. A source also has a `SourceOutline`.

    Args:
      held_out_splits: Those that the run must not have trained on.
    """

    def __init__(self, held_out_splits: Iterable[str], acceptance: Acceptance) -> None:
        self.holdouts = Holdouts()
        self.acceptance = acceptance
        self._held_out_splits = set(held_out_splits)
        # These are what this job has built, by split. A split is examined at most once.
        self._examples: dict[str, Callable[[], Examples]] = {}
        self._cuts: dict[str, fingerprints.Cut | None] = {}
        self._outlines: dict[str, SourceOutline] = {}
        # These are what the checkpoint recorded.
        self._recorded = Provenance()
        self._saved_outlines: Mapping[str, SourceOutline] = {}

    def note(self, split: str, inputs: Input) -> None:
        """Takes note of a split's inputs, each time that they are built."""
        self._outlines.pop(split, None)
        self._examples[split] = functools.cache(functools.partial(inputs.fingerprint, split))
        source = inputs.source
        if source is not None:
            self._outlines[split] = SourceOutline(
                size=len(source), digest=sources.digest(source), classes=sources.class_ids(source)
            )
            self._require_same_classes(split)
        else:
            # It is examined now, since reading it may change what its code holds.
            self._cuts[split] = self._examples[split]().cut
            leaks.require_fixed_split(self._cuts, self._held_out_splits)

    def fingerprint(self, split: str) -> DataFingerprint:
        """Returns a split's fingerprint.

        It keeps the recorded digests, if the examples have only been rounded another way.
        """
        found = self._examples[split]().fingerprint
        recorded = self._recorded.data.get(split)
        if recorded and found.has_same_examples(recorded):
            return dataclasses.replace(found, examples=recorded.examples, labels=recorded.labels)
        return found

    def used_by_code(self) -> set[Hashable]:
        """Identifies the objects that the splits' generators and PyDatasets read."""
        return {identity for split in self._cuts for identity in self._examples[split]().uses}

    def variables_read(self, split: str) -> Sequence[tf.Variable]:
        """Returns the variables that the code which prepares a split reads."""
        return self._examples[split]().variables

    def training_keys(self) -> list[str]:
        """Returns keys of some training examples, by which a later launch can find a leak."""
        splits = self._held_out_splits & self._examples.keys()
        held_out = [self._examples[split]() for split in splits]
        return leaks.training_keys(self._examples[TRAIN_SPLIT](), held_out)

    def renamed_features(self, split: str) -> dict[str, str]:
        """Returns today's name of each column that had another in the checkpoint."""
        recorded = self._recorded.data.get(split)
        if not (recorded and recorded.columns):
            return {}
        return self.fingerprint(split).renamed_columns(recorded)

    def has_other_labels(self, split: str) -> bool:
        """Returns whether the split's labels are known to differ from the checkpoint's."""
        recorded = self._recorded.data.get(split)
        return bool(recorded and recorded.labels != self.fingerprint(split).labels)

    def outlines(self) -> dict[str, SourceOutline]:
        """Returns the outlines for a checkpoint. A split that was not built keeps its last one."""
        return {**self._saved_outlines, **self._outlines}

    def tensors(self) -> dict[str, tf.Tensor]:
        """Returns the tensors by which a checkpoint records which examples are held out."""
        arrays = self.holdouts.arrays()
        return {_HELD_OUT + key: tf.constant(array) for key, array in arrays.items()}

    def adopt(
        self,
        reader: TensorReader,
        outlines: Mapping[str, SourceOutline],
        recorded: Provenance | None,
    ) -> None:
        """Takes what a checkpoint recorded of the data, and holds out the same examples as it did.

        If that changes `holdouts.revision`, the inputs must be built again.
        """
        self._saved_outlines = outlines
        self._recorded = recorded or Provenance()
        revision = self.holdouts.revision
        saved = reader.read_many(key for key in reader.shapes if key.startswith(_HELD_OUT))
        self.holdouts.adopt({key.removeprefix(_HELD_OUT): value.numpy() for key, value in saved})
        if self.holdouts.revision == revision:  # Otherwise `note` checks the new inputs.
            for split in self._outlines:
                self._require_same_classes(split)

    def check_for_training(self) -> None:
        """Refuses data that the checkpoint cannot soundly go on training with."""
        self.holdouts.require_followed()
        self._require_no_leak(self._examples)
        self._require_same_draw()
        self._require_same_columns(self._examples)
        self._warn_of_renamed_classes(self._examples)
        if self.holdouts.is_used and not self._saved_outlines:
            _log.info(
                "The checkpoint does not say which examples were held out. If any have been added "
                "or removed since, validation now has some that were trained on."
            )

    def check_for_scoring(self, splits: Iterable[str], platform: str) -> None:
        """Refuses splits on which a score would mislead, and tells of any that have changed."""
        self._require_no_leak(splits)
        self._require_same_columns(splits)
        self._warn_of_renamed_classes(splits)
        for split in splits:
            if change := self.describe_change(split, platform):
                _log.info("%s Scores on it do not compete with earlier ones.", change)

    def describe_change(self, split: str, platform: str) -> str | None:
        """Returns how a split differs from the one that the checkpoint recorded, if it does.

        Args:
          platform: This job's. Digests of code compare only on the same one.
        """
        recorded = self._recorded.data.get(split)
        if not recorded:
            return self.changes_of_samples([split]).get(f"the {split!r} data")
        found = self.fingerprint(split)
        if not found.has_same_examples(recorded):
            return f"The {split!r} data has changed: {found.describe_change(recorded)}."
        if platform == self._recorded.platform and found.preparation != recorded.preparation:
            return (
                f"The code that prepares the {split!r} data is not what the checkpoint was "
                "trained and scored with."
            )
        return None

    def changes_of_samples(self, splits: Iterable[str]) -> Changes:
        """Returns the changes that the outlines show, for a checkpoint with no fingerprints."""
        if self._recorded.data:
            return {}
        changes = {}
        for split in filter(self._has_both_outlines, splits):
            then = self._saved_outlines[split]
            now = self._outlines[split]
            if then["digest"] == now["digest"]:
                continue
            if then["size"] == now["size"]:
                change = "its examples have changed"
            else:
                change = f"it had {then['size']:,} examples, and now has {now['size']:,}"
            changes[f"the {split!r} data"] = f"The {split!r} data has changed: {change}."
        return changes

    def _require_no_leak(self, splits: Iterable[str]) -> None:
        for split in sorted(self._held_out_splits.intersection(splits)):
            built = {split, TRAIN_SPLIT} & self._examples.keys()
            today = {name: self._examples[name]() for name in built}
            if leak := leaks.find(split, today, self._recorded):
                self.acceptance.require(leak, leaks.REMEDY)

    def _require_same_draw(self) -> None:
        """Refuses training data that was drawn anew, in a run that has no other split."""
        holds_out = self._held_out_splits or self.holdouts.is_used
        if holds_out or len(self._recorded.data) != 1:
            return
        if leak := leaks.find_without_split(self._examples[TRAIN_SPLIT](), self._recorded):
            self.acceptance.require(leak, leaks.REMEDY)

    def _require_same_columns(self, splits: Iterable[str]) -> None:
        for split in self._recorded.data.keys() & set(splits):
            moved = self.fingerprint(split).moved_columns(self._recorded.data[split])
            moves = [f"column {old} is now column {new}" for old, new in moved.items()]
            if moves:
                self.acceptance.require(
                    f"The {split!r} data has its columns in another order: {some(moves, 'move')}.",
                    "The weights would go to other columns than they were trained on. Put the "
                    "columns back in their order, or start a new run in another directory.",
                )

    def _warn_of_renamed_classes(self, splits: Iterable[str]) -> None:
        for split in filter(self._has_both_outlines, splits):
            renamed = _renamed_classes(self._saved_outlines[split], self._outlines[split])
            if renamed:
                warn_once(f"In the {split!r} data, {some(renamed, 'name')} changed, and no id did.")

    def _require_same_classes(self, split: str) -> None:
        if not self._has_both_outlines(split):
            return
        then = self._saved_outlines[split]
        now = self._outlines[split]
        # With the same examples under each id, a class has only been renamed.
        has_other_examples = then["digest"] != now["digest"]
        if _moved_classes(then, now) or (has_other_examples and _renamed_classes(then, now)):
            raise ConfigError(
                f"The class ids of the {split!r} data are not those that the model was trained on."
                f"{_list_class_changes(then, now)}\n"
                "Undo the change to the class folders, or start a new run in another --model_dir."
            )

    def _has_both_outlines(self, split: str) -> bool:
        return split in self._saved_outlines and split in self._outlines


def _moved_classes(then: SourceOutline, now: SourceOutline) -> list[str]:
    """Describes each class that has kept its name, and has another id."""
    new = now["classes"]
    return [
        f"{name!r} from {old_id} to {new[name]}"
        for name, old_id in then["classes"].items()
        if name in new and new[name] != old_id
    ]


def _renamed_classes(then: SourceOutline, now: SourceOutline) -> list[str]:
    """Describes each class that is gone, and whose id a new name has taken."""
    old = then["classes"]
    new = now["classes"]
    new_names = {class_id: name for name, class_id in new.items() if name not in old}
    return [
        f"{name!r} to {new_names[class_id]!r}"
        for name, class_id in old.items()
        if name not in new and class_id in new_names
    ]


def _list_class_changes(then: SourceOutline, now: SourceOutline) -> str:
    """Returns an indented line for each kind of change, each after a line break."""
    old = then["classes"]
    new = now["classes"]
    changes = {
        "Gone": [repr(name) for name in old if name not in new],
        "New": [repr(name) for name in new if name not in old],
        "Moved": _moved_classes(then, now),
    }
    return "".join(f"\n  {kind}: {some(names, 'name')}" for kind, names in changes.items() if names)
