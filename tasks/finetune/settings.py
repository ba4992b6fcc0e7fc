"""Checks the values that gin gives the fine-tuning classes."""

import controller


def whole_number(setting: str, value: object, minimum: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise _rejected(setting, value, f"a whole number of at least {minimum}")
    return value


def whole_number_or_none(setting: str, value: object) -> int | None:
    return None if value is None else whole_number(setting, value)


def share(setting: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value <= 1:
        raise _rejected(setting, value, "a number above 0 and at most 1")
    return float(value)


def switch(setting: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _rejected(setting, value, "True or False")
    return value


def text(setting: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise _rejected(setting, value, "a quoted string")
    return value


def _rejected(setting: str, value: object, wanted: str) -> controller.ConfigError:
    return controller.ConfigError(f"{setting} must be {wanted}, not {value!r}.", setting=setting)
