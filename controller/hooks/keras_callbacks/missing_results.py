"""Stands in for what a callback gathered in epochs that this process has not seen.

A finished call of `fit` trains nothing, and a run that has ended keeps no arrays of a callback's.
An empty list in their place would give a wrong plot or a wrong mean. So the attribute gets a
stand-in that raises when it is used, and a script that never uses it runs as before.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NoReturn

from controller.errors import ConfigError
from controller.hooks.keras_callbacks.script_variables import CallbackNamespace, is_of_script
from controller.types import Callback

_ABSENT = object()  # It was in the place of an attribute that the callback has yet to make.
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "radd", "rsub", "rmul", "rtruediv", "lt", "le", "gt", "ge"),
    *("array", "bool", "contains", "float", "format", "getitem", "index", "iter", "len", "str"),
    "setitem",
)


class Missing:
    """Raises a ConfigError however it is used.

    Attributes:
      _replaced: The value that was in its place.
    """

    def __init__(self, message: str, replaced: object) -> None:
        self._message = message
        self._replaced = replaced

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries look for such names on any object.
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_arguments: object, **_keywords: object) -> NoReturn:
        raise ConfigError(self._message)


for _operator in _OPERATORS:
    setattr(Missing, f"__{_operator}__", Missing._refuse)


def mark(callback: Callback, paths: Iterable[str], *, why: str) -> None:
    """Puts a stand-in in the place of each attribute. One of a held object is "holder.name"."""
    namespace = CallbackNamespace(callback)
    for path in paths:
        name = path.partition(".")[0]
        present = namespace.get(name, _ABSENT)
        if not isinstance(present, Missing):
            owner = type(callback).__name__
            what = f"{path}, which {owner} fills," if is_of_script(path) else f"{owner}.{path}"
            namespace[name] = Missing(f"{what} is not known. {why}", present)


@contextlib.contextmanager
def set_aside(callbacks: Iterable[Callback]) -> Iterator[None]:
    """Lets callbacks with stand-ins be used again. What they do not make anew stays missing."""
    found = [
        (namespace, name, value)
        for namespace in map(CallbackNamespace, callbacks)
        for name, value in namespace.items()
        if isinstance(value, Missing)
    ]
    for namespace, name, missing in found:
        namespace[name] = missing._replaced
        if missing._replaced is _ABSENT:
            del namespace[name]
    try:
        yield
    finally:
        for namespace, name, missing in found:
            if namespace.get(name, _ABSENT) is missing._replaced:
                namespace[name] = missing
