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

from controller.data import source as sources
from controller.data.source import Source
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")

_TRAINING_KEYS_KEPT = 256


def held_out(source: Source, chosen: Any, name: str = "validation") -> np.ndarray:
    """Returns a boolean array for `subset`: the examples that this run holds out from training.

    A new run holds out `chosen`, which is indices or a boolean array. Its checkpoints remember
    those examples, so that none moves from training to validation when others are added or
    removed. Call it in `build_inputs`, with a `name` of its own for each source.
    """
    mask = np.zeros(len(source), bool)
    mask[np.asarray(chosen) if len(chosen) else []] = True
    holdouts = _in_force.get()
    return holdouts.mask(name, source, mask) if holdouts else mask


@dataclasses.dataclass(frozen=True, eq=False)
class Holdout:
    """As the run began. Each field is an array, for the checkpoint."""

    digest: np.ndarray
    outline: np.ndarray  # Of the size and the labels.
    indices: np.ndarray
    keys: np.ndarray
    training_keys: np.ndarray  # A few, to tell this data set from another.

    @classmethod
    def of(cls, source: Source, mask: np.ndarray) -> "Holdout":
        indices = np.flatnonzero(mask)
        others = sources.spread(np.flatnonzero(~mask), _TRAINING_KEYS_KEPT)
        keys = (sources.keys(source, each) for each in (indices, others))
        return cls(_digest_of(source), _outline_of(source), indices, *keys)

    def find_in(self, source: Source) -> np.ndarray | None:
        """None if no example of the run's can be recognised."""
        if not np.array_equal(_digest_of(source), self.digest):
            keys = sources.keys(source, np.arange(len(source)))
            # Of equal examples, the one that was held out, if rows were only added at the end.
            in_place = self.indices[self.indices < len(keys)]
            if len(in_place) and np.array_equal(keys[in_place], self.keys):
                return np.isin(np.arange(len(source)), in_place)
            if (mask := _as_many_as(self.keys, keys)).any():
                return mask
            if len(self.keys) and np.isin(self.training_keys, keys).any():
                raise ConfigError(
                    "Every example that this run held out for validation is gone, and it has "
                    "trained on the rest. Put them back, or give it a validation split of its own."
                )
        # Each example may have been renamed or scaled.
        is_in_place = np.array_equal(_outline_of(source), self.outline)
        return np.isin(np.arange(len(source)), self.indices) if is_in_place else None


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
        mask = self._by_name[name].find_in(source) if name in self._by_name else None
        if mask is None:
            self._redrawn |= {name} & self._by_name.keys()
            self._by_name[name], mask = Holdout.of(source, chosen), chosen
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
            fields = (arrays[f"{name}/{each.name}"] for each in dataclasses.fields(Holdout))
            self._by_name[name] = Holdout(*fields)
        for name, (source, given) in list(self._given.items()):
            if not np.array_equal(self.mask(name, source, given), given):
                self.revision += 1
                _log.info("The run keeps the %s examples that it began with.", name)


def _as_many_as(wanted: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Examples may be equal, and only some of them held out."""
    mask, left = np.zeros(len(keys), bool), collections.Counter(wanted.tolist())
    for index in np.flatnonzero(np.isin(keys, wanted)):
        mask[index] = left[key := int(keys[index])] > 0
        left[key] -= 1
    return mask


def _outline_of(source: Source) -> np.ndarray:
    labels = b"" if source.labels is None else np.asarray(source.labels, np.int64).tobytes()
    return np.frombuffer(hashlib.sha256(f"{len(source)}".encode() + labels).digest(), np.uint8)


def _digest_of(source: Source) -> np.ndarray:
    return np.frombuffer(sources.digest(source).encode(), np.uint8)


_in_force: contextvars.ContextVar[Holdouts | None] = contextvars.ContextVar("held", default=None)
