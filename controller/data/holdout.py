"""Keeps the examples that a run holds out the same, while its data set grows or shrinks."""

import contextlib
import contextvars
import dataclasses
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
    size: np.ndarray
    indices: np.ndarray
    keys: np.ndarray
    training_keys: np.ndarray  # A few, to tell this data set from another.

    @classmethod
    def of(cls, source: Source, mask: np.ndarray) -> "Holdout":
        indices = np.flatnonzero(mask)
        others = sources.spread(np.flatnonzero(~mask), _TRAINING_KEYS_KEPT)
        keys = (sources.keys(source, each) for each in (indices, others))
        return cls(_digest_of(source), np.array(len(source)), indices, *keys)

    def find_in(self, source: Source) -> np.ndarray | None:
        """None for a data set that has nothing in common with the run's."""
        if not np.array_equal(_digest_of(source), self.digest):
            keys = sources.keys(source, np.arange(len(source)))
            if (mask := np.isin(keys, self.keys)).any():
                return mask
            if len(self.keys) and np.isin(self.training_keys, keys).any():
                raise ConfigError(
                    "Every example that this run held out for validation is gone, and it has "
                    "trained on the rest. Put them back, or give it a validation split of its own."
                )
        # Each example may have been renamed or scaled.
        is_as_many = len(source) == self.size
        return np.isin(np.arange(len(source)), self.indices) if is_as_many else None


class Holdouts:
    """Those of one run, by name."""

    def __init__(self) -> None:
        self._by_name: dict[str, Holdout] = {}
        self._given: dict[str, tuple[Source, np.ndarray]] = {}
        self.revision = 0  # Changes when inputs that were built are no longer the run's.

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
            self._by_name[name], mask = Holdout.of(source, chosen), chosen
        self._given[name] = source, mask
        return mask.copy()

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


def _digest_of(source: Source) -> np.ndarray:
    return np.frombuffer(sources.digest(source).encode(), np.uint8)


_in_force: contextvars.ContextVar[Holdouts | None] = contextvars.ContextVar("held", default=None)
