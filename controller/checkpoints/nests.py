"""Nests of Python values and arrays as JSON, so that nothing needs pickle."""

import base64
import collections
import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from controller.errors import ConfigError


def inline(_path: str, tensor: tf.Tensor) -> str:
    return base64.b64encode(tf.io.serialize_tensor(tensor).numpy()).decode()


def from_inline(text: str, dtype: tf.DType) -> tf.Tensor:
    return tf.io.parse_tensor(base64.b64decode(text), dtype)


def encode(value: Any, path: str, put: Callable[[str, tf.Tensor], str] = inline) -> Any:
    """Returns JSON values. `put` stores a tensor, and returns the text that finds it again."""

    def child(name: object, item: Any) -> Any:
        return encode(item, f"{path}/{name}", put)

    def stored(kind: str, array: Any) -> dict[str, str]:
        tensor = tf.convert_to_tensor(array)
        return {"kind": kind, "dtype": tensor.dtype.name, "tensor": put(path, tensor)}

    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        if value.dtype.isnative and (value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"):
            return stored(kind, np.array(value))  # A copy, as tensors may share an array's memory.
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


def decode(node: Any, get: Callable[[str, tf.DType], tf.Tensor] = from_inline) -> Any:
    if isinstance(node, list):
        return [decode(item, get) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return _FROM_TENSOR[node["kind"]](get(node["tensor"], tf.as_dtype(node["dtype"])))
    if node["kind"] == "namedtuple":
        factory: Any = collections.namedtuple
        return factory(node["name"], node["fields"], rename=True)(*decode(node["items"], get))
    return _TYPES[node["kind"]](node["text"] if "text" in node else decode(node["items"], get))


def _from_npy(tensor: tf.Tensor) -> np.ndarray:
    return np.load(io.BytesIO(tensor.numpy()), allow_pickle=False)


_FROM_TENSOR: dict[str, Callable[[tf.Tensor], Any]] = {
    "tensor": lambda tensor: tensor,
    "array": lambda tensor: np.asarray(tensor.numpy()),
    "scalar": lambda tensor: tensor.numpy(),
    "bytes": lambda tensor: tensor.numpy(),
    "npy_array": _from_npy,
    "npy_scalar": lambda tensor: _from_npy(tensor)[()],
}
_TYPES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "tuple": tuple,
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
}
