"""Stands in for what a callback gathered in epochs that this process has not seen.

A finished call of `fit` trains nothing, and a run that has ended keeps no arrays of a callback's.
An empty list in their place would give a wrong plot or a wrong mean. So the attribute gets a
stand-in that raises when it is used, and a script that never uses it runs as before.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NoReturn

from controller.errors import ConfigError
from controller.types import Callback

_ABSENT = object()  # It was in the place of an attribute that the callback has yet to make.
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "radd", "rsub", "rmul", "rtruediv", "lt", "le", "gt", "ge"),
    *("array", "bool", "contains", "float", "format", "getitem", "index", "iter", "len", "str"),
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
    for path in paths:
        name = path.partition(".")[0]
        present = vars(callback).get(name, _ABSENT)
        if not isinstance(present, Missing):
            message = f"{type(callback).__name__}.{path} is not known. {why}"
            vars(callback)[name] = Missing(message, present)


@contextlib.contextmanager
def set_aside(callbacks: Iterable[Callback]) -> Iterator[None]:
    """Lets callbacks with stand-ins be used again. What they do not make anew stays missing."""
    found = [
        (callback, name, value)
        for callback in callbacks
        for name, value in vars(callback).items()
        if isinstance(value, Missing)
    ]
    for callback, name, missing in found:
        vars(callback)[name] = missing._replaced
        if missing._replaced is _ABSENT:
            del vars(callback)[name]
    try:
        yield
    finally:
        for callback, name, missing in found:
            if vars(callback).get(name, _ABSENT) is missing._replaced:
                vars(callback)[name] = missing
