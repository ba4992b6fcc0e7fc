"""Checks the numbers that gin gives the panoptic classes."""

from typing import Any

import controller


def positive(setting: str, value: Any, *, whole: bool = True) -> Any:
    """Returns the value, or raises unless it is a number above 0."""
    kinds = (int,) if whole else (int, float)
    if not isinstance(value, kinds) or isinstance(value, bool) or value <= 0:
        wanted = "a whole number" if whole else "a number"
        raise controller.ConfigError(
            f"{setting} must be {wanted} above 0, not {value!r}.", setting=setting
        )
    return value


def pair(setting: str, value: Any, *, whole: bool = True) -> tuple[Any, Any]:
    """Returns two numbers above 0. One number stands for both."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    first, second = value if is_pair else (value, value)
    return positive(setting, first, whole=whole), positive(setting, second, whole=whole)
