"""Spells the arguments that an object was made with as short text."""

import inspect
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from controller.fingerprints import attributes, digests
from controller.support import secrets

_MAX_LENGTH = 80
_MAX_DEPTH = 4
_MAX_ITEMS = 1000


def of(name: str, owner: object) -> dict[str, str]:
    """Returns the text of each argument, under `<name>.<parameter>`."""
    values = values_of(owner, type(owner))
    return as_texts({f"{name}.{parameter}": value for parameter, value in values.items()})


def values_of(owner: object, kind: type) -> dict[str, Any]:
    """Returns the attributes that are named for a parameter of `kind.__init__`."""
    parameters = attributes.parameters_of(kind)
    found = {name.lstrip("_"): value for name, value in attributes.of(owner).items()}
    return {name: value for name, value in found.items() if name in parameters}


def as_texts(values: Mapping[str, object]) -> dict[str, str]:
    """Returns the text of each value, without secrets or paths, which change as a folder moves."""
    return {
        name: as_text(secrets.masked(name, value))
        for name, value in values.items()
        if not (secrets.is_secret_name(name) or _is_path(value))
    }


def as_text(value: object) -> str:
    """Returns a value as text. Long text is cut short, and ends in a digest of all of it."""
    text = secrets.scrubbed(_spell(value, depth=0))
    return text if len(text) <= _MAX_LENGTH else f"{text[:40]}... ({digests.of_parts(text)})"


def _spell(value: object, depth: int) -> str:
    """Spells out plain values and containers. Anything else gives only its name, or its type's."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool | numbers.Integral):
        return format(value, ".7g")
    if value is None or isinstance(value, str | bool | numbers.Integral):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        items = (f"{key!r}: {_spell(item, depth + 1)}" for key, item in value.items())
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH and len(value) <= _MAX_ITEMS:
        return "[" + ", ".join(_spell(item, depth + 1) for item in value) + "]"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    return type(value).__name__


def _is_path(value: object) -> bool:
    if isinstance(value, os.PathLike):
        return True
    return isinstance(value, str) and (os.path.isabs(value) or os.path.exists(value))
