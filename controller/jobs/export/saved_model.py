"""Writes a checkpoint's model as a SavedModel that needs nothing but TensorFlow."""

import contextlib
import io
import keyword
import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf

from controller.compat import keras_compat
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export import export_shapes, preprocessing
from controller.solver import steps
from controller.types import Batch, BatchSpec, Model, Nest

if TYPE_CHECKING:
    import keras
    import tf_keras

    _Archive: TypeAlias = keras.export.ExportArchive | tf_keras.export.ExportArchive

_log = logging.getLogger("epicycle")

_Signatures = Mapping[str, tf.types.experimental.PolymorphicFunction]


def write(scored: ScoredModel, path: str) -> None:
    """Writes the model, with its signatures, into the folder at `path`."""
    signatures = _signatures(scored)
    archive = keras_compat.export_archive(scored.model)
    _track_state(archive, scored)
    _add_endpoints(archive, signatures)
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every captured variable.
        archive.write_out(path)


def _signatures(scored: ScoredModel) -> _Signatures:
    """Returns the Task's own serving signatures, or else the default ones, by name."""
    signatures = scored.built.task.serving_signature(scored.model)
    if signatures is None:
        preprocessing.check_layers_left_out(scored)
        reader = scored.built.reader
        return _default_signatures(scored.model, reader.spec, reader.sample)
    return signatures if isinstance(signatures, Mapping) else {"serve": signatures}


def _track_state(archive: "_Archive", scored: ScoredModel) -> None:
    """Has the archive save every variable and lookup table of the model and the Task."""
    # A model that only holds others, as a GAN's does, is never called and so never built.
    roots = [scored.model] if scored.model.built else scored.model.layers
    for root in roots:
        if root.built:
            archive.track(root)
    parts = scored.built.parts()
    for layer in parts.adaptable.values():  # It may be on the Task, or never marked as built.
        if table := getattr(layer, "lookup_table", None):
            archive.track(table)
    archive.add_variable_collection("epicycle_weights", list(parts.variables.values()))


def _add_endpoints(archive: "_Archive", signatures: _Signatures) -> None:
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


def _default_signatures(model: Model, batch_spec: BatchSpec, sample: Batch) -> _Signatures:
    """Returns "serve", which calls the model, and for a dict of features "by_name" too."""
    if not steps.has_labels(batch_spec):
        raise ConfigError(
            "The Task's inputs are not (features, labels) pairs, so exporting it needs a method "
            "serving_signature(self, model)."
        )
    # The batch size is left open, unless the model keeps a state for each example of a batch.
    batch_size = next((state.shape[0] for state in keras_compat.recurrent_states(model)), None)
    features = export_shapes.widest_specs(model, batch_spec[0], sample[0])
    # The first is also `serving_default`, whose inputs are known to clients by their numbers.
    specs = {"serve": _resized(features, batch_size)}
    if isinstance(features, Mapping):
        named = _named(features, batch_size)
        names = [spec.name for spec in tf.nest.flatten(named)]
        if len({name.lower() for name in names}) == len(names):
            specs["by_name"] = named
            _log.info("The signature 'by_name' takes %s.", ", ".join(names))
        else:
            _log.warning("There is no signature 'by_name': %s are too alike.", ", ".join(names))

    def serve(features: Nest) -> Nest:
        return steps.for_serving(model(features, training=False))

    return {name: tf.function(serve, input_signature=[spec]) for name, spec in specs.items()}


def _named(specs: Nest, batch_size: int | None, *keys: str) -> Nest:
    """Names each input for the keys that lead to it, as far as a Python argument's name can."""
    if isinstance(specs, Mapping):
        return {key: _named(inner, batch_size, *keys, str(key)) for key, inner in specs.items()}
    name = re.sub(r"\W", "_", "_".join(keys), flags=re.ASCII)
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name) and name != "self"
    return _resized(specs, batch_size, name if is_usable else f"input_{name}")


def _resized(specs: Nest, batch_size: int | None, name: str | None = None) -> Nest:
    """Returns `specs` for a batch of `batch_size` examples. The dense ones get the `name`."""

    def resized(spec: tf.TypeSpec) -> tf.TypeSpec:
        shape = [batch_size, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.SparseTensorSpec(shape, spec.dtype)
        return tf.TensorSpec(shape, spec.dtype, name)

    return tf.nest.map_structure(resized, specs)
