"""Turns the data that a callback gathers into nests that a file can hold, and back."""

import collections
import math
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.types import Nest

MAX_BYTES = 64 << 20  # Of one attribute, which each save writes again.

_DATA = (list, tuple, dict, set, collections.deque, np.ndarray, tf.Tensor, pd.DataFrame, str)


def is_data(value: object) -> bool:
    """Returns False for a tool, such as a file or a progress bar, which is made anew."""
    return isinstance(value, _DATA)


def pack(value: Any) -> tuple[str, Nest] | None:
    """Returns a value's kind and contents, or None if it is too large or holds other objects."""
    packed: tuple[str, Nest]
    if isinstance(value, pd.DataFrame):
        packed = ("table", value.to_dict("tight"))
    elif isinstance(value, collections.deque):
        packed = ("deque", [list(value), value.maxlen])
    elif isinstance(value, set):
        packed = ("set", list(value))
    else:
        packed = ("nest", value)
    return packed if _count_bytes(packed) <= MAX_BYTES else None


def unpack(kind: str, contents: Nest) -> object:
    """Returns the value that `pack` was given."""
    if kind == "table":
        return pd.DataFrame.from_dict(contents, orient="tight")
    if kind == "deque":
        return collections.deque(*contents)
    return set(contents) if kind == "set" else contents


def _count_bytes(value: object) -> float:
    """Returns about how large a nest is, or infinity if it is not all numbers, arrays and text."""
    if isinstance(value, dict):
        return _count_bytes(list(value.items()))
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    if isinstance(value, tf.Tensor):
        return tf.size(value).numpy() * value.dtype.size
    if isinstance(value, np.ndarray | np.generic):
        return math.inf if value.dtype.hasobject else value.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    return 8 if value is None or isinstance(value, int | float) else math.inf
