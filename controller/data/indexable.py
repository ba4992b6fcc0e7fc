"""A source over anything that has `len` and `[]`."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from controller.data import columns, global_draws, python_rows, rows, shuffling, stored_rows
from controller.data.examples import ExampleConverter, ExampleSurvey, Unfit
from controller.data.python_rows import PythonRows
from controller.data.source import Ids, Source, as_array, evenly_spaced
from controller.data.stored_rows import Indexable
from controller.errors import ConfigError, RunError
from controller.exact import python_draws
from controller.support import files, messages

_Result = TypeVar("_Result")
_Example = list[np.ndarray]  # It has an array for each value.

_EXAMPLES_SURVEYED = 64
_EXAMPLES_DIGESTED = 16
_MAX_EXAMPLES_COMPARED = 4096
_MAX_BYTES_COMPARED = 64 << 20
# The data sets of these packages are made to be read by several threads at once.
_THREAD_SAFE_PACKAGES = ("builtins", "numpy", "h5py", "datasets", "grain")

# Other data sets take turns, since two may share a file's position, and all share the generators.
_turn = threading.RLock()


def from_indexable(examples: Indexable, labels: ArrayLike | None = None) -> Source:
    """Returns a source of `examples[0]`, `examples[1]` and so on, which reads them as it needs.

    An example is a value, or a tuple or dict of values. A value is a number, text, a list, an
    array, a tensor or a PIL image. float64 becomes float32, as in `from_arrays`. If a value's
    shape varies, pad or resize it in `map`.

    Args:
      examples: Anything with `len` and `[]`, such as a Hugging Face dataset, a map-style PyTorch
        dataset, an HDF5 array, a Grain source or a list.
      labels: The class id of each example, for sampling by class and for episodes. An example
        that is a single value is paired with its label, as in `from_arrays`.
    """
    size = _count(examples)
    with _turn:
        if labels is None:
            return _Indexed(examples, size, paired_labels=None).as_source(size, labels=None)
        labels = columns.to_array(labels, "labels")
        if labels.shape[:1] != (size,):
            raise ConfigError(
                f"from_indexable has {size:,} examples, but labels of the shape {labels.shape}."
            )
        class_ids = labels if columns.holds_class_ids(labels) else None
        with global_draws.seeded(0):
            is_single_value = _read(examples, 0, ExampleSurvey).is_single_value
        if class_ids is None and not is_single_value:
            raise ConfigError(
                "These examples are tuples or dicts, so from_indexable takes labels only as their "
                f"class ids: one integer for each, not {labels.dtype} of the shape {labels.shape}."
            )
        storage = _Indexed(examples, size, paired_labels=labels if is_single_value else None)
        return storage.as_source(size, class_ids)


class _Indexed(PythonRows):
    """Asks a data set for one example at a time, having learnt from a sample how it behaves."""

    def __init__(self, examples: Indexable, size: int, paired_labels: np.ndarray | None) -> None:
        self._examples = examples
        self._paired_labels = paired_labels
        self._code = python_draws.Code(examples)
        is_list = type(examples) in (list, tuple)  # Then it is cheap to look at every example.
        sample = np.union1d(evenly_spaced(range(size), _EXAMPLES_SURVEYED), [size - 1]).tolist()
        self._convert = self._survey(range(size) if is_list else sample)

        first_reading, have_drawn = zip(*map(self._read_watching_draws, sample), strict=True)
        self.draws_globally = any(have_drawn)
        second_reading = [self._read_seeded(id_, key=id_) for id_ in sample]
        self._repeats = _which_repeat(first_reading, second_reading)
        if not all(self._repeats):
            self.inexact = f"its {type(examples).__name__} gives another example at each reading"
            messages.warn_once(
                f"Reading an example of this {type(examples).__name__} twice gives two results, so "
                "a restart cannot repeat it, and edits to it go unnoticed."
            )

        package = type(examples).__module__.partition(".")[0]
        self._takes_turns = self.draws_globally or package not in _THREAD_SAFE_PACKAGES
        row_bytes = sum(_size_of(array) for each in first_reading for array in each) // len(sample)
        affordable = min(_MAX_BYTES_COMPARED // max(row_bytes, 1) + 1, _MAX_EXAMPLES_COMPARED)
        max_compared = 0 if self.inexact else size if is_list else affordable
        super().__init__(self._convert.specs, row_bytes=row_bytes, max_compared=max_compared)

    def read(self, ids: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        with _turn if self._takes_turns else contextlib.nullcontext():
            if self.draws_globally:
                keys = shuffling.hashed(seeds[:, 0], seeds[:, 1]).tolist()
                examples = list(map(self._read_seeded, ids.tolist(), keys))
            else:
                examples = [self._read(id_, self._convert) for id_ in ids.tolist()]
        return [
            python_rows.packed([example[number] for example in examples], spec)
            for number, spec in enumerate(self._leaves)
        ]

    def identities(self, ids: np.ndarray) -> Iterable[bytes]:
        if self.inexact:
            return super().identities(ids)
        parts = (self._read_to_compare(part) for part in self._in_parts(ids))
        # The new axis keeps a vector of paths from being hashed by the files and their neighbours.
        keys = (rows.combined([rows.keys_of(each[:, None]) for each in part]) for part in parts)
        return (key.tobytes() for part in keys for key in part)

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        arrays = self._read_to_compare(evenly_spaced(ids, _EXAMPLES_DIGESTED))
        pairs = zip(arrays, self._repeats, strict=True)
        return [rows.keys_of(array).tobytes() for array, repeats in pairs if repeats]

    def checksum(self, ids: Ids) -> bytes:
        known = [] if self._stored_keys is None else [self._stored_keys]
        if self._paired_labels is not None:
            known.append(rows.keys_of(self._paired_labels))
        return " ".join(rows.digest_in_order(keys[as_array(ids)]) for keys in known).encode()

    @functools.cached_property
    def _stored_keys(self) -> np.ndarray | None:
        return stored_rows.keys_of(self._examples)

    def _survey(self, ids: Sequence[int]) -> ExampleConverter:
        """Looks at these examples, and leaves the generators as they were."""
        with global_draws.seeded(0), self._code.drawing_by(0):
            survey = self._read(0, ExampleSurvey)
            for id_ in ids:
                self._read(id_, survey.add)
        return survey.converter()

    def _read_watching_draws(self, id_: int) -> tuple[_Example, bool]:
        """Returns an example, and whether reading it drew random numbers."""
        with global_draws.seeded(id_), self._code.drawing_by(id_) as streams:
            before = global_draws.state(), self._code.outline()
            example = self._read(id_, self._convert)
            return example, streams.has_drawn or (
                global_draws.state(),
                self._code.outline(),
            ) != before

    def _read_seeded(self, id_: int, key: int) -> _Example:
        with global_draws.seeded(key), self._code.drawing_by(key):
            return self._read(id_, self._convert)

    def _read(self, id_: int, use: Callable[[object], _Result]) -> _Result:
        labels = self._paired_labels
        if labels is None:
            return _read(self._examples, id_, use)
        return _read(self._examples, id_, lambda example: use((example, labels[id_])))


def _count(examples: Indexable) -> int:
    """Returns the number of examples, and refuses what `[]` does not give examples of."""
    kind = type(examples).__name__
    if isinstance(examples, pd.DataFrame | pd.Series):
        raise ConfigError(f"[] does not give the rows of a {kind} by position. Use from_arrays.")
    if isinstance(examples, pa.Table | pa.RecordBatch):
        raise ConfigError(
            f"[] gives the columns of a {kind}, and not its rows. Give its to_pandas() to "
            "from_arrays."
        )
    if _is_features_and_labels(examples):
        raise ConfigError(
            "from_indexable would take each array of this tuple for one example. Pass the "
            "features and the labels as two arguments, or pass a list if those are the examples."
        )
    # An HDF5 file raises an error if it is asked whether it has a number.
    if isinstance(examples, Mapping) and 0 not in set(examples):
        keys = messages.some([repr(key) for key in examples], "key")
        raise ConfigError(
            f"from_indexable needs examples by number, and this {kind} has {keys}. Pass one of "
            "its splits, or give columns to from_arrays."
        )
    can_be_indexed = hasattr(examples, "__len__") and hasattr(examples, "__getitem__")
    if not can_be_indexed or isinstance(examples, str | bytes):
        raise ConfigError(
            f"from_indexable needs examples with len and [], such as a list, and not a {kind}. "
            "Read a stream with tf.data.Dataset.from_generator."
        )
    if not len(examples):
        raise ConfigError(f"The {kind} that from_indexable was given has no examples.")
    if len(examples) == sys.maxsize:  # Grain says so of one that repeats for ever.
        raise ConfigError(
            f"This {kind} never ends. Leave out its repeat(): a source repeats itself."
        )
    return len(examples)


def _is_features_and_labels(examples: Indexable) -> bool:
    """Returns whether it is a tuple like `(x, y)`, as `from_tensor_slices` takes."""
    if not isinstance(examples, tuple) or len(examples) not in (2, 3):
        return False
    return all(getattr(part, "ndim", 0) > 0 for part in examples)


def _read(examples: Indexable, id_: int, use: Callable[[object], _Result]) -> _Result:
    """Passes an example to `use`, and names the example in any error."""
    try:
        return use(examples[id_])  # A PIL image is decoded only as it is used.
    except Unfit as error:
        raise ConfigError(f"Cannot read example {id_}: {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" (in {frames[0].filename}, line {frames[0].lineno})" if frames else ""
        message = f"Cannot read example {id_}: {messages.describe_failure(error)}{where}"
        raise (RunError if _may_pass(error) else ConfigError)(message) from error


def _may_pass(error: Exception) -> bool:
    is_of_a_disk = isinstance(error, OSError) and error.errno in files.TRANSIENT_ERRORS
    return is_of_a_disk or isinstance(error, ConnectionError | TimeoutError | RunError)


def _which_repeat(first: Sequence[_Example], second: Sequence[_Example]) -> list[bool]:
    """Returns, for each value of an example, whether two readings of some examples agree on it."""

    def by_value(reading: Sequence[_Example]) -> Iterator[list[object]]:
        for arrays in zip(*reading, strict=True):
            yield [each.tolist() if each.dtype.hasobject else each.tobytes() for each in arrays]

    return [then == now for then, now in zip(by_value(first), by_value(second), strict=True)]


def _size_of(array: np.ndarray) -> int:
    return sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes
