"""Writes a checkpoint's model as a SavedModel that needs nothing but TensorFlow."""

import contextlib
import io
import logging
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller import files
from controller.checkpoints import selection
from controller.errors import ConfigError
from controller.experiment import Experiment
from controller.runners import keras_compat, steps

_log = logging.getLogger("epicycle")


def export(experiment: Experiment, directory: str, wanted: str | None) -> None:
    scorer = experiment.build_scorer(evaluate=False)
    checkpoint = selection.select(directory, wanted, experiment.objective)
    scorer.load(checkpoint)
    signatures = experiment.task.serving_signature(scorer.model)
    if signatures is None:
        signatures = _default_signature(scorer.model, experiment.sample_pass.spec)
    if not isinstance(signatures, Mapping):
        signatures = {"serve": signatures}
    archive = keras_compat.export_archive(scorer.model)
    # A model that only holds others, as a GAN's does, is never called and so never built.
    for part in [scorer.model] if scorer.model.built else scorer.model.layers:
        if part.built:
            archive.track(part)
    archive.add_variable_collection("epicycle_weights", list(scorer.weights.values()))
    for name, function in signatures.items():
        if getattr(function, "input_signature", None) is None:
            raise ConfigError(
                "serving_signature must return tf.function(..., input_signature=[...]), "
                "or a dict of them."
            )
        archive.add_endpoint(name, function, function.input_signature)

    target = os.path.join(directory, "export", str(checkpoint.step))
    # A model server that watches export/ must never see half a model.
    draft = os.path.join(directory, ".export.draft") if files.is_local(target) else target
    files.remove(draft)
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every captured variable.
        archive.write_out(draft)
    if draft != target:
        files.make_directory(os.path.dirname(target))
        files.remove(target)
        files.rename(draft, target)
    _log.info("Exported ckpt-%d to %s.", checkpoint.step, target)


def _default_signature(model: Any, batch_spec: Any) -> Any:
    if not isinstance(batch_spec, tuple) or len(batch_spec) != 2:
        raise ConfigError(
            "The Task's inputs are not (features, labels) pairs, so exporting it needs a method "
            "serving_signature(self, model)."
        )
    any_batch_size = tf.nest.map_structure(
        lambda spec: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype), batch_spec[0]
    )
    return tf.function(
        lambda features: steps.for_serving(model(features, training=False)),
        input_signature=[any_batch_size],
    )
