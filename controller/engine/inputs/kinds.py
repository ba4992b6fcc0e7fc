"""The kinds of input that `build_inputs` may return. A new kind is one more line of `KINDS`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.compat.keras_compat import PY_DATASETS
from controller.data.source import Source
from controller.engine.inputs.base import Input
from controller.engine.inputs.pipelines import PipelineInput
from controller.engine.inputs.py_datasets import PyDatasetInput
from controller.engine.inputs.sources import SourceInput

# By the type or types of value, the Input that is made from it.
KINDS: dict[type | tuple[type, ...], Callable[[Any], Input]] = {
    Source: SourceInput,
    tf.data.Dataset: PipelineInput,
    PY_DATASETS: PyDatasetInput,
}


def as_input(value: object) -> Input | None:
    """Returns the Input for what `build_inputs` gave, or None if it is of no known kind."""
    if isinstance(value, Input):
        return value
    for types, make_input in KINDS.items():
        if isinstance(value, types):
            return make_input(value)
    return None
