"""The formats that a model can be exported in. A new format is one more line of `FORMATS`."""

import dataclasses
import importlib
from types import ModuleType

from controller.support import checks


@dataclasses.dataclass(frozen=True)
class ExportFormat:
    """A way to write a model.

    Attributes:
      module: The name of a module with a function `write(scored, path)`. It may also have
        `how_to_read(scored)`, which returns a sentence for the user.
      suffix: How the name of an export ends, if it is one file. Otherwise it is a folder.
      applies_serving_signature: Whether it can hold preprocessing that is not in the model.
      outlives_bindings: Whether the export runs the model's Python code again when it is read, by
        which time the experiment's gin bindings have gone.
    """

    module: str
    suffix: str = ""
    applies_serving_signature: bool = False
    outlives_bindings: bool = False

    def writer(self) -> ModuleType:
        """Imports the module, which is left until now because that may be slow."""
        return importlib.import_module(self.module, __package__)


DEFAULT = "saved_model"
FORMATS = {
    "saved_model": ExportFormat(".saved_model", applies_serving_signature=True),
    "keras": ExportFormat(".keras_file", suffix=".keras", outlives_bindings=True),
}


def named(name: str) -> ExportFormat:
    """Returns the format that a user has asked for, or raises an error that lists them."""
    return FORMATS[checks.choice("The export's format", name, FORMATS)]
