"""The default training and validation steps, and the loss reduction that they share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from controller.errors import ConfigError

if TYPE_CHECKING:
    from controller.task import Task

_UNBATCHED = "build_inputs must yield batches: call .batch(context.batch_size)."


def train_step(task: "Task", inputs: Any, model: Any, optimizer: Any) -> dict[str, Any]:
    if isinstance(optimizer, Mapping):
        raise ConfigError(
            f"{type(task).__name__} has several optimizers, so it needs a train_step of its own."
        )
    with tf.GradientTape() as tape:
        logs = forward(task, inputs, model, training=True)
    variables = model.trainable_variables
    gradients = tape.gradient(logs["loss"], variables)
    pairs = [pair for pair in zip(gradients, variables, strict=True) if pair[0] is not None]
    if not pairs:
        raise ConfigError(
            f"The loss from {type(task).__name__}.build_losses has no gradient for any of the "
            "model's trainable variables."
        )
    optimizer.apply_gradients(pairs)
    return logs


def forward(task: "Task", inputs: Any, model: Any, *, training: bool) -> dict[str, Any]:
    features, labels = split_inputs(inputs)
    outputs = model(features, training=training)
    losses = task.build_losses(labels, outputs)
    named = losses if isinstance(losses, Mapping) else {"loss": losses}
    means = {name: _mean(task, name, loss) for name, loss in named.items()}
    if not means or ("loss" in means and len(means) > 1):
        raise ConfigError(
            f"{type(task).__name__}.build_losses returned the keys {list(means)}. "
            "It needs at least one, and 'loss' is the name of their sum."
        )
    penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in model.losses]
    total = tf.add_n([*means.values(), *penalties])
    return {**means, "loss": total, "labels": labels, "outputs": outputs}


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
            return leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
    raise ConfigError(_UNBATCHED)


def require_batched(features: Any, labels: Any) -> None:
    if tf.nest.flatten(labels) and count_examples(features) != count_examples(labels):
        raise ConfigError(_UNBATCHED)


def _mean(task: "Task", name: str, loss: Any) -> tf.Tensor:
    if loss is None or tf.convert_to_tensor(loss).shape.rank == 0:
        raise ConfigError(
            f"{type(task).__name__}.build_losses must return a loss for each example, of shape "
            f"[batch, ...], but {name!r} is {'None' if loss is None else 'a scalar'}. Leave the "
            "mean to the framework: use a loss function, or reduction='none'."
        )
    return tf.reduce_mean(tf.cast(loss, tf.float32))


def _shape(leaf: Any) -> str:
    return str(getattr(leaf, "shape", leaf))
