"""Checks on settings. Each returns the value in its proper type, or says what to write."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from controller.errors import ConfigError

_MAX_INT64 = 2**63 - 1


def reject(setting: str, value: object, wanted: str, hint: str = "") -> ConfigError:
    message = f"{setting} must be {wanted}, not {value!r}. {hint}"
    return ConfigError(message.strip(), setting=setting)


def integer(setting: str, value: Any, *, minimum: int = 1, hint: str = "") -> int:
    """Takes whole floats too, since 1e4 is a natural way to write a step count."""
    if not _is_finite(value) or value != int(value) or value < minimum:
        raise reject(setting, value, f"a whole number of at least {minimum}", hint)
    if value > _MAX_INT64:
        raise reject(setting, value, "less than 2^63")
    return int(value)


def optional_integer(setting: str, value: Any, *, minimum: int = 1, hint: str = "") -> int | None:
    return None if value is None else integer(setting, value, minimum=minimum, hint=hint)


def number(setting: str, value: Any, *, positive: bool = False, at_most: float = math.inf) -> float:
    if not _is_finite(value) or not 0 <= value <= at_most or (positive and value == 0):
        wanted = "a number above 0" if positive else "a number of at least 0"
        limit = f" and at most {at_most:g}" if at_most < math.inf else ""
        raise reject(setting, value, wanted + limit)
    return float(value)


def optional_positive(setting: str, value: Any, *, at_most: float = math.inf) -> float | None:
    return None if value is None else number(setting, value, positive=True, at_most=at_most)


def boolean(setting: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise reject(setting, value, "True or False")
    return value


def text(setting: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise reject(setting, value, "a quoted string")
    return value


def choice(setting: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise reject(setting, value, f"one of {listed}", did_you_mean(str(value), options))
    return value


def as_list(value: Any) -> list[Any]:
    """Reads None as no items, and a lone item as a list of one."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        return list(value)
    return [value]


def arguments(local_variables: dict[str, Any]) -> dict[str, Any]:
    """Takes `locals()` on the first line of an `__init__`."""
    return {name: value for name, value in local_variables.items() if name != "self"}


def did_you_mean(name: str, known: Iterable[str]) -> str:
    by_folded = {option.casefold(): option for option in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.7)
    return f"Did you mean {' or '.join(by_folded[match] for match in near)}?" if near else ""


def _is_finite(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return isinstance(value, numbers.Integral) or math.isfinite(value)
