"""The metrics that a model keeps and updates itself, which Keras's `fit` would report."""

from collections.abc import Sequence

import keras
import tensorflow as tf
import tf_keras

from controller.compat import tf_private
from controller.compat.variables import handles_of, tf_variable
from controller.engine.eager.function import EagerFunction
from controller.types import ConcreteFunction, Metric, Model, Nest

_MEANS = (keras.metrics.Mean, tf_keras.metrics.Mean)


def updated_by(function: ConcreteFunction, model: Model) -> list[Metric]:
    """Returns the model's metrics that `function` writes to, each once."""
    distinct = {id(metric): metric for metric in model.metrics}.values()
    if not distinct:
        return []
    written = handles_of(tf_private.variables_used_by(function, written=True))
    return [metric for metric in distinct if not handles_of(metric.variables).isdisjoint(written)]


def sums_of(metrics: Sequence[Metric], *, is_replicated: bool = False) -> list[tf.Variable]:
    """Returns those of the metrics' variables that are known to be sums."""
    kept = (metric for metric in metrics if is_replicated or isinstance(metric, _MEANS))
    return [tf_variable(variable) for metric in kept for variable in metric.variables]


def seeing_one_batch(
    function: ConcreteFunction, metrics: Sequence[Metric], *, is_replicated: bool = False
) -> ConcreteFunction:
    """Hides earlier batches from `function`, whose logs would otherwise be running means.

    That needs a metric whose variables are sums. On replicas, Keras takes every metric for one.
    """
    sums = sums_of(metrics, is_replicated=is_replicated)
    copies = [copy for variable in sums for copy in tf_private.copies_of(variable)]
    if not copies:
        return function

    def call(*arguments: Nest) -> Nest:
        earlier = [copy.read_value() for copy in copies]
        for copy, value in zip(copies, earlier, strict=True):
            copy.assign(tf.zeros_like(value))
        result = function(*arguments)
        for copy, value in zip(copies, earlier, strict=True):
            copy.assign_add(value)
        return result

    if isinstance(function, EagerFunction):
        return function.calling(call)
    specs, _ = function.structured_input_signature
    return tf.function(call, autograph=False).get_concrete_function(*specs)
