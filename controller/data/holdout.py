"""Keeps the examples that a run holds out the same, while its data set grows or shrinks."""

import collections
import contextlib
import contextvars
import dataclasses
import hashlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from controller.data import edited_rows
from controller.data import source as sources
from controller.data.edited_rows import NOWHERE
from controller.data.source import Source
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")

_TRAINING_KEYS_KEPT = 256


def held_out(source: Source, chosen: Any, name: str = "validation") -> np.ndarray:
    """Returns a boolean array for `subset`: the examples that this run holds out from training.

    A new run holds out `chosen`, which is indices or a boolean array. Its checkpoints remember
    those examples, so that none changes sides when it is edited, or when others are added or
    removed. Call it in `build_inputs`, with a `name` of its own for each source.
    """
    mask = np.zeros(len(source), bool)
    mask[np.asarray(chosen) if len(chosen) else []] = True
    holdouts = _in_force.get()
    return holdouts.mask(name, source, mask) if holdouts else mask


@dataclasses.dataclass(frozen=True, eq=False)
class Holdout:
    """The examples that a run holds out. Each field is an array, for the checkpoint.

    Attributes:
      digest, outline: Of the source, and of its size and labels alone.
      indices: Where each example stands in it. One that has been deleted stands NOWHERE.
      keys: Each example's identity.
      training_keys: The identities of a few others, to tell this data set from another.
      partial_keys, all_keys: What `edited_rows` needs. They are empty for TFRecords, for a large
        memmap, and in format 2.
    """

    digest: np.ndarray
    outline: np.ndarray
    indices: np.ndarray
    keys: np.ndarray
    training_keys: np.ndarray
    partial_keys: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    all_keys: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, source: Source, indices: np.ndarray) -> "Holdout":
        others = np.setdiff1d(np.arange(len(source)), indices)
        training_keys = sources.keys(source, sources.spread(others, _TRAINING_KEYS_KEPT))
        keys = sources.keys(source, indices)
        holdout = cls(_digest_of(source), _outline_of(source), indices, keys, training_keys)
        if (described := _describe_rows(source)) is None:
            return holdout
        return dataclasses.replace(
            holdout, partial_keys=described[indices, 1:], all_keys=described[:, 0]
        )

    def follow(self, source: Source) -> "Holdout | None":
        """Returns the same examples in today's source, or None if none can be recognised."""
        if np.array_equal(_digest_of(source), self.digest):
            if len(self.all_keys):
                return self
            places = self.indices
        elif (places := self._find_in(source)) is None:
            return None
        is_gone = places == NOWHERE
        today = Holdout.of(source, places[~is_gone])
        # One that is gone may come back, and is then held out again.
        if len(today.all_keys):
            partial_keys = np.zeros((len(places), today.partial_keys.shape[1]), np.int64)
            earlier = self.partial_keys if len(self.all_keys) else partial_keys
            partial_keys = np.concatenate([today.partial_keys, earlier[is_gone]])
            today = dataclasses.replace(today, partial_keys=partial_keys)
        return dataclasses.replace(
            today,
            indices=np.concatenate([today.indices, places[is_gone]]),
            keys=np.concatenate([today.keys, self.keys[is_gone]]),
        )

    def _find_in(self, source: Source) -> Any:
        """Returns each example's place, or None if nothing of the run's can be recognised."""
        keys = sources.keys(source, np.arange(len(source)))
        places = self._find_unchanged(keys)
        is_missing = places == NOWHERE
        described = _describe_rows(source) if is_missing.any() and len(self.all_keys) else None
        if described is not None:
            places[is_missing] = edited_rows.find(
                self.indices[is_missing], self.partial_keys[is_missing], self.all_keys, described
            )
            _, firsts = np.unique(places, return_index=True)
            places[np.setdiff1d(np.arange(len(places)), firsts)] = NOWHERE
        elif is_missing.any() and self._are_others_in_place(places, keys):
            places = self.indices.copy()
        if (places != NOWHERE).any():
            return places
        if len(self.keys) and np.isin(self.training_keys, keys).any():
            raise ConfigError(
                "Every example that this run held out for validation is gone, and it has "
                "trained on the rest. Put them back, or give it a validation split of its own."
            )
        # Each example may have been renamed or scaled.
        return self.indices if np.array_equal(_outline_of(source), self.outline) else None

    def _find_unchanged(self, keys: np.ndarray) -> np.ndarray:
        """Of equal examples it prefers the one that was held out, if that is still in its place."""
        is_inside = (self.indices != NOWHERE) & (self.indices < len(keys))
        is_in_place = is_inside & (keys[np.where(is_inside, self.indices, 0)] == self.keys)
        places = np.where(is_in_place, self.indices, NOWHERE)
        is_free = np.isin(keys, self.keys[~is_in_place])
        is_free[places[is_in_place]] = False
        free = collections.defaultdict(list)
        for place in np.flatnonzero(is_free)[::-1].tolist():
            free[int(keys[place])].append(place)
        for number in np.flatnonzero(~is_in_place):
            if candidates := free[int(self.keys[number])]:
                places[number] = candidates.pop()
        return places

    def _are_others_in_place(self, places: np.ndarray, keys: np.ndarray) -> bool:
        """Returns whether no example has moved, so that those which differ were edited."""
        is_found = places != NOWHERE
        if self.indices.max() >= len(keys) or not np.array_equal(
            places[is_found], self.indices[is_found]
        ):
            return False
        return bool(is_found.any()) and not np.isin(keys[self.indices], self.training_keys).any()


