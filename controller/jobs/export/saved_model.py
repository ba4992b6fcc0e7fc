"""Writes a checkpoint's model as a SavedModel that needs nothing but TensorFlow."""

import contextlib
import io
import keyword
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs import destination
from controller.jobs.export import export_shapes
from controller.jobs.export.export_note import ExportNote
from controller.solver import steps
from controller.support import files
from controller.support.layout import Name

_log = logging.getLogger("epicycle")


def export(scored: ScoredModel, directory: str, output: str | None) -> str:
    """Returns its path."""
    signatures = scored.built.task.serving_signature(scored.model)
    if signatures is None:
        signatures = _default_signatures(
            scored.model, scored.built.reader.spec, scored.built.reader.sample
        )
    if not isinstance(signatures, Mapping):
        signatures = {"serve": signatures}
    archive = keras_compat.export_archive(scored.model)
    # A model that only holds others, as a GAN's does, is never called and so never built.
    for part in [scored.model] if scored.model.built else scored.model.layers:
        if part.built:
            archive.track(part)
    parts = scored.built.parts()
    for layer in parts.adaptable.values():  # It may be on the Task, or never marked as built.
        if table := getattr(layer, "lookup_table", None):
            archive.track(table)
    archive.add_variable_collection("epicycle_weights", list(parts.variables.values()))
    for state in keras_compat.recurrent_states(scored.model):
        state.assign(tf.zeros_like(state))  # As it was scored.
    for name, function in signatures.items():
        if getattr(function, "input_signature", None) is None:
            raise ConfigError(
                "serving_signature must return tf.function(..., input_signature=[...]), "
                "or a dict of them."
            )
        specs = tf.nest.flatten(function.input_signature)
        if all(isinstance(spec, tf.TensorSpec) for spec in specs):
            archive.add_endpoint(name, function, function.input_signature)
        else:  # Keras 3 would refuse a ragged spec, and make a sparse one dense.
            function.get_concrete_function()
            archive.add_endpoint(name, function)

    note = ExportNote.of(scored, directory)
    if output:
        destination.require_replaceable(output)
        note.require_may_replace(output)
        output = os.path.realpath(output) if files.is_local(output) else output
    target = output or os.path.join(directory, Name.EXPORT, scored.name)
    with (
        destination.suggesting_output(output),
        destination.replacing_folder(target, os.path.dirname(output or "") or directory) as draft,
        contextlib.redirect_stdout(io.StringIO()),  # Keras lists every captured variable.
    ):
        archive.write_out(draft)
        note.write_into_folder(draft)
    _log.info("Exported %s to %s.", scored.title, target)
    return target


def _default_signatures(model: Any, batch_spec: Any, sample: Any) -> dict[str, Any]:
    if not steps.has_labels(batch_spec):
        raise ConfigError(
            "The Task's inputs are not (features, labels) pairs, so exporting it needs a method "
            "serving_signature(self, model)."
        )
    size = next((state.shape[0] for state in keras_compat.recurrent_states(model)), None)
    features = export_shapes.widest_specs(model, batch_spec[0], sample[0])
    # The first is also `serving_default`, whose inputs are known to clients by their numbers.
    specs = {"serve": _resized(features, size)}
    if isinstance(features, Mapping):
        named = _named(features, size)
        names = [spec.name for spec in tf.nest.flatten(named)]
        if len({name.lower() for name in names}) == len(names):
            specs["by_name"] = named
            _log.info("The signature 'by_name' takes %s.", ", ".join(names))
        else:
            _log.warning("There is no signature 'by_name': %s are too alike.", ", ".join(names))

    def serve(features: Any) -> Any:
        return steps.for_serving(model(features, training=False))

    return {name: tf.function(serve, input_signature=[spec]) for name, spec in specs.items()}


def _named(specs: Any, size: int | None, *keys: str) -> Any:
    """Names each input for the keys that lead to it, as far as a Python argument's name can."""
    if isinstance(specs, Mapping):
        return {key: _named(inner, size, *keys, str(key)) for key, inner in specs.items()}
    name = re.sub(r"\W", "_", "_".join(keys), flags=re.ASCII)
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name) and name != "self"
    return _resized(specs, size, name if is_usable else f"input_{name}")


def _resized(specs: Any, size: int | None, name: str | None = None) -> Any:
    def resized(spec: Any) -> Any:
        shape = [size, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.SparseTensorSpec(shape, spec.dtype)
        return tf.TensorSpec(shape, spec.dtype, name)

    return tf.nest.map_structure(resized, specs)
