"""Writes a checkpoint's model as a `.keras` file, once it has been seen to load again."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from types import ModuleType

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, keras_private
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs import destination
from controller.jobs.export import preprocessing
from controller.jobs.export.export_note import ExportNote
from controller.solver import steps
from controller.support import files
from controller.support.layout import Name
from controller.types import Batch, Layer, Model, Nest

_log = logging.getLogger("epicycle")

_REMEDY = "Give each layer of your own a get_config and a build, or export a SavedModel."


def export(scored: ScoredModel, directory: str, output: str | None) -> str:
    """Writes the model, and returns its path. `output` is a `.keras` file, or a folder for one."""
    parts = scored.built.parts()
    preprocessing.require_in_the_model(scored)
    target = output or os.path.join(directory, Name.EXPORT)
    if not target.endswith(".keras"):
        target = os.path.join(target, f"{scored.name}.keras")
    note = ExportNote.of(scored, directory)
    note.require_may_replace(target)
    for state in keras_compat.recurrent_states(scored.model):
        state.assign(tf.zeros_like(state))  # It was scored from a state of zeros.
    with _saved_and_loaded(scored) as (draft, _), destination.suggesting_output(output):
        note.write_into_archive(draft)
        files.make_directory(os.path.dirname(target))
        files.replace(target, files.read(draft), writer=files.unique_name())
    reader = _describe_reader(scored, parts.layers.values())
    _log.info("Exported %s to %s. Read it with %s.", scored.title, target, reader)
    return target


def copy_of(scored: ScoredModel) -> Model:
    """Returns a copy of a compiled model, with the same loss and with new metrics."""
    with _saved_and_loaded(scored) as (_, copied):
        if keras_compat.has_stock_compile(copied):
            copied.compile(**keras_private.compile_arguments(scored.model))
        return copied


@contextlib.contextmanager
def _saved_and_loaded(scored: ScoredModel) -> Iterator[tuple[str, Model]]:
    """Yields a temporary `.keras` file, and the model in it, which gives the same outputs."""
    model = scored.model
    with tempfile.TemporaryDirectory() as folder:
        draft = os.path.join(folder, "model.keras")
        try:
            model.save(draft)
            loaded = _library_of(model).models.load_model(
                draft, _own_classes(scored), compile=False, safe_mode=False
            )
        except OSError:
            raise
        except Exception as error:
            cause = str(error).strip().splitlines()[0][:300]
            raise ConfigError(
                f"Keras cannot save and load this model: {cause}\n{_REMEDY}"
            ) from error
        _require_same(model, loaded, scored.built.reader.sample)
        yield draft, loaded


def _describe_reader(scored: ScoredModel, layers: Iterable[Layer]) -> str:
    """Names the function that loads the file, and the arguments that it will need."""
    reader = f"{_library_of(scored.model).__name__}.models.load_model"
    if any(type(layer).__name__ == "Lambda" for layer in layers):
        reader += ", safe_mode=False"
    if classes := _own_classes(scored):
        reader += f", custom_objects={{...}}, for {', '.join(sorted(classes))}"
    return reader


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
    seeds = [
        (variable, variable.numpy())
        for variable in model.variables
        if tf.as_dtype(variable.dtype).is_integer
    ]
    outputs = steps.in_full_precision(steps.call_model(model, batch[0], training=False))
    has_drawn = any(not np.array_equal(seed.numpy(), before) for seed, before in seeds)
    return model.get_weights() if has_drawn else tf.nest.flatten(outputs, expand_composites=True)


def _is_close(first: Nest, second: Nest) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, atol=1e-5, equal_nan=True)
