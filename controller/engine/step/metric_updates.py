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

_log = logging.getLogger("epicycle")


def takes_only_tensors(metric: Any) -> bool:
    """Returns whether it is Keras's through and through. The user's own code may pick a head."""
    function = keras_private.function_wrapped_by(metric)
    is_users = function and not getattr(function, "__module__", "").startswith(
        ("keras.", "tf_keras.")
    )
    return keras_compat.is_stock(metric) and not is_users


def heads_of(labels: Any, outputs: Any) -> dict[str, Any]:
    """Returns the key of each head by its name, if the labels have a tensor for each."""
    if isinstance(labels, Mapping) and isinstance(outputs, Mapping):
        keys = {str(key): key for key in labels} if labels.keys() <= outputs.keys() else {}
    elif isinstance(labels, tuple | list) and isinstance(outputs, tuple | list):
        is_paired = len(labels) == len(outputs) > 1
        keys = {f"output_{place}": place for place in range(len(labels))} if is_paired else {}
    else:
        return {}
    parts = [each[key] for each in (labels, outputs) for key in keys.values()]
    return {} if any(map(tf.nest.is_nested, parts)) else keys


def copy_for_head(metric: Any, head: str) -> Any:
    with tf.init_scope():
        return type(metric).from_config(metric.get_config() | {"name": f"{head}_{metric.name}"})


def update_for_head(metric: Any, key: Any, labels: Any, outputs: Any, weights: Any) -> None:
    if isinstance(weights, Mapping):
        weights = weights.get(key)
    elif isinstance(weights, tuple | list):
        weights = weights[key]
    is_masked = weights is not None and weights.shape.rank != 1  # Or they are for positions.
    own = weights if is_masked else weighted.for_metrics(weights, outputs[key])
    update(metric, labels[key], outputs[key], own)


def update(metric: Any, labels: Any, outputs: Any, weights: Any) -> None:
    if metric.name == "loss":
        raise ConfigError(
            "A metric named 'loss' would replace the real loss in the curves, and in choosing the "
            "best checkpoint. Give it another name."
        )
    if takes_only_tensors(metric):
        _require_tensors(metric, {"labels": labels, "outputs": outputs, "weights": weights})
    extra = {}
    if weights is not None:
        weights = tf.nest.map_structure(tf.identity, _for(metric, weights))
        extra = {"sample_weight": weights} if _takes_weights(metric) else {}
    tf_private.with_autograph(metric.update_state)(labels, outputs, **extra)
    given = tf.nest.flatten(weights, expand_composites=True)
    if weights is not None and not any(each.consumers() for each in given):
        _log.warning(
            "The metric %r does not use the sample_weight of update_state, so padding and "
            "examples of weight 0 count in it.",
            metric.name,
        )


def _require_tensors(metric: Any, parts: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        if isinstance(part, Mapping) or len(tf.nest.flatten(part)) > 1:
            kind = f"dict of {', '.join(map(repr, part))}" if isinstance(part, Mapping) else "tuple"
            raise ConfigError(
                f"The metric {metric.name!r} takes tensors, but the {name} are a {kind}. For a "
                "figure for each head, give the labels and the outputs the same keys or length. "
                "Otherwise subclass it, and pick a part in update_state."
            )


def _takes_weights(metric: Any) -> bool:
    parameters = inspect.signature(type(metric).update_state).parameters.values()
    return any(each.name == "sample_weight" or each.kind is each.VAR_KEYWORD for each in parameters)


def _for(metric: Any, weights: Any) -> Any:
    """Keras 3's Mean divides by the padded length, so a longer batch would count less."""
    has_positions = isinstance(weights, tf.Tensor) and (weights.shape.rank or 0) > 1
    if not (has_positions and isinstance(metric, keras.metrics.Mean)):
        return weights
    return weights * tf.cast(tf.reduce_prod(tf.shape(weights)[1:]), weights.dtype)
