"""Pickles an object for a new Python, with any code that a script or a notebook has defined.

cloudpickle copies what `__main__` defines. It cannot copy gin's wrappers, which hold gin's global
state. So those are left off, and the other process has gin wrap the same code again.
"""

import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import gin

from controller.compat import gin_private
from controller.errors import ConfigError


def dumps(value: object) -> bytes:
    """Returns `value` as bytes, with this process's `sys.path` and its script's configurables."""
    stream = io.BytesIO()
    pickle.dump(sys.path, stream)  # It comes first, since the rest may need the user's modules.
    configurables = gin_private.defined_in("__main__")
    try:
        _Pickler(stream, configurables).dump((configurables, value))
    except Exception as error:  # An object's own code may raise anything as it is pickled.
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            "Each trial runs in a process of its own, and the experiment cannot be copied there: "
            f"{reason}\nMake datasets, models and open files in the Task's build_inputs and "
            "build_model, and not in its __init__ or in the script."
        ) from error
    return stream.getvalue()


def loads(pickled: bytes) -> Any:
    """Returns the value that `dumps` was given, once its modules and configurables can be found."""
    stream = io.BytesIO(pickled)
    sys.path[:] = pickle.load(stream)
    configurables, value = pickle.load(stream)
    for selector, configurable in configurables.items():
        if isinstance(configurable, type):  # The functions were wrapped as they were unpickled.
            _registered(selector, configurable)
    return value


class _Pickler(cloudpickle.Pickler):
    """Pickles the script's configurables without gin's wrappers."""

    def __init__(self, stream: io.BytesIO, configurables: dict[str, Any]) -> None:
        super().__init__(stream)
        self._selectors = {id(each): selector for selector, each in configurables.items()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and gin_private.is_wrapper(value):
            original = vars(value)["__wrapped__"]
            if id(value) in self._selectors:
                return _registered, (self._selectors[id(value)], original)
            if value.__module__ == "__main__":  # It is the `__init__` of one of the classes.
                return _as_it_is, (original,)
        return super().reducer_override(value)


def _registered(selector: str, original: Callable[..., Any]) -> Callable[..., Any]:
    module, _, name = selector.rpartition(".")
    return gin.configurable(name, module=module or None)(original)


def _as_it_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
