"""Turns pandas's columns, and other arrays of Python objects, into arrays of one type."""

import numbers
from typing import TypeGuard

import numpy as np
import pandas as pd

from controller.errors import ConfigError


def computed_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type in this machine's byte order, with float32 for float64."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    return np.dtype(np.float32) if native == np.float64 else native


def holds_class_ids(labels: object) -> TypeGuard[np.ndarray]:
    """Returns whether the labels are a vector of integers."""
    return isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu"


def of_frame(frame: pd.DataFrame) -> np.ndarray | dict[str, np.ndarray]:
    """Returns a matrix if the columns are all numbers or all text, as Keras's `fit` makes.

    Any other frame becomes a dict of its columns.
    """
    if frame.dtypes.nunique() == 1 and frame.dtypes.iloc[0] in (np.float32, np.float64, np.int64):
        return frame.to_numpy()  # This makes no copy where pandas holds the frame in one block.
    arrays = [to_array(column, f"column {name!r}") for name, column in frame.items()]
    is_of_one_kind = len({array.dtype.kind in "biuf" for array in arrays}) == 1
    if is_of_one_kind and all(array.ndim == 1 for array in arrays):
        return np.stack(arrays, axis=1)
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ConfigError(f"The DataFrame has two columns named {repeated!r}. Rename one.")
    return dict(zip(map(str, frame.columns), arrays, strict=True))


def to_array(values: object, name: str) -> np.ndarray:
    """Returns the values as an array of numbers or of text. Errors call them "the `name`"."""
    array = np.asarray(values)
    if array.dtype.kind in "mM" or (array.size and isinstance(array.flat[0], pd.Timestamp)):
        raise ConfigError(f"The {name} holds dates or times. Turn them into numbers.")
    if array.dtype != object or not array.size:
        return array
    cells = array.ravel()
    if isinstance(cells[0], np.ndarray | list | tuple):
        return np.asarray(array.tolist())
    is_missing = pd.isna(cells)
    is_text = np.fromiter((isinstance(cell, str | bytes) for cell in cells), bool)
    is_number = np.fromiter((isinstance(cell, numbers.Number | np.bool_) for cell in cells), bool)
    if is_text.all():
        return array
    if (is_number | is_missing).all():
        return np.array(np.where(is_missing, np.nan, cells).tolist()).reshape(array.shape)

    # The types are mixed, so the error names the first cell that is not of the usual one.
    is_mostly_text = is_text.sum() >= (is_number & ~is_missing).sum()
    is_usual = is_text if is_mostly_text else is_number | is_missing
    odd = int(np.argmin(is_usual))
    row = np.unravel_index(odd, array.shape)[0]
    usual = "text" if is_mostly_text else "numbers"
    remedy = "Fill the gaps, as with fillna('')" if is_missing[odd] else "Convert it to one type"
    raise ConfigError(
        f"The {name} mixes types: row {row} is {cells[odd]!r}, among {usual}. {remedy}."
    )
