"""The names that stored runs know configurables and hooks by, and what they mean today.

gin calls a configurable by its selector, which is its module's path and its own name, or by any
dotted suffix of that which no other configurable shares. A name that gin can still resolve is never
changed here, so a user's own `loop.Controller` stays theirs.

When a configurable moves to another module, add it to `MOVED`.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from controller.types import Json

# From the selector in formats 1 and 2 to today's.
MOVED = {
    "controller.loop.Controller": "controller.loop.controller.Controller",
    "controller.interop.keras_task.KerasTask": "controller.keras_fit.keras_task.KerasTask",
    "controller.sweep.Sweep": "controller.sweeps.settings.Sweep",
}
# Format 1 lacked these, and in format 2 they gave way to a user's configurable of the same name.
NEW_IN_FORMAT_2 = (
    "controller.hooks.mlflow.MLflowHook",
    "controller.hooks.plateau.PlateauHook",
    "controller.keras_fit.keras_task.KerasTask",
    "controller.sweeps.settings.Sweep",
)
# The command line had hooks of these names, so a user's was known as "ProgressHook#2".
HOOKS_OF_FORMAT_1 = ("ConfigHook", "ProgressHook")

_MOVED_MODULES = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in MOVED.items()}
_RELEASED_AS = {new: old for old, new in MOVED.items()}
_OURS = {*MOVED.values(), *NEW_IN_FORMAT_2}

_CLASS_NAMES = "|".join(sorted(selector.rpartition(".")[2] for selector in _OURS))
_NAME = rf"(?P<scopes>(?:[\w.]+/)*)(?P<name>(?:\w+\.)*(?:{_CLASS_NAMES}))"
# A setting stands alone, or in a sweep's "Sweep.space['...']".
_IN_A_SETTING = re.compile(rf"(?:^|(?<=\[')){_NAME}(?=\.\w+(?:'\])?$)")
_IN_A_VALUE = re.compile(rf"(?<=@){_NAME}(?![\w./])")


def module_today(module: str) -> str:
    """Returns the module that now holds the configurables which `module` held."""
    return _MOVED_MODULES.get(module, module)


def selector_today(name: str, selectors: Collection[str]) -> str | None:
    """Returns the selector that a stored config means by `name`, or None if that is not clear.

    Args:
      selectors: Today's full selectors. Only those with the same last part as `name` matter.
    """
    matches = _matching(name, selectors)
    if len(matches) == 1:
        return matches[0]
    released = {
        _RELEASED_AS.get(selector, selector): selector
        for selector in selectors
        if not _gave_way(selector, selectors)
    }
    matches = _matching(name, released)
    return released[matches[0]] if len(matches) == 1 else None


class Respelling:
    """Spells the names in any settings as today's settings do, so that the two can be compared.

    It needs no imports: it takes the names in today's settings for the configurables that exist.
    Settings map names such as "scope/Controller.steps_per_loop" to values in gin's syntax.
    """

    def __init__(self, todays_settings: Mapping[str, str]) -> None:
        in_use: set[str] = set()
        for setting, value in todays_settings.items():
            matches = [*_IN_A_SETTING.finditer(setting), *_IN_A_VALUE.finditer(value)]
            in_use.update(match["name"] for match in matches)
        known = in_use | _OURS
        # A name that is the suffix of another is only a shorter way to write that one.
        self._selectors = {name for name in known if not _ending_in(name, known)}
        self._shortest: dict[str, str] = {}
        for name in sorted(in_use, key=len):
            if selector := selector_today(name, self._selectors):
                self._shortest.setdefault(selector, name)

    def apply(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Returns the settings, with each configurable under its shortest name of today."""
        return {
            _IN_A_SETTING.sub(self._respell, setting): _IN_A_VALUE.sub(self._respell, value)
            for setting, value in settings.items()
        }

    def _respell(self, match: re.Match[str]) -> str:
        selector = selector_today(match["name"], self._selectors)
        if selector not in self._shortest:
            return match[0]
        return match["scopes"] + self._shortest[selector]


def hook_states_of_format_1(states: Mapping[str, Json]) -> dict[str, Json]:
    """Returns the states by the names that their hooks have today."""
    renamed = {}
    for name, state in states.items():
        class_name, _, number = name.partition("#")
        # A run that was launched from Python had none of the command line's hooks.
        was_displaced = f"{class_name}#2" in states and class_name not in states
        if class_name in HOOKS_OF_FORMAT_1 and was_displaced:
            name = class_name if number == "2" else f"{class_name}#{int(number) - 1}"
        renamed[name] = state
    return renamed


def _matching(name: str, selectors: Collection[str]) -> list[str]:
    """Matches as gin does: a whole selector wins over those that only end in it."""
    return [name] if name in selectors else _ending_in(name, selectors)


def _ending_in(name: str, selectors: Iterable[str]) -> list[str]:
    return [selector for selector in selectors if selector.endswith(f".{name}")]


def _gave_way(selector: str, selectors: Iterable[str]) -> bool:
    class_name = selector.rpartition(".")[2]
    return selector in NEW_IN_FORMAT_2 and len(_ending_in(class_name, selectors)) > 1
