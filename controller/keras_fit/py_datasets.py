"""PyDatasets over what Python code yields, so that a restart gets the same batches."""

import copy
import dataclasses
import inspect
import logging
import os
import pickle
import tempfile
import weakref
from collections.abc import Hashable, Iterator

import keras
import numpy as np

from controller.errors import ConfigError
from controller.support import generators
from controller.types import Batch, PyDataset

_log = logging.getLogger("epicycle")

_PEEKED = 2  # The first batches are read for their shapes, and then again.


class ShuffledBatches(keras.utils.PyDataset):
    """Gives another PyDataset's batches in a new order each epoch.

    The order repeats after a restart, since the reader seeds NumPy by the epoch.
    """

    def __init__(self, dataset: PyDataset) -> None:
        super().__init__(
            workers=getattr(dataset, "workers", 1),
            use_multiprocessing=getattr(dataset, "use_multiprocessing", False),
        )
        self._dataset = dataset
        self._order = np.arange(len(self))

    def __len__(self) -> int:
        return getattr(self._dataset, "num_batches", None) or len(self._dataset)

    def __getitem__(self, index: int) -> Batch:
        return self._dataset[int(self._order[index])]

    def on_epoch_begin(self) -> None:
        if hasattr(self._dataset, "on_epoch_begin"):
            self._dataset.on_epoch_begin()
        self._order = np.random.permutation(len(self))

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()


@dataclasses.dataclass
class _GeneratorPosition:
    """How far a generator has come, over all the calls of `fit` that take it.

    Attributes:
      used: How many batches each finished call has used, in this process or an earlier one.
      read: How many batches the generator has yielded.
      at_hand: By number, the batches that may be asked for again: a call's first, and the newest.
    """

    used: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    read: int = 0
    at_hand: dict[int, Batch] = dataclasses.field(default_factory=dict)


_positions: weakref.WeakKeyDictionary[Iterator[Batch], _GeneratorPosition] = (
    weakref.WeakKeyDictionary()
)
_recordings: weakref.WeakKeyDictionary[Iterator[Batch], "_Recording"] = weakref.WeakKeyDictionary()
_wrappers: dict[int, Iterator[Batch]] = {}  # By the id of the iterator that each one wraps.


def as_generator(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Returns a generator of an iterator's batches, which is the same one each time.

    Other iterators cannot be referred to weakly, so each keeps one wrapper for good.
    """
    if inspect.isgenerator(batches):
        return batches
    return _wrappers.setdefault(id(batches), (batch for batch in batches))


def count_as_used(generator: Iterator[Batch], *, call: Hashable, batches: int) -> None:
    """Notes how many batches a finished call has used, so that the next call begins after them."""
    _positions.setdefault(generator, _GeneratorPosition()).used[call] = batches


class GeneratorBatches(keras.utils.PyDataset):
    """An endless PyDataset, which comes to a generator's batch by reading all those before it."""

    num_batches = None

    def __init__(self, generator: Iterator[Batch], seed: int) -> None:
        super().__init__()
        self._generator = generator
        self._seed = seed
        self._position = _positions.setdefault(generator, _GeneratorPosition())
        self._first = sum(self._position.used.values())

    def __getitem__(self, index: int) -> Batch:
        position = self._position
        wanted = self._first + index
        behind = wanted - position.read
        if behind > _PEEKED:
            _log.info("Reading %s batches of the generator again.", f"{behind:,}")
        while position.read <= wanted:
            self._read_next()
        return position.at_hand[wanted] if wanted in position.at_hand else self._read_next()

    def _read_next(self) -> Batch:
        position = self._position
        with generators.seeded(self._seed, epoch=0, index=position.read):
            batch = next(self._generator, None)
        if batch is None:
            raise ConfigError(
                f"The generator ended after {position.read:,} batches. It must yield "
                "steps_per_epoch of them for every epoch: loop over the data for ever."
            )
        peeked = range(self._first, self._first + _PEEKED)
        kept = {number: old for number, old in position.at_hand.items() if number in peeked}
        # A generator may fill one array again and again.
        kept[position.read] = copy.deepcopy(batch) if position.read in peeked else batch
        position.at_hand = kept
        position.read += 1
        return batch


class _Recording(keras.utils.PyDataset):
    """Keeps each batch in a temporary file, so that every evaluation scores the same ones."""

    num_batches = None

    def __init__(self, generator: Iterator[Batch]) -> None:
        super().__init__()
        self._generator = weakref.ref(generator)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []

    def __getitem__(self, index: int) -> Batch:
        while len(self._offsets) <= index:
            with generators.seeded(0, epoch=0, index=len(self._offsets)):
                batch = next(self._generator() or iter(()), None)
            if batch is None:
                raise ConfigError(
                    f"The validation generator ended after {len(self._offsets):,} batches. "
                    "Lower validation_steps."
                )
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(batch, self._file)
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)


def recorded(generator: Iterator[Batch]) -> keras.utils.PyDataset:
    """Returns a PyDataset that gives a validation generator's batches any number of times."""
    if generator not in _recordings:
        _recordings[generator] = _Recording(generator)
    return _recordings[generator]
