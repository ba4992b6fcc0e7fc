"""The default training and validation steps, and the loss reduction that they share."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.errors import ConfigError
from controller.solver import weighted
from controller.support.messages import unstyled

_UNBATCHED = "build_inputs must yield batches: call .batch(context.batch_size)."
_UNFIT_INPUT = re.compile(
    r"(Input \S+ .*is incompatible with the layer|Invalid input shape for input"
    r"|Layer \S+ expects \d+ input|Missing data for input|The structure of `inputs`).*"
)


def train_step(task: Any, inputs: Any, model: Any, optimizer: Any) -> dict[str, Any]:
    logs, gradients = logs_and_gradients(task, inputs, model, optimizer)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return logs


def logs_and_gradients(task: Any, inputs: Any, model: Any, optimizer: Any) -> tuple[Any, Any]:
    if isinstance(optimizer, Mapping):
        raise ConfigError(
            f"{type(task).__name__} has several optimizers, so it needs a train_step of its own."
        )
    with tf.GradientTape() as tape:
        logs = forward(task, inputs, model, training=True)
        scaled = optimizer.scale_loss(logs["loss"])
    return logs, tape.gradient(scaled, model.trainable_variables)


def forward(task: Any, inputs: Any, model: Any, *, training: bool) -> dict[str, Any]:
    features, labels, weights = split_inputs(inputs)
    outputs = in_full_precision(call_model(model, features, training=training))
    labels = weighted.with_absent_labels_cleared(labels, weights)
    losses = tf_private.with_autograph(task.build_losses)(labels, outputs)
    if training:
        _refuse_broadcast(labels, outputs, getattr(losses, "losses", losses))
    losses = losses if isinstance(losses, Mapping) else {"loss": losses}
    logs = task.solver.weigh_losses(losses, weights, outputs)
    penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in model.losses]
    logs |= {"loss": tf.add_n([logs["loss"], *penalties]), "labels": labels, "outputs": outputs}
    if weights is not None or any(weighted.is_masked(*each, outputs) for each in losses.items()):
        weights = weighted.for_metrics(weights, outputs)
    return logs if weights is None else {**logs, "sample_weight": weights}


def call_model(model: Any, features: Any, *, training: bool) -> Any:
    if states := keras_compat.recurrent_states(model):
        features = _with_batch_size(features, states[0].shape[0])
    try:
        return tf_private.with_autograph(model.__call__)(features, training=training)
    except ValueError as error:
        if complaint := _UNFIT_INPUT.search(unstyled(str(error))):
            raise ConfigError(
                f"The model does not take features of shape {shapes_of(features)}.\n"
                f"Keras says: {complaint[0].strip()[:400]}\n"
                "Change build_inputs, or the model's input."
            ) from error
        raise


def _with_batch_size(features: Any, size: int) -> Any:
    """A stateful RNN would broadcast a last batch of one over all its streams."""

    def checked(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor) or not leaf.shape.rank:
            return leaf
        if leaf.shape[0] not in (None, size):
            raise ConfigError(wrong_batch_size(size, "a batch", leaf.shape[0]))
        return tf.ensure_shape(leaf, [size, *leaf.shape[1:]])

    return tf.nest.map_structure(checked, features)


def wrong_batch_size(needed: int, batch: str, size: int) -> str:
    return (
        f"The model takes batches of exactly {needed} examples, but {batch} has {size}.\n"
        f"Set Experiment.batch_size and eval_batch_size to {needed}, and leave no short last "
        f"batch: use .batch({needed}, drop_remainder=True), or a multiple of {needed} examples."
    )


@tf.autograph.experimental.do_not_convert
def _refuse_broadcast(*tensors: Any) -> None:
    if not all(isinstance(each, tf.Tensor) for each in tensors):
        return
    labels, outputs, losses = (each.shape for each in tensors)
    is_column = outputs.rank == 2 and outputs[1] == 1
    if is_column and labels.rank == 1 and losses.rank == 2 and losses[1] == labels[0] != 1:
        raise ConfigError(
            "build_losses compares every label with every output: labels of shape [batch] and "
            "outputs of [batch, 1] have broadcast to [batch, batch]. Use outputs[:, 0]. If "
            "that is meant, take the mean over the second axis."
        )


def in_full_precision(outputs: Any) -> Any:
    def widen(leaf: Any) -> Any:
        if getattr(leaf, "dtype", None) not in (tf.float16, tf.bfloat16):
            return leaf
        wide = tf.cast(leaf, tf.float32)
        keras_private.copy_mask(leaf, wide)
        return wide

    return tf.nest.map_structure(widen, outputs)


@tf.autograph.experimental.do_not_convert
def for_serving(outputs: Any) -> Any:
    """A signature's outputs cannot be nested, so {"a": {"b": x}} becomes {"a/b": x}."""
    if not isinstance(outputs, Mapping):
        return in_full_precision(outputs)
    flat = {}
    for key, value in outputs.items():
        inner = for_serving(value)
        if isinstance(inner, Mapping):
            flat.update({f"{key}/{name}": leaf for name, leaf in inner.items()})
        else:
            flat[str(key)] = inner
    return flat


def has_labels(inputs: Any) -> bool:
    return isinstance(inputs, tuple | list) and len(inputs) in (2, 3)


def split_inputs(inputs: Any) -> tuple[Any, Any, Any]:
    """Returns the features, the labels, and the weights or None."""
    if not has_labels(inputs):
        raise ConfigError(
            "build_inputs must yield (features, labels) or (features, labels, weights), unless "
            f"the Task has its own train_step and validation_step. It yields {shapes_of(inputs)}."
        )
    return inputs[0], inputs[1], inputs[2] if len(inputs) == 3 else None


def count_examples(inputs: Any) -> tf.Tensor:
    for leaf in tf.nest.flatten(inputs):
        if leaf is not None and leaf.shape.rank != 0:
            is_ragged = isinstance(leaf, tf.RaggedTensor)
            return leaf.nrows(tf.int32) if is_ragged else tf.shape(leaf)[0]
    raise ConfigError(_UNBATCHED)


def require_batched(features: Any, labels: Any) -> None:
    if tf.nest.flatten(labels) and count_examples(features) != count_examples(labels):
        raise ConfigError(_UNBATCHED)


def shapes_of(nest: Any) -> str:
    shapes = tf.nest.map_structure(lambda leaf: str(getattr(leaf, "shape", leaf)), nest)
    return str(shapes)[:400]
