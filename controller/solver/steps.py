"""The default training and validation steps, and how they take a batch apart."""

import re
from collections.abc import Mapping
from typing import Protocol

import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.errors import ConfigError
from controller.solver import weighted
from controller.solver.gradients import Gradient
from controller.solver.losses import TaskLoss
from controller.solver.solver import Solver
from controller.support.messages import unstyled
from controller.types import Batch, Model, Nest, Optimizer

_UNBATCHED = "build_inputs must yield batches: call .batch(context.batch_size)."
# What either Keras says of features that do not fit the model.
_UNFIT_INPUT = re.compile(
    r"(Input \S+ .*is incompatible with the layer|Invalid input shape for input"
    r"|Layer \S+ expects \d+ input|Missing data for input|The structure of `inputs`).*"
)


class TaskWithLosses(Protocol):
    """What the default steps need of a `Task`."""

    solver: Solver

    def build_losses(self, labels: Nest, outputs: Nest) -> TaskLoss | Mapping[str, TaskLoss]: ...


def train_step(
    task: TaskWithLosses, inputs: Batch, model: Model, optimizer: Optimizer
) -> dict[str, Nest]:
    """Updates the model on one batch, and returns the logs."""
    logs, gradients = logs_and_gradients(task, inputs, model, optimizer)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return logs


def logs_and_gradients(
    task: TaskWithLosses, inputs: Batch, model: Model, optimizer: Optimizer
) -> tuple[dict[str, Nest], list[Gradient | None]]:
    """Returns one batch's logs, and the scaled loss's gradient for each trainable variable."""
    if isinstance(optimizer, Mapping):
        raise ConfigError(
            f"{type(task).__name__} has several optimizers, so it needs a train_step of its own."
        )
    with tf.GradientTape() as tape:
        logs = forward(task, inputs, model, training=True)
        scaled_loss = optimizer.scale_loss(logs["loss"])
    return logs, tape.gradient(scaled_loss, model.trainable_variables)


def forward(
    task: TaskWithLosses, inputs: Batch, model: Model, *, training: bool
) -> dict[str, Nest]:
    """Runs the model on one batch, and returns logs of its losses and of what the metrics need."""
    features, labels, weights = split_inputs(inputs)
    outputs = in_full_precision(call_model(model, features, training=training))
    labels = weighted.with_absent_labels_cleared(labels, weights)
    losses = tf_private.with_autograph(task.build_losses)(labels, outputs)
    if training:
        _refuse_broadcast(labels, outputs, getattr(losses, "losses", losses))
    if not isinstance(losses, Mapping):
        losses = {"loss": losses}

    logs = task.solver.weigh_losses(losses, weights, outputs)
    penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in model.losses]
    logs["loss"] = tf.add_n([logs["loss"], *penalties])
    logs["labels"] = labels
    logs["outputs"] = outputs
    if weights is not None or _is_any_masked(losses, outputs):
        weights = weighted.for_metrics(weights, outputs)
    if weights is not None:
        logs["sample_weight"] = weights
    return logs


def _is_any_masked(losses: Mapping[str, TaskLoss], outputs: Nest) -> bool:
    return any(weighted.is_masked(key, loss, outputs) for key, loss in losses.items())


def call_model(model: Model, features: Nest, *, training: bool) -> Nest:
    """Returns the model's outputs. If the features do not fit the model, the error says so."""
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


def _with_batch_size(features: Nest, size: int) -> Nest:
    """Checks the batch size, since a stateful RNN broadcasts a batch of one over its streams."""

    def checked(leaf: Nest) -> Nest:
        if not isinstance(leaf, tf.Tensor) or not leaf.shape.rank:
            return leaf
        if leaf.shape[0] not in (None, size):
            raise ConfigError(wrong_batch_size(size, "a batch", leaf.shape[0]))
        return tf.ensure_shape(leaf, [size, *leaf.shape[1:]])

    return tf.nest.map_structure(checked, features)


def wrong_batch_size(needed: int, batch: str, size: int) -> str:
    """Returns the message for a model of a fixed batch size. `batch` names the one that differs."""
    return (
        f"The model takes batches of exactly {needed} examples, but {batch} has {size}.\n"
        f"Set Experiment.batch_size and eval_batch_size to {needed}, and leave no short last "
        f"batch: use .batch({needed}, drop_remainder=True), or a multiple of {needed} examples."
    )


@tf.autograph.experimental.do_not_convert
def _refuse_broadcast(labels: Nest, outputs: Nest, losses: Nest) -> None:
    if not all(isinstance(value, tf.Tensor) for value in (labels, outputs, losses)):
        return
    is_column = outputs.shape.rank == 2 and outputs.shape[1] == 1
    if not (is_column and labels.shape.rank == 1 and losses.shape.rank == 2):
        return
    batch_size = labels.shape[0]
    if losses.shape[1] == batch_size and batch_size != 1:
        raise ConfigError(
            "build_losses compares every label with every output: labels of shape [batch] and "
            "outputs of [batch, 1] have broadcast to [batch, batch]. Use outputs[:, 0]. If "
            "that is meant, take the mean over the second axis."
        )


def in_full_precision(outputs: Nest) -> Nest:
    """Casts 16-bit outputs to float32, and keeps their masks."""

    def widen(leaf: Nest) -> Nest:
        if getattr(leaf, "dtype", None) not in (tf.float16, tf.bfloat16):
            return leaf
        wide = tf.cast(leaf, tf.float32)
        keras_private.copy_mask(leaf, wide)
        return wide

    return tf.nest.map_structure(widen, outputs)


@tf.autograph.experimental.do_not_convert
def for_serving(outputs: Nest) -> Nest:
    """Returns the outputs in full precision, and with nested dicts flattened.

    A signature's outputs cannot be nested, so {"a": {"b": x}} becomes {"a/b": x}.
    """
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


def has_labels(inputs: Batch) -> bool:
    """Returns whether a batch is (features, labels) or (features, labels, weights)."""
    return isinstance(inputs, tuple | list) and len(inputs) in (2, 3)


def split_inputs(inputs: Batch) -> tuple[Nest, Nest, Nest]:
    """Returns the features, the labels, and the weights or None."""
    if not has_labels(inputs):
        raise ConfigError(
            "build_inputs must yield (features, labels) or (features, labels, weights), unless "
            f"the Task has its own train_step and validation_step. It yields {shapes_of(inputs)}."
        )
    weights = inputs[2] if len(inputs) == 3 else None
    return inputs[0], inputs[1], weights


def count_examples(inputs: Batch) -> tf.Tensor:
    """Returns the size of a batch, which is that of its first tensor that is not a scalar."""
    for leaf in tf.nest.flatten(inputs):
        if leaf is not None and leaf.shape.rank != 0:
            is_ragged = isinstance(leaf, tf.RaggedTensor)
            return leaf.nrows(tf.int32) if is_ragged else tf.shape(leaf)[0]
    raise ConfigError(_UNBATCHED)


def require_batched(features: Nest, labels: Nest) -> None:
    """Refuses features and labels that differ in their number of examples."""
    if tf.nest.flatten(labels) and count_examples(features) != count_examples(labels):
        raise ConfigError(_UNBATCHED)


def shapes_of(nest: Nest) -> str:
    """Describes the shapes in a nest, for a message."""
    shapes = tf.nest.map_structure(lambda leaf: str(getattr(leaf, "shape", leaf)), nest)
    return str(shapes)[:400]
