"""Keeps the examples that a run holds out the same, while its data set grows or shrinks."""

import collections
import contextlib
import contextvars
import dataclasses
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from controller.data import edited_rows
from controller.data import source as sources
from controller.data.edited_rows import NOWHERE
from controller.data.source import Source
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")

_TRAINING_KEYS_KEPT = 256


def held_out(
    source: Source, chosen: Sequence[int] | np.ndarray, name: str = "validation"
) -> np.ndarray:
    """Returns a boolean array for `subset`: the examples that this run holds out from training.

    A new run holds out `chosen`, which is indices or a boolean array. Its checkpoints remember
    those examples, so that none changes sides when it is edited, or when others are added or
    removed. Call it in `build_inputs`, with a `name` of its own for each source.
    """
    mask = np.zeros(len(source), bool)
    if len(chosen):
        mask[np.asarray(chosen)] = True
    holdouts = _in_force.get()
    return holdouts.mask(name, source, mask) if holdouts else mask


@dataclasses.dataclass(frozen=True, eq=False)
class Holdout:
    """The examples that a run holds out. Each field is an array, for the checkpoint.

    Attributes:
      digest: The source's digest.
      outline: A digest of the source's size and labels alone.
      indices: Where each example stands in the source. One that has been deleted stands NOWHERE.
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
        """Records the examples at `indices`, so that they can be recognised later."""
        others = np.setdiff1d(np.arange(len(source)), indices)
        training_keys = sources.keys(source, sources.evenly_spaced(others, _TRAINING_KEYS_KEPT))
        keys = sources.keys(source, indices)
        holdout = cls(
            digest=_digest_of(source),
            outline=_outline_of(source),
            indices=indices,
            keys=keys,
            training_keys=training_keys,
        )
        described = _describe_rows(source)
        if described is None:
            return holdout
        return dataclasses.replace(
            holdout, partial_keys=described[indices, 1:], all_keys=described[:, 0]
        )

    def follow(self, source: Source) -> "Holdout | None":
        """Returns the same examples in today's source, or None if none can be recognised."""
        is_unchanged = np.array_equal(_digest_of(source), self.digest)
        if is_unchanged and len(self.all_keys):
            return self
        places = self.indices if is_unchanged else self._find_in(source)
        if places is None:
            return None
        is_gone = places == NOWHERE
        today = Holdout.of(source, places[~is_gone])
        # One that is gone may come back, and is then held out again.
        if len(today.all_keys):
            unknown = np.zeros((len(places), today.partial_keys.shape[1]), np.int64)
            earlier = self.partial_keys if len(self.all_keys) else unknown
            partial_keys = np.concatenate([today.partial_keys, earlier[is_gone]])
            today = dataclasses.replace(today, partial_keys=partial_keys)
        return dataclasses.replace(
            today,
            indices=np.concatenate([today.indices, places[is_gone]]),
            keys=np.concatenate([today.keys, self.keys[is_gone]]),
        )

    def _find_in(self, source: Source) -> np.ndarray | None:
        """Returns each example's place, or None if nothing of the run's can be recognised."""
        keys = sources.keys(source, np.arange(len(source)))
        places = self._find_unchanged(keys)
        is_missing = places == NOWHERE
        described = _describe_rows(source) if is_missing.any() and len(self.all_keys) else None
        if described is not None:
            places[is_missing] = edited_rows.find(
                old_places=self.indices[is_missing],
                old_partial_keys=self.partial_keys[is_missing],
                old_keys=self.all_keys,
                described=described,
            )
            # Where two examples claim one place, the first keeps it.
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
        """Returns the place of each example among today's `keys`, or NOWHERE.

        Of equal examples it prefers the one that was held out, if that is still in its place.
        """
        is_inside = (self.indices != NOWHERE) & (self.indices < len(keys))
        is_in_place = is_inside & (keys[np.where(is_inside, self.indices, 0)] == self.keys)
        places = np.where(is_in_place, self.indices, NOWHERE)
        is_free = np.isin(keys, self.keys[~is_in_place])
        is_free[places[is_in_place]] = False
        free_by_key = collections.defaultdict(list)
        for place in np.flatnonzero(is_free)[::-1].tolist():  # So `pop` gives the earliest.
            free_by_key[int(keys[place])].append(place)
        for number in np.flatnonzero(~is_in_place):
            if candidates := free_by_key[int(self.keys[number])]:
                places[number] = candidates.pop()
        return places

    def _are_others_in_place(self, places: np.ndarray, keys: np.ndarray) -> bool:
        """Returns whether no example has moved, so that those which differ were edited."""
        if self.indices.max() >= len(keys):
            return False
        is_found = places != NOWHERE
        if not np.array_equal(places[is_found], self.indices[is_found]):
            return False
        return bool(is_found.any()) and not np.isin(keys[self.indices], self.training_keys).any()


