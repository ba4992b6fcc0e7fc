"""Shows the script's variables that a callback changes as if they were attributes of its own.

Such is the list in `lambda epoch, logs: scores.append(...)`, or a `global best`. Each goes by its
name in angle brackets, which no attribute has.
"""

from collections.abc import Iterator, MutableMapping

from controller.fingerprints.outer_variables import ScriptVariable
from controller.hooks.keras_callbacks.effects import Effects
from controller.types import Callback


class CallbackNamespace(MutableMapping[str, object]):
    """A callback's attributes, and the script's variables that its code changes."""

    def __init__(self, callback: Callback, effects: Effects | None = None) -> None:
        self._attributes = vars(callback)
        self.of_script: dict[str, ScriptVariable] = (effects or Effects(callback)).script_variables

    def __getitem__(self, name: str) -> object:
        return self.of_script[name].get() if name in self.of_script else self._attributes[name]

    def __setitem__(self, name: str, value: object) -> None:
        if name in self.of_script:
            self.of_script[name].set(value)
        elif not is_of_script(name):  # The callback may no longer use that variable.
            self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        del self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._attributes, *self.of_script])

    def __len__(self) -> int:
        return len(self._attributes) + len(self.of_script)


def is_of_script(path: str) -> bool:
    """Returns whether it names a variable of the script's, or an attribute of one."""
    return path.startswith("<")
