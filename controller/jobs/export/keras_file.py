"""Writes a checkpoint's model as a `.keras` file, once it has been seen to load again."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import keras_compat, keras_private
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs import destination
from controller.jobs.export.export_note import ExportNote
from controller.solver import steps
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")

_REMEDY = "Give each layer of your own a get_config and a build, or export a SavedModel."


def export(scored: ScoredModel, directory: str, output: str | None) -> str:
    """Returns its path. `output` is a `.keras` file, or a folder for one."""
    model, layers = scored.model, scored.built.parts().layers
    if outside := [path for path in scored.built.parts().adaptable if path.startswith("task/")]:
        _log.warning("%s is not in the model, so the file does not hold it.", outside[0])
    target = output or os.path.join(directory, Name.EXPORT)
    if not target.endswith(".keras"):
        target = os.path.join(target, f"{scored.name}.keras")
    note = ExportNote.of(scored, directory)
    note.require_may_replace(target)
    for state in keras_compat.recurrent_states(model):
        state.assign(tf.zeros_like(state))  # As it was scored.
    with _saved_and_loaded(scored) as (draft, _), destination.suggesting_output(output):
        note.write_into_archive(draft)
        files.make_directory(os.path.dirname(target))
        files.replace(target, files.read(draft), writer=files.unique_name())
    classes = _own_classes(scored)
    needs = [", safe_mode=False"] * any(type(each).__name__ == "Lambda" for each in layers.values())
    needs += [f", custom_objects={{...}}, for {', '.join(sorted(classes))}"] * bool(classes)
    reader = f"{_library_of(model).__name__}.models.load_model"
    _log.info("Exported %s to %s. Read it with %s.", scored.title, target, reader + "".join(needs))
    return target


def copy_of(scored: ScoredModel) -> Any:
    """Returns a copy of a compiled model, with the same loss and with new metrics."""
    with _saved_and_loaded(scored) as (_, copied):
        if keras_compat.has_stock_compile(copied):
            copied.compile(**keras_private.compile_arguments(scored.model))
        return copied


@contextlib.contextmanager
def _saved_and_loaded(scored: ScoredModel) -> Iterator[tuple[str, Any]]:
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


def _library_of(model: Any) -> Any:
    return keras if keras_compat.is_keras3(model) else tf_keras


def _own_classes(scored: ScoredModel) -> dict[str, type]:
    layers = scored.built.parts().layers.values()
    own = {type(each) for each in layers if not keras_compat.is_stock(each)}
    return {_library_of(scored.model).saving.get_registered_name(each): each for each in own}


def _require_same(model: Any, loaded: Any, batch: Any) -> None:
    def outputs(each: Any) -> list[Any]:
        if not (each.built and steps.has_labels(batch)):
            return each.get_weights()
        seeds = [(v, v.numpy()) for v in each.variables if tf.as_dtype(v.dtype).is_integer]
        result = steps.in_full_precision(steps.call_model(each, batch[0], training=False))
        has_drawn = any(not np.array_equal(seed.numpy(), before) for seed, before in seeds)
        return each.get_weights() if has_drawn else tf.nest.flatten(result, expand_composites=True)

    ours, theirs = outputs(model), outputs(loaded)
    is_same = len(ours) == len(theirs) and all(map(_is_close, ours, theirs))
    if not is_same:
        raise ConfigError(f"Saved and loaded again, the model gives other outputs.\n{_REMEDY}")


def _is_close(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, atol=1e-5, equal_nan=True)
