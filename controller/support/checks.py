"""Checks settings. Each check returns the value in its proper type, or raises a ConfigError.

The first argument, `setting`, is the name that the user wrote, such as "Experiment.batch_size".
"""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any, TypeGuard

from controller.errors import ConfigError

_MAX_INT64 = 2**63 - 1


def reject(setting: str, value: object, wanted: str, hint: str = "") -> ConfigError:
    """Returns an error to raise, which says that `setting` must be `wanted`."""
    message = f"{setting} must be {wanted}, not {value!r}. {hint}"
    return ConfigError(message.strip(), setting=setting)


def integer(setting: str, value: object, *, minimum: int = 1, hint: str = "") -> int:
    """Checks for a whole number. It may be a float, as 1e4 is a natural way to count steps."""
    if not _is_finite(value) or value != int(value) or value < minimum:
        raise reject(setting, value, f"a whole number of at least {minimum}", hint)
    if value > _MAX_INT64:
        raise reject(setting, value, "less than 2^63")
    return int(value)


def optional_integer(
    setting: str, value: object, *, minimum: int = 1, hint: str = ""
) -> int | None:
    return None if value is None else integer(setting, value, minimum=minimum, hint=hint)


def number(
    setting: str, value: object, *, positive: bool = False, at_most: float = math.inf
) -> float:
    """Checks for a finite number of at least 0, or above 0 if it must be `positive`."""
    if _is_finite(value) and 0 <= value <= at_most and (value != 0 or not positive):
        return float(value)
    wanted = "a number above 0" if positive else "a number of at least 0"
    if at_most < math.inf:
        wanted += f" and at most {at_most:g}"
    raise reject(setting, value, wanted)


def optional_positive(setting: str, value: object, *, at_most: float = math.inf) -> float | None:
    return None if value is None else number(setting, value, positive=True, at_most=at_most)


def boolean(setting: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise reject(setting, value, "True or False")
    return value


def boolean_or_auto(setting: str, value: bool | str) -> bool | str:
    """Checks for True, False or "auto"."""
    if not isinstance(value, bool) and value != "auto":
        raise reject(setting, value, "'auto', True or False")
    return value


def text(setting: str, value: object) -> str:
    """Checks for a string that is not empty."""
    if not isinstance(value, str) or not value:
        raise reject(setting, value, "a quoted string")
    return value


def choice(setting: str, value: object, options: Collection[str]) -> str:
    """Checks for one of `options`. The error suggests those that are spelt most like `value`."""
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise reject(setting, value, f"one of {listed}", did_you_mean(str(value), options))
    return value


def as_list(value: object) -> list[Any]:
    """Returns a setting's items. None has no items, and a lone item is a list of one."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        return list(value)
    return [value]


def arguments(local_variables: dict[str, Any]) -> dict[str, Any]:
    """Returns a function's arguments without `self`, given `locals()` from its first line."""
    return {name: value for name, value in local_variables.items() if name != "self"}


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the `known` names nearest to `name`, or "" if none is."""
    by_folded = {option.casefold(): option for option in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.7)
    if not matches:
        return ""
    suggestions = " or ".join(by_folded[match] for match in matches)
    return f"Did you mean {suggestions}?"


def _is_finite(value: object) -> TypeGuard[float]:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return isinstance(value, numbers.Integral) or math.isfinite(value)


class FixedSettings:
    """Refuses a later assignment to a setting that is only read when the object is made.

    A subclass keeps what it was given in `arguments`, and calls `_fix_settings` last.
    """

    arguments: dict[str, Any]
    _is_made = False

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_made and name in self.arguments and not hasattr(self, name):
            kind = type(self).__name__
            raise AttributeError(f"{kind}.{name} cannot be changed. Make a {kind} with that value.")
        super().__setattr__(name, value)

    def _fix_settings(self) -> None:
        self._is_made = True
