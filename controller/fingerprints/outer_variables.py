"""Gives access to a variable that a function changes, and that lives outside that function."""

import dataclasses
import types
from typing import Any


@dataclasses.dataclass(frozen=True)
class OuterVariable:
    """A global, or a variable of an enclosing function.

    Attributes:
      home: The module's globals, or the closure's cell.
    """

    name: str
    home: dict[str, Any] | types.CellType

    def get(self) -> object:
        """Returns its value, or None for a global that has not been assigned yet."""
        if isinstance(self.home, dict):
            return self.home.get(self.name)
        return self.home.cell_contents

    def set(self, value: object) -> None:
        if isinstance(self.home, dict):
            self.home[self.name] = value
        else:
            self.home.cell_contents = value


@dataclasses.dataclass(frozen=True)
class SharedAttribute:
    """An attribute of a class or a module, which serves as a global does."""

    attribute: str
    home: type | types.ModuleType

    @property
    def name(self) -> str:
        return f"{self.attribute} of {self.home.__name__.rpartition('.')[2]}"

    def get(self) -> object:
        """Returns its value, or None if it has not been assigned yet."""
        return getattr(self.home, self.attribute, None)

    def set(self, value: object) -> None:
        setattr(self.home, self.attribute, value)


ScriptVariable = OuterVariable | SharedAttribute
