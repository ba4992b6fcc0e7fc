"""Updates a Task's Keras metrics from a step's logs, while the step is traced or runs eagerly.

Each function that updates a metric returns why padding would count in it, or None if it would not.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from controller.compat import graphs, keras_compat, keras_private, tf_private
from controller.errors import ConfigError
from controller.fingerprints import bytecode
from controller.solver import masks, weighted
from controller.types import Metric, Nest

# Picks one head from the labels and the outputs: any key of a dict, or an index into a tuple.
HeadKey = Any

_NO_SHARED_MASK = (
    "it reads outputs that do not have one mask, so padding would count in it. Give the batch "
    "weights of shape [batch, positions]"
)
_IGNORES_WEIGHTS = (
    "it ignores sample_weight, so padding and examples of weight 0 would count in it. Use that "
    "argument in its update_state"
)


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
) -> str | None:
    """Updates a metric with one head's labels, outputs and weights."""
    if isinstance(weights, Mapping):
        weights = weights.get(key)
    elif isinstance(weights, tuple | list):
        weights = weights[key]
    are_for_positions = weights is not None and weights.shape.rank != 1
    if not are_for_positions:  # Then they have yet to take in the head's mask.
        weights = weighted.for_metrics(weights, outputs[key])
    return update(metric, labels[key], outputs[key], weights)


def update_with_own_mask(metric: Metric, labels: Nest, outputs: Nest, weights: Nest) -> str | None:
    """Updates a metric with the mask of the outputs that it reads, where outputs differ in that."""
    has_positions = isinstance(weights, tf.Tensor) and weights.shape.rank != 1
    if has_positions or tf.nest.is_nested(weights) or takes_only_tensors(metric):
        return update(metric, labels, outputs, weights)
    if tf.executing_eagerly():  # Only a graph shows which outputs it reads before it does so.
        update(metric, labels, outputs, weights)
        return _NO_SHARED_MASK
    read = _tensors_read(metric, labels, outputs, weights)
    used = [leaf for leaf in tf.nest.flatten(outputs) if _is_among(leaf, read)]
    fault = update(metric, labels, outputs, weighted.for_metrics(weights, used))
    own_masks = [keras_private.mask_of(leaf) for leaf in used if masks.has_mask(leaf)]
    if masks.are_unshared(used) and not all(_is_among(mask, read) for mask in own_masks):
        return _NO_SHARED_MASK
    return fault


def update(metric: Metric, labels: Nest, outputs: Nest, weights: Nest) -> str | None:
    """Updates a metric, with any weights."""
    if metric.name == "loss":
        raise ConfigError(
            "A metric named 'loss' would replace the real loss in the curves, and in choosing the "
            "best checkpoint. Give it another name."
        )
    if takes_only_tensors(metric):
        _require_tensors(metric, {"labels": labels, "outputs": outputs, "weights": weights})
    # Only the metric can consume this copy, so the graph shows whether it uses the weights.
    copy = weights
    if weights is not None:
        copy = tf.nest.map_structure(tf.identity, _scaled_for(metric, weights))
    _call(metric, labels, outputs, copy)
    if copy is None:
        return None
    if tf.executing_eagerly():
        return None if _seems_to_use_weights(metric, outputs) else _IGNORES_WEIGHTS
    if any(tensor.consumers() for tensor in tf.nest.flatten(copy, expand_composites=True)):
        return None
    if _finds_the_mask(metric, labels, outputs, weights):
        return None
    return _IGNORES_WEIGHTS


def _seems_to_use_weights(metric: Metric, outputs: Nest) -> bool:
    """Tells by its code whether a metric uses weights, since NumPy may read them with no op."""
    finds_masks = isinstance(metric, keras.metrics.MeanMetricWrapper)
    if finds_masks and any(map(masks.has_mask, tf.nest.flatten(outputs))):
        return True
    method = inspect.unwrap(type(metric).update_state)
    instructions = bytecode.instructions_of(method.__code__, {})
    used = {instruction.argument for instruction in instructions if instruction.is_variable}
    keywords = inspect.getfullargspec(method).varkw
    return _takes_weights(metric) and not used.isdisjoint({"sample_weight", keywords})


def _call(metric: Metric, labels: Nest, outputs: Nest, weights: Nest) -> None:
    keywords = {"sample_weight": weights} if weights is not None and _takes_weights(metric) else {}
    tf_private.with_autograph(metric.update_state)(labels, outputs, **keywords)


def _tensors_read(metric: Metric, labels: Nest, outputs: Nest, weights: Nest) -> list[tf.Tensor]:
    """Returns the step's tensors that an update reads, by tracing one that is never run."""
    rehearsal = tf.function(lambda: _call(metric, labels, outputs, weights), autograph=False)
    return rehearsal.get_concrete_function().captured_inputs


def _is_among(value: Nest, tensors: list[tf.Tensor]) -> bool:
    """Returns whether a tensor, or a part of a ragged or sparse one, is among the tensors."""
    parts = tf.nest.flatten(value, expand_composites=True)
    return any(part is tensor for part in parts for tensor in tensors)


def _finds_the_mask(metric: Metric, labels: Nest, outputs: Nest, weights: Nest) -> bool:
    """Returns whether the weights are only a Keras mask, which the metric takes from the outputs.

    A subclass of one of Keras 3's metrics does that, even if it passes no weights on.
    """
    source = graphs.without_identities(weights)
    if not tf.is_symbolic_tensor(source) or source.op.type != "Cast":
        return False
    mask = graphs.without_identities(source.op.inputs[0])
    read = map(graphs.without_identities, _tensors_read(metric, labels, outputs, weights))
    return _is_among(mask, list(read))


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
