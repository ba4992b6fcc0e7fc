"""Checks the numbers that gin gives the panoptic classes."""

from typing import Any

import controller


def positive(setting: str, value: Any, *, whole: bool = True) -> Any:
    kinds = (int,) if whole else (int, float)
    if not isinstance(value, kinds) or isinstance(value, bool) or value <= 0:
        wanted = "a whole number" if whole else "a number"
        raise controller.ConfigError(
            f"{setting} must be {wanted} above 0, not {value!r}.", setting=setting
        )
    return value


def pair(setting: str, value: Any, *, whole: bool = True) -> tuple[Any, Any]:
    """One number stands for both."""
    first, second = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    return positive(setting, first, whole=whole), positive(setting, second, whole=whole)
