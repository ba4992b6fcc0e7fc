"""Updates a Task's Keras metrics from a step's logs, while the step is traced."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from controller.compat import keras_compat, tf_private
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")


def update(metric: Any, labels: Any, outputs: Any, weights: Any) -> None:
    parts = {"labels": labels, "outputs": outputs, "weights": weights}
    nested = [name for name, part in parts.items() if len(tf.nest.flatten(part)) > 1]
    nested = [name for name, part in parts.items() if isinstance(part, Mapping)] or nested
    is_unsuited = bool(nested) and keras_compat.is_stock(metric)
    extra = {}
    if weights is not None:
        weights = tf.nest.map_structure(tf.identity, _for(metric, weights))
        extra = {"sample_weight": weights} if _takes_weights(metric) else {}
    try:
        tf_private.with_autograph(metric.update_state)(labels, outputs, **extra)
    except (TypeError, ValueError, AttributeError) as error:
        if not is_unsuited:
            raise
        part = parts[nested[0]]
        kind = f"dict of {', '.join(map(repr, part))}" if isinstance(part, Mapping) else "tuple"
        raise ConfigError(
            f"The metric {metric.name!r} takes tensors, but the {nested[0]} are a {kind}. "
            "Subclass it, and pick a part in update_state."
        ) from error
    if is_unsuited:
        _log.warning(
            "The metric %r mixes the parts of the %s into one value. Subclass it, and pick a "
            "part in update_state.",
            metric.name,
            nested[0],
        )
    given = tf.nest.flatten(weights, expand_composites=True)
    if weights is not None and not any(each.consumers() for each in given):
        _log.warning(
            "The metric %r does not use the sample_weight of update_state, so padding and "
            "examples of weight 0 count in it.",
            metric.name,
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
