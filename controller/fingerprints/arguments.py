"""The arguments that an object was made with, as short text."""

import inspect
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from controller.fingerprints import attributes, digests
from controller.support import secrets

_MAX_LENGTH = 80


def of(name: str, owner: Any) -> dict[str, str]:
    """Returns the text of each argument, under `<name>.<parameter>`."""
    values = values_of(owner, type(owner))
    return as_texts({f"{name}.{parameter}": value for parameter, value in values.items()})


def values_of(owner: Any, kind: type) -> dict[str, Any]:
    """Returns the attributes that are named for a parameter of `kind.__init__`."""
    parameters = attributes.parameters_of(kind)
    found = {name.lstrip("_"): value for name, value in attributes.of(owner).items()}
    return {name: value for name, value in found.items() if name in parameters}


def as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Masks secrets, and leaves out paths, which change when a folder is moved."""
    return {
        name: as_text(secrets.masked(name, value))
        for name, value in values.items()
        if not (secrets.is_secret_name(name) or _is_path(value))
    }


def as_text(value: Any) -> str:
    text = secrets.scrubbed(_spelt(value, 0))
    return text if len(text) <= _MAX_LENGTH else f"{text[:40]}... ({digests.of_parts(text)})"


def _spelt(value: Any, depth: int) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool | numbers.Integral):
        return format(value, ".7g")
    if value is None or isinstance(value, str | bool | numbers.Integral):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Mapping) and depth < 4:
        items = (f"{key!r}: {_spelt(each, depth + 1)}" for key, each in value.items())
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, list | tuple) and depth < 4 and len(value) <= 1000:
        return "[" + ", ".join(_spelt(each, depth + 1) for each in value) + "]"
    is_named = inspect.isroutine(value) or inspect.isclass(value)
    return value.__name__ if is_named else type(value).__name__


def _is_path(value: Any) -> bool:
    if isinstance(value, os.PathLike):
        return True
    return isinstance(value, str) and (os.path.isabs(value) or os.path.exists(value))
