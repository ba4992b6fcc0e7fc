"""PyDatasets over what a Python generator yields, so that a restart gets the same batches."""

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
import tensorflow as tf

from controller.engine.inputs.seeded_batches import EndOfBatches, tensors_in
from controller.errors import ConfigError
from controller.exact import python_draws
from controller.keras_fit.epochs import PEEKED_BATCHES
from controller.keras_fit.readers import sparse
from controller.support.generators import EVALUATION_SEED
from controller.types import Batch

_log = logging.getLogger("epicycle")


@dataclasses.dataclass
class _GeneratorPosition:
    """How far a generator has come, over all the calls of `fit` that take it.

    Attributes:
      code: The generator as it was before its first batch.
      used: How many batches each finished call has used, in this process or an earlier one.
      read: How many batches the generator has yielded.
      at_hand: By number, the batches that may be asked for again: a call's first and newest two.
      failure: What it raised while it was read ahead, until that batch is asked for.
    """

    code: python_draws.Code
    used: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    read: int = 0
    at_hand: dict[int, Batch] = dataclasses.field(default_factory=dict)
    has_ended: bool = False
    failure: Exception | None = None


_positions: weakref.WeakKeyDictionary[Iterator[Batch], _GeneratorPosition] = (
    weakref.WeakKeyDictionary()
)
_recordings: weakref.WeakKeyDictionary[Iterator[Batch], "_Recording"] = weakref.WeakKeyDictionary()
_wrappers: dict[int, Iterator[Batch]] = {}  # By the id of the iterator that each one wraps.
_over_pipelines: weakref.WeakSet[Iterator[Batch]] = weakref.WeakSet()  # Some of those wrappers.


def as_generator(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Returns a generator of an iterator's batches, which is the same one each time.

    Other iterators cannot be referred to weakly, so each keeps one wrapper for good.
    """
    if inspect.isgenerator(batches):
        return batches
    wrapper = _wrappers.setdefault(id(batches), (batch for batch in batches))
    if isinstance(batches, tf.data.Iterator | tf.data.NumpyIterator):
        _over_pipelines.add(wrapper)
    return wrapper


def to_fingerprint(generator: Iterator[Batch], batches: keras.utils.PyDataset) -> object:
    """Returns the generator, or its first batch if it wraps an iterator of tf.data.

    Such an iterator does not lead back to its pipeline, so nothing else would show a change.
    """
    if generator not in _over_pipelines:
        return generator
    return [np.asarray(tensor) for tensor in tensors_in(batches[0])]


def count_as_used(generator: Iterator[Batch], *, call: Hashable, batches: int) -> None:
    """Notes how many batches a finished call has used, so that the next call begins after them."""
    _position_of(generator).used[call] = batches


def _code_of(generator: Iterator[Batch]) -> python_draws.Code:
    """A restart reads a generator from its start, so the seeds that it was given can hold."""
    return python_draws.Code(generator, keeps_seeds=True)


def _position_of(generator: Iterator[Batch]) -> _GeneratorPosition:
    if generator not in _positions:
        _positions[generator] = _GeneratorPosition(_code_of(generator))
    return _positions[generator]


class GeneratorBatches(keras.utils.PyDataset):
    """An endless PyDataset, which comes to a generator's batch by reading all those before it.

    Args:
      batches_wanted: How many batches a call of `fit` plans to take. Such a call goes on past the
        generator's end as Keras 3 does. With None, the generator must never end.
    """

    num_batches = None

    def __init__(self, generator: Iterator[Batch], seed: int, batches_wanted: int | None) -> None:
        super().__init__()
        self._generator = generator
        self._seed = seed
        self._batches_wanted = batches_wanted
        self._position = _position_of(generator)
        self._first = sum(self._position.used.values())

    def __getitem__(self, index: int) -> Batch:
        position = self._position
        wanted = self._first + index
        behind = wanted - position.read
        if behind > PEEKED_BATCHES and not position.has_ended:
            _log.info("Reading %s batches of the generator again.", f"{behind:,}")
        while position.read <= wanted and not position.has_ended:
            self._read_next()
        if wanted < position.read and wanted not in position.at_hand:
            self._renumber_newest(wanted)  # An earlier try has passed that batch, so it is gone.
        if wanted >= position.read:
            return self._batch_after_the_end(wanted - position.read)
        return position.at_hand[wanted]

    def is_last(self, index: int) -> bool:
        """Returns whether the generator ends with the batch that was just read, by reading on."""
        position = self._position
        following = self._first + int(index) + 1
        # After the call's last batch, the generator may have nothing more to give for a long time.
        if following == position.read and index + 1 != self._batches_wanted:
            try:
                self._read_next()
            except Exception as failure:
                position.failure = failure
        return position.has_ended and following == position.read

    def _renumber_newest(self, first: int) -> None:
        """Has the newest two batches, and so all later ones, count from `first` on."""
        position = self._position
        newest = {first + offset: position.at_hand[position.read - 2 + offset] for offset in (0, 1)}
        position.at_hand = self._peeked_at_hand() | newest
        position.read = first + 2

    def _peeked_at_hand(self) -> dict[int, Batch]:
        peeked = range(self._first, self._first + PEEKED_BATCHES)
        return {number: old for number, old in self._position.at_hand.items() if number in peeked}

    def _batch_after_the_end(self, number: int) -> Batch:
        position = self._position
        peeked = min(position.read - self._first, PEEKED_BATCHES)
        if peeked <= 0:
            raise ConfigError("The generator has no batch left to train on. Make a new one.")
        if self._batches_wanted is None:
            raise ConfigError(
                f"The generator ended after {position.read:,} batches. It must yield "
                "one for every step: loop over the data for ever."
            )
        return position.at_hand[self._first + number % peeked]

    def _read_next(self) -> None:
        position = self._position
        if failure := position.failure:
            position.failure = None
            raise failure
        with position.code.seeded(self._seed, epoch=0, index=position.read):
            batch = next(self._generator, None)
        if batch is None:
            position.has_ended = True
            return
        kept = self._peeked_at_hand()
        previous = position.read - 1
        if previous in position.at_hand:  # Another try in this process begins by checking it.
            kept[previous] = position.at_hand[previous]
        # A generator may fill one array again and again.
        kept[position.read] = _with_sparse_tensors(copy.deepcopy(batch))
        position.at_hand = kept
        position.read += 1


class _Recording(keras.utils.PyDataset):
    """Keeps each batch in a temporary file, so that every evaluation scores the same ones."""

    num_batches = None
    may_end = True

    def __init__(self, generator: Iterator[Batch]) -> None:
        super().__init__()
        self._generator = weakref.ref(generator)
        self._code = _code_of(generator)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []

    def __getitem__(self, index: int) -> Batch:
        while len(self._offsets) <= index:
            with self._code.seeded(EVALUATION_SEED, epoch=0, index=len(self._offsets)):
                batch = next(self._generator() or iter(()), None)
            if batch is None:
                raise EndOfBatches
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(batch, self._file)
        self._file.seek(self._offsets[index])
        return _with_sparse_tensors(pickle.load(self._file))


def recorded(generator: Iterator[Batch]) -> keras.utils.PyDataset:
    """Returns a PyDataset that gives a validation generator's batches any number of times."""
    if generator not in _recordings:
        _recordings[generator] = _Recording(generator)
    return _recordings[generator]


def _with_sparse_tensors(batch: Batch) -> Batch:
    """Converts any of SciPy's matrices in a batch. One that has none is left as it is."""
    if not any(map(sparse.is_scipy_matrix, tf.nest.flatten(batch))):
        return batch
    return tf.nest.map_structure(sparse.converted, batch)
