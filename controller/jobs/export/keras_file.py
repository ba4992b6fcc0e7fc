"""Writes a checkpoint's model as a `.keras` file, once it has been seen to load again."""

import os
import tempfile
from types import ModuleType

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, keras_private
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export.model_call import ModelCall, NotCallable
from controller.jobs.export.runtime import Runtime
from controller.solver import steps
from controller.types import Batch, Model, Nest

_REMEDY = "Give each layer of your own a get_config and a build, or export a SavedModel."


def write(scored: ScoredModel, path: str) -> Runtime:
    """Saves the model, and refuses it unless it loads again and gives the same outputs."""
    loaded = _save_and_load(scored, path)
    library = _library_of(loaded)
    try:
        call = ModelCall(scored.built, loaded)
    except NotCallable:  # Then its weights have been compared.
        call = None
    name = f"{library.__name__} {library.__version__}"
    return Runtime(name=name, call=call, advice=_how_to_read(scored))


def _how_to_read(scored: ScoredModel) -> str:
    """Names the function that loads the file, and the arguments that it will need."""
    reader = f"{_library_of(scored.model).__name__}.models.load_model"
    layers = scored.built.parts().layers.values()
    if any(type(layer).__name__ == "Lambda" for layer in layers):
        reader += ", safe_mode=False"
    if classes := _own_classes(scored):
        reader += f", custom_objects={{...}}, for {', '.join(sorted(classes))}"
    return f"Read it with {reader}."


def copy_of(scored: ScoredModel) -> Model:
    """Returns a copy of a compiled model, with the same loss and with new metrics."""
    with tempfile.TemporaryDirectory() as folder:
        copied = _save_and_load(scored, os.path.join(folder, "model.keras"))
    if keras_compat.has_stock_compile(copied):
        copied.compile(**keras_private.compile_arguments(scored.model))
    return copied


def _save_and_load(scored: ScoredModel, path: str) -> Model:
    """Saves the model, and returns the one in the file, which is seen to give the same outputs."""
    model = scored.model
    try:
        model.save(path)
        loaded = _library_of(model).models.load_model(
            path, _own_classes(scored), compile=False, safe_mode=False
        )
    except OSError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines()[0][:300]
        raise ConfigError(f"Keras cannot save and load this model: {cause}\n{_REMEDY}") from error
    _require_same(model, loaded, scored.built.reader.sample)
    return loaded


def _library_of(model: Model) -> ModuleType:
    return keras if keras_compat.is_keras3(model) else tf_keras


def _own_classes(scored: ScoredModel) -> dict[str, type]:
    """Returns the classes of the user's own layers, by the names that Keras saves them under."""
    layers = scored.built.parts().layers.values()
    classes = {type(layer) for layer in layers if not keras_compat.is_stock(layer)}
    saving = _library_of(scored.model).saving
    return {saving.get_registered_name(cls): cls for cls in classes}


def _require_same(model: Model, loaded: Model, batch: Batch) -> None:
    ours = _values_to_compare(model, batch)
    theirs = _values_to_compare(loaded, batch)
    is_same = len(ours) == len(theirs) and all(map(_is_close, ours, theirs))
    if not is_same:
        raise ConfigError(f"Saved and loaded again, the model gives other outputs.\n{_REMEDY}")


def _values_to_compare(model: Model, batch: Batch) -> list[Nest]:
    """Returns the model's outputs, or its weights if it cannot be called or its call is random."""
    if not (model.built and steps.has_labels(batch)):
        return model.get_weights()

    def outputs() -> list[Nest]:
        with keras_compat.variables_restored(keras_compat.recurrent_states(model)):
            found = steps.call_model(model, batch[0], training=False)
        return tf.nest.flatten(steps.in_full_precision(found), expand_composites=True)

    first = outputs()
    is_random = not all(map(_is_close, first, outputs()))
    return model.get_weights() if is_random else first


def _is_close(first: Nest, second: Nest) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, atol=1e-5, equal_nan=True)
