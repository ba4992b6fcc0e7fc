"""The default training and validation steps, and the loss reduction that they share."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from controller.compat import tf_private
from controller.errors import ConfigError

if TYPE_CHECKING:
    from controller.task import Task

_log = logging.getLogger("epicycle")

_UNBATCHED = "build_inputs must yield batches: call .batch(context.batch_size)."


def train_step(task: "Task", inputs: Any, model: Any, optimizer: Any) -> dict[str, Any]:
    if isinstance(optimizer, Mapping):
        raise ConfigError(
            f"{type(task).__name__} has several optimizers, so it needs a train_step of its own."
        )
    with tf.GradientTape() as tape:
        logs = forward(task, inputs, model, training=True)
        scaled = optimizer.scale_loss(logs["loss"])
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(scaled, variables), variables, strict=True))
    return logs


def forward(task: "Task", inputs: Any, model: Any, *, training: bool) -> dict[str, Any]:
    features, labels = split_inputs(inputs)
    outputs = in_full_precision(
        tf_private.with_autograph(model.__call__)(features, training=training)
    )
    losses = tf_private.with_autograph(task.build_losses)(labels, outputs)
    if training:
        _warn_of_broadcast(labels, outputs, losses)
    logs = task.solver.weigh_losses(losses if isinstance(losses, Mapping) else {"loss": losses})
    penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in model.losses]
    total = tf.add_n([logs["loss"], *penalties])
    return {**logs, "loss": total, "labels": labels, "outputs": outputs}


@tf.autograph.experimental.do_not_convert
def _warn_of_broadcast(*tensors: Any) -> None:
    if not all(isinstance(each, tf.Tensor) for each in tensors):
        return
    labels, outputs, losses = (each.shape for each in tensors)
    is_column = outputs.rank == 2 and outputs[1] == 1
    if is_column and labels.rank == 1 and losses.rank == 2 and losses[1] == labels[0] != 1:
        _log.warning(
            "build_losses compares every label with every output: labels of shape [batch] and "
            "outputs of [batch, 1] have broadcast to [batch, batch]. Use outputs[:, 0]."
        )


def in_full_precision(outputs: Any) -> Any:
    def widen(leaf: Any) -> Any:
        is_half = getattr(leaf, "dtype", None) in (tf.float16, tf.bfloat16)
        return tf.cast(leaf, tf.float32) if is_half else leaf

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


def split_inputs(inputs: Any) -> tuple[Any, Any]:
    if not isinstance(inputs, tuple | list) or len(inputs) != 2:
        raise ConfigError(
            "build_inputs must yield (features, labels) pairs, unless the Task has its own "
            f"train_step and validation_step. It yields {tf.nest.map_structure(_shape, inputs)}."
        )
    return inputs[0], inputs[1]


def count_examples(inputs: Any) -> tf.Tensor:
    for leaf in tf.nest.flatten(inputs):
        if leaf is not None and leaf.shape.rank != 0:
            is_ragged = isinstance(leaf, tf.RaggedTensor)
            return leaf.nrows(tf.int32) if is_ragged else tf.shape(leaf)[0]
    raise ConfigError(_UNBATCHED)


def require_batched(features: Any, labels: Any) -> None:
    if tf.nest.flatten(labels) and count_examples(features) != count_examples(labels):
        raise ConfigError(_UNBATCHED)


def _shape(leaf: Any) -> str:
    return str(getattr(leaf, "shape", leaf))
