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
from typing import Any

import keras
import numpy as np

from controller.errors import ConfigError
from controller.support import generators

_log = logging.getLogger("epicycle")

_PEEKED = 2  # The first batches are read for their shapes, and then again.


class Shuffled(keras.utils.PyDataset):
    """Another one's batches in a new order each epoch. Its reader seeds NumPy by the epoch."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(
            getattr(dataset, "workers", 1), getattr(dataset, "use_multiprocessing", False)
        )
        self._dataset = dataset
        self._order = np.arange(len(self))

    def __len__(self) -> int:
        return getattr(self._dataset, "num_batches", None) or len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._order[index])]

    def on_epoch_begin(self) -> None:
        if hasattr(self._dataset, "on_epoch_begin"):
            self._dataset.on_epoch_begin()
        self._order = np.random.permutation(len(self))

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()


@dataclasses.dataclass
class _GeneratorPosition:
    """How far a generator has come, over all the calls of `fit` that take it."""

    # By each call that has finished, in this process or an earlier one.
    used: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    read: int = 0
    at_hand: dict[int, Any] = dataclasses.field(default_factory=dict)


_readings: weakref.WeakKeyDictionary[Any, _GeneratorPosition] = weakref.WeakKeyDictionary()
_wrappers: dict[int, Iterator[Any]] = {}
_recordings: weakref.WeakKeyDictionary[Any, "_Recording"] = weakref.WeakKeyDictionary()


def as_generator(batches: Iterator[Any]) -> Iterator[Any]:
    """Other iterators cannot be referred to weakly, so each keeps one wrapper for good."""
    if inspect.isgenerator(batches):
        return batches
    return _wrappers.setdefault(id(batches), (batch for batch in batches))


def count_as_used(generator: Iterator[Any], call: Hashable, batches: int) -> None:
    _readings.setdefault(generator, _GeneratorPosition()).used[call] = batches


class OfGenerator(keras.utils.PyDataset):
    """Endless. It comes to a batch by reading all those before it."""

    num_batches = None

    def __init__(self, generator: Iterator[Any], seed: int) -> None:
        super().__init__()
        self._generator, self._seed = generator, seed
        self._reading = _readings.setdefault(generator, _GeneratorPosition())
        self._first = sum(self._reading.used.values())

    def __getitem__(self, index: int) -> Any:
        reading, wanted = self._reading, self._first + index
        if (behind := wanted - reading.read) > _PEEKED:
            _log.info("Reading %s batches of the generator again.", f"{behind:,}")
        while reading.read <= wanted:
            self._read()
        return reading.at_hand[wanted] if wanted in reading.at_hand else self._read()

    def _read(self) -> Any:
        reading, peeked = self._reading, range(self._first, self._first + _PEEKED)
        with generators.seeded(self._seed, 0, reading.read):
            batch = next(self._generator, None)
        if batch is None:
            raise ConfigError(
                f"The generator ended after {reading.read:,} batches. It must yield "
                "steps_per_epoch of them for every epoch: loop over the data for ever."
            )
        kept = {number: each for number, each in reading.at_hand.items() if number in peeked}
        # A generator may fill one array again and again.
        kept[reading.read] = copy.deepcopy(batch) if reading.read in peeked else batch
        reading.at_hand, reading.read = kept, reading.read + 1
        return batch


class _Recording(keras.utils.PyDataset):
    """Keeps each batch in a temporary file, so that every evaluation scores the same ones."""

    num_batches = None

    def __init__(self, generator: Iterator[Any]) -> None:
        super().__init__()
        self._generator, self._file = weakref.ref(generator), tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []

    def __getitem__(self, index: int) -> Any:
        while len(self._offsets) <= index:
            with generators.seeded(0, 0, len(self._offsets)):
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


def recorded(generator: Iterator[Any]) -> keras.utils.PyDataset:
    if generator not in _recordings:
        _recordings[generator] = _Recording(generator)
    return _recordings[generator]