class Holdouts:
    """Keeps the holdouts of one run, by name.

    Attributes:
      revision: It changes when inputs that were built are no longer the run's.
    """

    def __init__(self) -> None:
        self.revision = 0
        self._by_name: dict[str, Holdout] = {}
        # The source that `mask` was last asked about, and the mask that it gave.
        self._given: dict[str, tuple[Source, np.ndarray]] = {}
        self._redrawn: set[str] = set()

    def require_followed(self) -> None:
        """Raises a ConfigError if a holdout could not be recognised, and so was drawn again.

        Only a run that trains on needs this. To score another data set, a new draw is as good.
        """
        if self._redrawn:
            raise ConfigError(
                f"The {min(self._redrawn)} examples that this run held out cannot be found, as "
                "every example has changed, and others may be ones that it has trained on. Restore "
                "the data, or start a new run with WarmStart. To let data grow, call held_out "
                "before any scaling that depends on all of it."
            )

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Makes `held_out` answer from these holdouts, within the block."""
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    def mask(self, name: str, source: Source, chosen: np.ndarray) -> np.ndarray:
        """Returns which examples are held out: those of before if they are found, else `chosen`."""
        holdout = None
        if name in self._by_name:
            holdout = self._by_name[name].follow(source)
            if holdout is None:
                self._redrawn.add(name)
        if holdout is None:
            holdout = Holdout.of(source, np.flatnonzero(chosen))
        self._by_name[name] = holdout
        mask = np.isin(np.arange(len(source)), holdout.indices)
        self._given[name] = source, mask
        return mask.copy()

    @property
    def is_used(self) -> bool:
        """Whether the task has called `held_out`."""
        return bool(self._given)

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns what a checkpoint holds, under `<name>/<field>`."""
        return {
            f"{name}/{field}": array
            for name, holdout in self._by_name.items()
            for field, array in vars(holdout).items()
        }

    def adopt(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes over a checkpoint's `arrays`, and advances `revision` if a given mask differs."""
        for name in {key.rpartition("/")[0] for key in arrays}:
            keys = {field.name: f"{name}/{field.name}" for field in dataclasses.fields(Holdout)}
            saved = {field: arrays[key] for field, key in keys.items() if key in arrays}
            self._by_name[name] = Holdout(**saved)
        for name, (source, given) in list(self._given.items()):
            if not np.array_equal(self.mask(name, source, given), given):
                self.revision += 1
                _log.info("The run keeps the %s examples that it began with.", name)
                return  # A later source may be a subset by this mask, and so is out of date.


def _describe_rows(source: Source) -> np.ndarray | None:
    """Returns the keys by which `edited_rows` knows each row, if they are cheap to compute."""
    parts = sources.storage_of(source).editable_cells(sources.all_ids(source))
    described = [edited_rows.describe(features, labels) for features, labels in parts]
    return np.concatenate(described) if described else None


def _outline_of(source: Source) -> np.ndarray:
    labels = b"" if source.labels is None else np.asarray(source.labels, np.int64).tobytes()
    digest = hashlib.sha256(f"{len(source)}".encode() + labels).digest()
    return np.frombuffer(digest, np.uint8)


def _digest_of(source: Source) -> np.ndarray:
    return np.frombuffer(sources.digest(source).encode(), np.uint8)


_in_force: contextvars.ContextVar[Holdouts | None] = contextvars.ContextVar("held", default=None)
