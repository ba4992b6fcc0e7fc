"""Turns Arrow's columns into arrays of one type, as `from_arrays` would have a DataFrame's."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from controller.data import columns, python_rows
from controller.errors import ConfigError
from controller.types import Nest

_TEXT = np.dtype(object).name
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_TEXT_VIEWS = (pa.string_view(), pa.binary_view())


@dataclasses.dataclass
class ColumnSurvey:
    """What a column holds, over all the rows that it has been shown. JSON can hold its fields.

    Attributes:
      dtype: The name of NumPy's type for its values, or None while they have all been null.
      shape: The length of its lists at each depth, with None where that varies.
      first_gap: Names the first row with a value that is null, or else is not finite.
    """

    name: str
    dtype: str | None = None
    shape: list[int | None] | None = None
    has_null: bool = False
    first_gap: str | None = None

    def add(self, column: pa.Array, name_of_row: Callable[[int], str]) -> None:
        values, lengths = _unnested(column)
        for depth, own in enumerate(lengths):
            if own.null_count:
                row = _row_of(pc.index(own.is_null(), True).as_py(), lengths[:depth])
                raise self._refusal(f"has a null for a list in {name_of_row(row)}")
        self._add_shape(lengths, name_of_row)
        if not pa.types.is_null(values.type):
            self._add_type(values.type, name_of_row)
        self.has_null |= values.null_count > 0
        is_gap = values.is_null()
        if pa.types.is_floating(values.type):
            is_gap = pa.array(~np.isfinite(values.to_numpy(zero_copy_only=False)))
        if self.first_gap is None and (place := pc.index(is_gap, True).as_py()) >= 0:
            self.first_gap = name_of_row(_row_of(place, lengths))

    @property
    def is_text(self) -> bool:
        return self.dtype == _TEXT

    @property
    def stored_dtype(self) -> np.dtype:
        """The type that pandas would give it, in which a missing number is NaN."""
        dtype = np.dtype(self.dtype or np.float64)
        return np.dtype(np.float64) if self.has_null and dtype.kind in "biu" else dtype

    def spec(self) -> tf.TensorSpec:
        dtype = tf.string if self.is_text else columns.computed_dtype(self.stored_dtype)
        return tf.TensorSpec(self.shape or [], dtype)

    def to_array(self, column: pa.Array) -> np.ndarray:
        """Returns the column as `python_rows.packed` would. Missing text is empty."""
        spec = self.spec()
        values, lengths = _unnested(column)
        if self.is_text:
            values = values.cast(pa.large_binary()).fill_null(b"")
        elif values.null_count or pa.types.is_null(values.type):
            values = values.cast(pa.float64(), safe=False)
        with np.errstate(over="ignore"):
            flat = values.to_numpy(zero_copy_only=False).astype(spec.dtype.as_numpy_dtype)
        if spec.shape.is_fully_defined():
            return flat.reshape(len(column), *spec.shape)
        ends = np.cumsum(lengths[0].to_numpy()).tolist()
        items = flat.reshape(ends[-1], *spec.shape[1:])
        cells = [items[start:end] for start, end in itertools.pairwise([0, *ends])]
        return python_rows.packed(cells, spec)

    def _add_type(self, arrow_type: pa.DataType, name_of_row: Callable[[int], str]) -> None:
        kinds = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)
        if arrow_type in (*_TEXT_TYPES, *_TEXT_VIEWS) or pa.types.is_fixed_size_binary(arrow_type):
            dtype = np.dtype(object)
        elif any(is_kind(arrow_type) for is_kind in kinds):
            dtype = np.dtype(arrow_type.to_pandas_dtype())
        else:
            raise self._refusal(f"holds {arrow_type}, which is neither numbers nor text")
        if self.dtype and self.is_text != dtype.hasobject:
            raise self._refusal(f"changes between numbers and text at {name_of_row(0)}")
        self.dtype = np.result_type(dtype, self.dtype or dtype).name

    def _add_shape(self, lengths: Sequence[pa.Array], name_of_row: Callable[[int], str]) -> None:
        if self.shape is None:
            self.shape = [own[0].as_py() if len(own) else 0 for own in lengths]
        if len(lengths) != len(self.shape):
            raise self._refusal(f"changes the depth of its lists at {name_of_row(0)}")
        for depth, own in enumerate(lengths):
            if not len(own):
                continue
            if depth and self.shape[depth] == 0:  # Until now, the lists around these were empty.
                self.shape[depth] = own[0].as_py()
            odd = np.flatnonzero(own.to_numpy() != self.shape[depth])
            if len(odd) and depth:
                row = name_of_row(_row_of(odd[0], lengths[:depth]))
                raise self._refusal(f"has inner lists of several lengths, as in {row}")
            if len(odd):
                self.shape[depth] = None

    def _refusal(self, fault: str) -> ConfigError:
        return ConfigError(
            f"The column {self.name!r} {fault}. Convert it, or leave it out of `features`."
        )


class ColumnGroup:
    """The columns that make up the features, or the label.

    Args:
      is_lone: Whether it is one column that was named by itself, and not in a list.

    Attributes:
      specs: Describes one example's part. Columns that are all single numbers or all single texts
        are a vector, and any others a dict.
    """

    def __init__(self, surveys: Sequence[ColumnSurvey], *, is_lone: bool) -> None:
        self._surveys = surveys
        is_of_one_kind = len({survey.is_text for survey in surveys}) == 1
        self._is_vector = not is_lone and is_of_one_kind and not any(s.shape for s in surveys)
        self.specs: Nest = {survey.name: survey.spec() for survey in surveys}
        if is_lone:
            self.specs = surveys[0].spec()
        elif self._is_vector:
            dtype = np.result_type(*(survey.stored_dtype for survey in surveys))
            computed = tf.string if dtype.hasobject else columns.computed_dtype(dtype)
            self.specs = tf.TensorSpec([len(surveys)], computed)

    def to_arrays(self, table: dict[str, pa.Array]) -> list[np.ndarray]:
        """Returns an array for each leaf of `specs`."""
        arrays = {survey.name: survey.to_array(table[survey.name]) for survey in self._surveys}
        if not self._is_vector:
            return tf.nest.flatten(arrays)
        return [np.stack(list(arrays.values()), axis=1).astype(self.specs.dtype.as_numpy_dtype)]


def _unnested(column: pa.Array) -> tuple[pa.Array, list[pa.Array]]:
    """Returns the values within a column's lists, and the lengths of the lists at each depth."""
    lengths = []
    while True:
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        elif isinstance(column, pa.DictionaryArray):
            column = column.dictionary_decode()
        elif pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
        elif hasattr(column, "value_lengths") and not pa.types.is_map(column.type):
            lengths.append(column.value_lengths())
            column = column.flatten()
        else:
            return column, lengths


def _row_of(place: int, lengths: Sequence[pa.Array]) -> int:
    """Returns the row that holds an item, given the lengths of the lists around that item."""
    for own in reversed(lengths):
        place = int(np.searchsorted(np.cumsum(own.to_numpy()), place, side="right"))
    return place