class Holdouts:
    """Those of one run, by name."""

    def __init__(self) -> None:
        self._by_name: dict[str, Holdout] = {}
        self._given: dict[str, tuple[Source, np.ndarray]] = {}
        self.revision = 0  # Changes when inputs that were built are no longer the run's.
        self._redrawn: set[str] = set()

    def require_followed(self) -> None:
        """For a run that trains on. To score another data set, a new draw is as good."""
        if self._redrawn:
            raise ConfigError(
                f"The {min(self._redrawn)} examples that this run held out cannot be found, as "
                "every example has changed, and others may be ones that it has trained on. Restore "
                "the data, or start a new run with WarmStart. To let data grow, call held_out "
                "before any scaling that depends on all of it."
            )

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    def mask(self, name: str, source: Source, chosen: np.ndarray) -> np.ndarray:
        holdout = self._by_name[name].follow(source) if name in self._by_name else None
        if holdout is None:
            self._redrawn |= {name} & self._by_name.keys()
            holdout = Holdout.of(source, np.flatnonzero(chosen))
        self._by_name[name] = holdout
        mask = np.isin(np.arange(len(source)), holdout.indices)
        self._given[name] = source, mask
        return mask.copy()

    @property
    def is_used(self) -> bool:
        return bool(self._given)

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{name}/{field}": array
            for name, holdout in self._by_name.items()
            for field, array in vars(holdout).items()
        }

    def adopt(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name in {key.rpartition("/")[0] for key in arrays}:
            keys = {each.name: f"{name}/{each.name}" for each in dataclasses.fields(Holdout)}
            self._by_name[name] = Holdout(**{k: arrays[v] for k, v in keys.items() if v in arrays})
        for name, (source, given) in list(self._given.items()):
            if not np.array_equal(self.mask(name, source, given), given):
                self.revision += 1
                _log.info("The run keeps the %s examples that it began with.", name)
                return  # A later source may be a subset by this mask, and so is out of date.


def _describe_rows(source: Source) -> np.ndarray | None:
    parts = sources.storage_of(source).editable_cells(sources.all_ids(source))
    described = [edited_rows.describe(features, labels) for features, labels in parts]
    return np.concatenate(described) if described else None


def _outline_of(source: Source) -> np.ndarray:
    labels = b"" if source.labels is None else np.asarray(source.labels, np.int64).tobytes()
    return np.frombuffer(hashlib.sha256(f"{len(source)}".encode() + labels).digest(), np.uint8)


def _digest_of(source: Source) -> np.ndarray:
    return np.frombuffer(sources.digest(source).encode(), np.uint8)


_in_force: contextvars.ContextVar[Holdouts | None] = contextvars.ContextVar("held", default=None)
