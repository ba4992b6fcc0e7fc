"""Updates a Task's Keras metrics from a step's logs, while the step is traced."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from controller.compat import keras_compat, keras_private, tf_private
from controller.errors import ConfigError
from controller.solver import weighted
from controller.types import Metric, Nest

_log = logging.getLogger("epicycle")

# Picks one head from the labels and the outputs: any key of a dict, or an index into a tuple.
HeadKey = Any


def takes_only_tensors(metric: Metric) -> bool:
    """Returns whether it is Keras's through and through. The user's own code may pick a head."""
    function = keras_private.function_wrapped_by(metric)
    if function and not getattr(function, "__module__", "").startswith(("keras.", "tf_keras.")):
        return False
    return keras_compat.is_stock(metric)


def heads_of(labels: Nest, outputs: Nest) -> dict[str, HeadKey]:
    """Returns the key of each head by its name, if the labels have a tensor for each."""
    heads = _paired_keys(labels, outputs)
    parts = [nest[key] for nest in (labels, outputs) for key in heads.values()]
    return {} if any(map(tf.nest.is_nested, parts)) else heads


def copy_for_head(metric: Metric, head: str) -> Metric:
    """Returns a new metric with the same settings, whose name begins with the head's."""
    with tf.init_scope():
        config = metric.get_config() | {"name": f"{head}_{metric.name}"}
        return type(metric).from_config(config)


def update_for_head(
    metric: Metric, key: HeadKey, labels: Nest, outputs: Nest, weights: Nest
) -> None:
    """Updates a metric with one head's labels, outputs and weights."""
    if isinstance(weights, Mapping):
        weights = weights.get(key)
    elif isinstance(weights, tuple | list):
        weights = weights[key]
    are_for_positions = weights is not None and weights.shape.rank != 1
    if not are_for_positions:  # Then they have yet to take in the head's mask.
        weights = weighted.for_metrics(weights, outputs[key])
    update(metric, labels[key], outputs[key], weights)


def update(metric: Metric, labels: Nest, outputs: Nest, weights: Nest) -> None:
    """Updates a metric, and warns if there are weights that it does not use."""
    if metric.name == "loss":
        raise ConfigError(
            "A metric named 'loss' would replace the real loss in the curves, and in choosing the "
            "best checkpoint. Give it another name."
        )
    if takes_only_tensors(metric):
        _require_tensors(metric, {"labels": labels, "outputs": outputs, "weights": weights})
    if weights is None:
        tf_private.with_autograph(metric.update_state)(labels, outputs)
        return
    # Only the metric can consume this copy, so the graph shows whether it uses the weights.
    weights = tf.nest.map_structure(tf.identity, _scaled_for(metric, weights))
    keywords = {"sample_weight": weights} if _takes_weights(metric) else {}
    tf_private.with_autograph(metric.update_state)(labels, outputs, **keywords)
    tensors = tf.nest.flatten(weights, expand_composites=True)
    if not any(tensor.consumers() for tensor in tensors):
        _log.warning(
            "The metric %r does not use the sample_weight of update_state, so padding and "
            "examples of weight 0 count in it.",
            metric.name,
        )


def _paired_keys(labels: Nest, outputs: Nest) -> dict[str, HeadKey]:
    """Returns the keys of the labels by name, if the outputs have each of them too."""
    are_dicts = isinstance(labels, Mapping) and isinstance(outputs, Mapping)
    if are_dicts and labels.keys() <= outputs.keys():
        return {str(key): key for key in labels}
    are_sequences = isinstance(labels, tuple | list) and isinstance(outputs, tuple | list)
    if are_sequences and len(labels) == len(outputs) > 1:
        return {f"output_{index}": index for index in range(len(labels))}
    return {}


def _require_tensors(metric: Metric, arguments: Mapping[str, Nest]) -> None:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            kind = f"dict of {', '.join(map(repr, value))}"
        elif len(tf.nest.flatten(value)) > 1:
            kind = "tuple"
        else:
            continue
        raise ConfigError(
            f"The metric {metric.name!r} takes tensors, but the {name} are a {kind}. For a "
            "figure for each head, give the labels and the outputs the same keys or length. "
            "Otherwise subclass it, and pick a part in update_state."
        )


def _takes_weights(metric: Metric) -> bool:
    parameters = inspect.signature(type(metric).update_state).parameters.values()
    return any(
        parameter.name == "sample_weight" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in parameters
    )


def _scaled_for(metric: Metric, weights: Nest) -> Nest:
    """Returns the weights, times the padded length if the metric is Keras 3's Mean.

    That divides by the padded length, so a longer batch would count less.
    """
    has_positions = isinstance(weights, tf.Tensor) and (weights.shape.rank or 0) > 1
    if not (has_positions and isinstance(metric, keras.metrics.Mean)):
        return weights
    return weights * tf.cast(tf.reduce_prod(tf.shape(weights)[1:]), weights.dtype)
