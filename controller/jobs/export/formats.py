"""The formats that a model can be exported in. A new format is one more line of `FORMATS`."""

import dataclasses
import importlib
from types import ModuleType

from controller.support import checks


@dataclasses.dataclass(frozen=True)
class ExportFormat:
    """A way to write a model.

    Attributes:
      module: The name of a module with a function `write(scored, path)`, which writes the
        export, loads it again and returns it as a `Runtime`. It may also have `write_instead`,
        which is tried if that export fails its proof.
      suffix: How the name of an export ends, if it is one file. Otherwise it is a folder.
      tag: What follows the step in that name, if the suffix does not tell the format.
      is_converted: Whether another library than TensorFlow runs it.
      applies_serving_signature: Whether it can hold preprocessing that is not in the model.
      outlives_bindings: Whether the export runs the model's Python code again when it is read, by
        which time the experiment's gin bindings have gone.
    """

    module: str
    suffix: str = ""
    tag: str = ""
    is_converted: bool = False
    applies_serving_signature: bool = False
    outlives_bindings: bool = False

    def writer(self) -> ModuleType:
        """Imports the module, which is left until now because that may be slow."""
        return importlib.import_module(self.module, __package__)


DEFAULT = "saved_model"
FORMATS = {
    "saved_model": ExportFormat(".saved_model", applies_serving_signature=True),
    "keras": ExportFormat(".keras_file", suffix=".keras", outlives_bindings=True),
    "litert": ExportFormat(".converters.litert", suffix=".tflite", is_converted=True),
    "litert_int8": ExportFormat(
        ".converters.litert_int8", suffix=".tflite", tag="-int8", is_converted=True
    ),
    "onnx": ExportFormat(".converters.onnx_file", suffix=".onnx", is_converted=True),
    "trained_weights": ExportFormat(".trained_weights", suffix=".npz", tag="-trained"),
}


def named(name: str) -> ExportFormat:
    """Returns the format that a user has asked for, or raises an error that lists them."""
    return FORMATS[checks.choice("The export's format", name, FORMATS)]
