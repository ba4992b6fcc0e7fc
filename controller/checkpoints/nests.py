"""Encodes nests of Python values and arrays as JSON, so that nothing needs pickle.

What JSON lacks becomes a dict with a "kind". Arrays and bytes become tensors, which the caller
may store elsewhere. By default they are in the JSON too, as base64.
"""

import base64
import collections
import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.errors import ConfigError
from controller.types import Json, Nest


def inline(_path: str, tensor: tf.Tensor) -> str:
    """Returns a tensor as text, so that the JSON itself can hold it."""
    return base64.b64encode(tf.io.serialize_tensor(tensor).numpy()).decode()


def from_inline(text: str, dtype: tf.DType) -> tf.Tensor:
    """Returns the tensor that `inline` was given."""
    return tf.io.parse_tensor(base64.b64decode(text), dtype)


def encode(value: Nest, path: str, put: Callable[[str, tf.Tensor], str] = inline) -> Json:
    """Returns a nest as JSON values.

    Args:
      path: Names the nest in errors, and begins the path of each tensor in it.
      put: Takes a path and a tensor, stores the tensor, and returns the text that finds it again.
    """

    def child(name: object, item: Nest) -> Json:
        return encode(item, f"{path}/{name}", put)

    def stored(kind: str, array: object) -> dict[str, str]:
        tensor = tf.convert_to_tensor(array)
        return {"kind": kind, "dtype": tensor.dtype.name, "tensor": put(path, tensor)}

    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        is_numeric = value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
        if is_numeric and value.dtype.isnative:
            return stored(kind, np.array(value))  # It copies, as a tensor may share the memory.
        npy = io.BytesIO()  # TensorFlow has no type for dates, records or fixed-width text.
        np.save(npy, value, allow_pickle=False)
        return stored(f"npy_{kind}", npy.getvalue())
    if isinstance(value, tf.Tensor | tf.Variable) or hasattr(value, "__tf_tensor__"):
        return stored("tensor", value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"kind": "float", "text": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"kind": "complex", "text": repr(value)}
    if isinstance(value, bytes):
        return stored("bytes", value)
    if isinstance(value, Mapping):
        kind = "ordered_dict" if isinstance(value, collections.OrderedDict) else "dict"
        pairs = [[child("key", key), child(key, item)] for key, item in value.items()]
        return {"kind": kind, "items": pairs}
    if isinstance(value, list | tuple):
        items = [child(index, item) for index, item in enumerate(value)]
        if fields := getattr(value, "_fields", None):
            name = type(value).__name__
            return {"kind": "namedtuple", "name": name, "fields": list(fields), "items": items}
        return items if isinstance(value, list) else {"kind": "tuple", "items": items}
    raise ConfigError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Use dicts, lists, tuples, arrays and scalars."
    )


def decode(node: Json, get: Callable[[str, tf.DType], tf.Tensor] = from_inline) -> Nest:
    """Returns the nest that `encode` was given. `get` finds a tensor by the text from `put`."""
    if isinstance(node, list):
        return [decode(item, get) for item in node]
    if not isinstance(node, dict):
        return node
    kind = node["kind"]
    if "tensor" in node:
        tensor = get(node["tensor"], tf.as_dtype(node["dtype"]))
        return _FROM_TENSOR[kind](tensor)
    if kind == "namedtuple":
        make_type: Any = collections.namedtuple  # A type checker refuses names that are computed.
        tuple_type = make_type(node["name"], node["fields"], rename=True)
        return tuple_type(*decode(node["items"], get))
    content = node["text"] if "text" in node else decode(node["items"], get)
    return _TYPES[kind](content)


def _from_npy(tensor: tf.Tensor) -> np.ndarray:
    return np.load(io.BytesIO(tensor.numpy()), allow_pickle=False)


_FROM_TENSOR: dict[str, Callable[[tf.Tensor], object]] = {
    "tensor": lambda tensor: tensor,
    "array": lambda tensor: np.asarray(tensor.numpy()),
    "scalar": lambda tensor: tensor.numpy(),
    "bytes": lambda tensor: tensor.numpy(),
    "npy_array": _from_npy,
    "npy_scalar": lambda tensor: _from_npy(tensor)[()],
}
_TYPES: dict[str, type] = {
    "float": float,
    "complex": complex,
    "tuple": tuple,
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
}
