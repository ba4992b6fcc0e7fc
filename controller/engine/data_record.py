"""What a checkpoint records of each split's source, and what a load says when that has changed."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.data import source as sources
from controller.data.holdout import Holdouts
from controller.data.source import Source
from controller.errors import ConfigError
from controller.support.messages import some, warn_once

_log = logging.getLogger("epicycle")

_HELD_OUT = "held_out/"


class DataRecord:
    """A fingerprint is a source's size, a digest, and the id of each class that has a name."""

    def __init__(self) -> None:
        self.holdouts = Holdouts()
        self._found: dict[str, dict[str, Any]] = {}
        self._saved: Mapping[str, dict[str, Any]] = {}

    def note(self, split: str, inputs: Any) -> None:
        self._found.pop(split, None)
        if isinstance(inputs, Source):
            size, classes = len(inputs), sources.class_ids(inputs)
            self._found[split] = {
                "size": size,
                "digest": sources.digest(inputs),
                "classes": classes,
            }
            self._require_same_classes(split)

    def fingerprints(self) -> dict[str, Any]:
        return {**self._saved, **self._found}

    def tensors(self) -> dict[str, tf.Tensor]:
        return {_HELD_OUT + key: tf.constant(each) for key, each in self.holdouts.arrays().items()}

    def adopt(self, reader: TensorReader, fingerprints: Mapping[str, Any]) -> None:
        """If `holdouts.revision` changes, the inputs must be built again."""
        self._saved, revision = fingerprints, self.holdouts.revision
        saved = reader.read_many(key for key in reader.shapes if key.startswith(_HELD_OUT))
        self.holdouts.adopt({key.removeprefix(_HELD_OUT): each.numpy() for key, each in saved})
        for split in self._found if self.holdouts.revision == revision else ():
            self._require_same_classes(split)

    def check_for_training(self) -> None:
        self.holdouts.require_followed()
        self.warn_of_changes(["train"])
        if self.holdouts.is_used and not self._saved:
            _log.info(
                "The checkpoint does not say which examples were held out. If any have been added "
                "or removed since, validation now has some that were trained on."
            )

    def warn_of_changes(self, splits: Iterable[str]) -> None:
        for split in filter(self._is_comparable, splits):
            then, now = self._saved[split], self._found[split]
            if then["digest"] != now["digest"]:
                change = f"it had {then['size']:,} examples, and now has {now['size']:,}"
                if then["size"] == now["size"]:
                    change = f"it still has {now['size']:,} examples, but not the same"
                effect = "Scores on it do not compete with those recorded earlier"
                if split == "train":
                    effect = "The weights will differ from an unbroken run's"
                warn_once(f"The {split!r} data has changed since the save: {change}. {effect}.")
            elif renamed := _renamed(then["classes"], now["classes"]):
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
