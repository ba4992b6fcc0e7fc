"""Writes a checkpoint's model as a SavedModel that needs nothing but TensorFlow."""

import contextlib
import functools
import io
import keyword
import logging
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf

from controller.compat import graphs, keras_compat, overrides_private
from controller.engine.inputs.dataset_position import PYTHON_OPS
from controller.engine.model.loader import ScoredModel
from controller.errors import ConfigError
from controller.jobs.export import (
    export_shapes,
    op_origins,
    preprocessing,
    runtime,
    signature_checks,
)
from controller.jobs.export.model_call import ModelCall, NotCallable
from controller.jobs.export.runtime import Runtime
from controller.solver import steps
from controller.support.messages import describe_failure
from controller.task import Task
from controller.types import Model, Nest

if TYPE_CHECKING:
    import keras
    import tf_keras

    _Archive: TypeAlias = keras.export.ExportArchive | tf_keras.export.ExportArchive

_log = logging.getLogger("epicycle")

MODEL_CALL = "model_call"

Signatures = Mapping[str, tf.types.experimental.PolymorphicFunction]


def write(scored: ScoredModel, path: str) -> Runtime:
    """Writes the model, with its signatures, into the folder at `path`."""
    own = _own_signatures(scored)
    signatures = _with_model_call(own, scored) if own else signatures_of_call(scored)
    archive = keras_compat.export_archive(scored.model)
    _track_state(archive, scored)
    _add_endpoints(archive, signatures)
    _refuse_python(signatures, scored)
    # This comes last, since making the signatures may have run a tokenizer on examples.
    overrides_private.forget_seen_words(scored.built.parts().layers.values())
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every captured variable.
        archive.write_out(path)

    loaded = tf.saved_model.load(path)
    for name, function in (own or {}).items():
        signature_checks.require_same(name, function, getattr(loaded, name), scored)
    return _as_runtime(loaded, signatures, name_of_call=MODEL_CALL if own else "serve")


def _own_signatures(scored: ScoredModel) -> Signatures | None:
    """Returns by name the signatures that do more than call the model, if the Task has any."""
    signatures = scored.built.task.serving_signature(scored.model)
    if signatures is None:
        preprocessing.check_layers_left_out(scored)
        return default_signatures(scored.built.task, scored)
    return signatures if isinstance(signatures, Mapping) else {"serve": signatures}


def _with_model_call(own: Signatures, scored: ScoredModel) -> Signatures:
    """Adds a signature that only calls the model, if it can. The export is scored by that one."""
    if MODEL_CALL in own:
        raise ConfigError(f"The name {MODEL_CALL!r} is taken. Give that signature another.")
    try:
        model_call = ModelCall(scored.built)
    except NotCallable:
        return own

    def call(features: Nest) -> Nest:
        return _as_signature_outputs(model_call.serve(features))

    spec = export_shapes.resized(model_call.spec, model_call.fixed_batch_size)
    function = tf.function(call, [spec], autograph=False)
    # The Task may have its own signatures just because the model's call cannot be saved.
    try:
        graph = function.get_concrete_function()
    except Exception as error:  # An eager model's code can raise anything when it is traced.
        _log.info("The model's own call cannot be traced. %s", describe_failure(error))
        return own
    return own if graphs.ops_in(graph) & PYTHON_OPS else {**own, MODEL_CALL: function}


def _as_signature_outputs(outputs: Nest) -> Nest:
    """Returns the outputs as a signature must: one tensor, or a flat dict or sequence of them."""
    if isinstance(outputs, Mapping):
        outputs = {key: value for key, value in outputs.items() if value is not None}
        items = list(outputs.values())
    elif isinstance(outputs, list | tuple):
        items = list(outputs)
    else:
        return outputs
    is_flat = not any(item is None or tf.nest.is_nested(item) for item in items)
    return outputs if is_flat else runtime.leaves_of(outputs)


def _refuse_python(signatures: Signatures, scored: ScoredModel) -> None:
    """Refuses an op that calls Python. It would pass every check here, and fail anywhere else."""
    for function in signatures.values():
        graph = function.get_concrete_function()
        if ops := graphs.ops_in(graph) & PYTHON_OPS:
            op = op_origins.describe(ops, graph, scored)
            raise ConfigError(
                f"A SavedModel cannot hold the Python that {op} calls. Write it with TensorFlow's "
                "ops, or export with --export_format=keras."
            )


def _as_runtime(loaded: object, signatures: Signatures, name_of_call: str) -> Runtime:
    """Describes a loaded export, by the inputs and outputs of its first signature."""

    def call(features: Nest) -> list[Nest]:
        return runtime.leaves_of(getattr(loaded, name_of_call)(features))

    name, first = next(iter(signatures.items()))
    arguments = first.input_signature
    outputs = first.get_concrete_function().structured_outputs
    return Runtime(
        name=f"TensorFlow {tf.__version__}",
        call=call if name_of_call in signatures else None,
        inputs=runtime.describe(arguments[0] if len(arguments) == 1 else arguments, "features"),
        outputs=runtime.describe(outputs, "outputs"),
        advice=f"Read it with tf.saved_model.load, and call its {name}.",
    )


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


def _add_endpoints(archive: "_Archive", signatures: Signatures) -> None:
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


@functools.singledispatch
def default_signatures(task: Task, scored: ScoredModel) -> Signatures | None:
    """Returns the signatures that a kind of Task has registered. None only calls the model."""
    return None


def signatures_of_call(scored: ScoredModel) -> Signatures:
    """Returns signatures that call the model, on the features that the Task's inputs yield."""
    model = scored.model
    reader = scored.built.reader
    if not steps.has_labels(reader.spec):
        raise ConfigError(
            "The Task's inputs are not (features, labels) pairs, so exporting it needs a method "
            "serving_signature(self, model)."
        )
    specs = export_shapes.as_declared(model, reader.spec[0])
    return signatures_of(functools.partial(model, training=False), model, specs, reader.sample[0])


def signatures_of(
    function: Callable[[Nest], Nest], model: Model, specs: Nest, sample: Nest
) -> Signatures:
    """Returns "serve", which calls `function`, and for a dict of features "by_name" too.

    Args:
      function: Returns the outputs of `model` for a batch of features.
      specs, sample: The specs of such a batch, and one that fits them.
    """
    batch_size = export_shapes.batch_size_of(model)
    features = export_shapes.widest_specs(function, model, specs, sample)
    # The first is also `serving_default`, whose inputs are known to clients by their numbers.
    by_signature = {"serve": export_shapes.resized(features, batch_size)}
    if isinstance(features, Mapping):
        named = _named(features, batch_size)
        names = [spec.name for spec in tf.nest.flatten(named)]
        if len({name.lower() for name in names}) == len(names):
            by_signature["by_name"] = named
            _log.info("The signature 'by_name' takes %s.", ", ".join(names))
        else:
            _log.warning("There is no signature 'by_name': %s are too alike.", ", ".join(names))

    def serve(features: Nest) -> Nest:
        return _as_signature_outputs(steps.for_serving(function(features)))

    return {name: tf.function(serve, input_signature=[spec]) for name, spec in by_signature.items()}


def _named(specs: Nest, batch_size: int | None, *keys: str) -> Nest:
    """Names each input for the keys that lead to it, as far as a Python argument's name can."""
    if isinstance(specs, Mapping):
        return {key: _named(inner, batch_size, *keys, str(key)) for key, inner in specs.items()}
    name = re.sub(r"\W", "_", "_".join(keys), flags=re.ASCII)
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name) and name != "self"
    return export_shapes.resized(specs, batch_size, name if is_usable else f"input_{name}")
