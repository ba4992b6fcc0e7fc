"""The formats that a model can be exported in. A new format is one more line of `FORMATS`."""

import dataclasses
import importlib
from typing import TYPE_CHECKING

from controller.support import checks

if TYPE_CHECKING:
    from controller.engine.model.loader import ScoredModel


@dataclasses.dataclass(frozen=True)
class ExportFormat:
    """A way to write a model. Its module is imported only when it is used, as that may be slow.

    Attributes:
      module: A module of this package, with a function like `ExportFormat.export`.
      is_one_file: Whether `--output` may name a file, and not only a folder.
      outlives_bindings: Whether the export runs the model's Python code again when it is read, by
        which time the experiment's gin bindings have gone.
    """

    module: str
    is_one_file: bool = False
    outlives_bindings: bool = False

    def export(self, scored: "ScoredModel", directory: str, output: str | None) -> str:
        """Writes the model to `output`, or else into the run's `directory`. Returns its path."""
        module = importlib.import_module(f".{self.module}", __package__)
        return module.export(scored, directory, output)


DEFAULT = "saved_model"
FORMATS = {
    "saved_model": ExportFormat("saved_model"),
    "keras": ExportFormat("keras_file", is_one_file=True, outlives_bindings=True),
}


def named(name: str) -> ExportFormat:
    """Returns the format that a user has asked for, or raises an error that lists them."""
    return FORMATS[checks.choice("The export's format", name, FORMATS)]
