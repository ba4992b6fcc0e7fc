"""Digests of what a Task's training step and its metrics compute."""

import enum
import re
import sys
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf
import tf_keras

import controller
from controller.compat import keras_compat, tf_private
from controller.compat.variables import handles_of
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.engine.step.train_step import TrainStep
from controller.fingerprints import attributes, graphs, python_code
from controller.fingerprints.digests import of_parts
from controller.records import provenance
from controller.task import Task


def describe_platform(parts: ModelParts) -> str:
    """Returns all that makes one program trace to another graph."""
    library = keras if keras_compat.is_keras3(parts.model) else tf_keras
    replicas = max((len(tf_private.copies_of(v)) for v in parts.variables.values()), default=1)
    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    python = ".".join(map(str, sys.version_info[:2]))
    return (
        f"Epicycle {controller.__version__}, Python {python}, TensorFlow {tf.__version__}, "
        f"Keras {library.__version__}, {replicas} {device}"
    )


def of_training(step: TrainStep, state: TrainingState) -> dict[str, str]:
    """Returns a digest of the loss, of the update, and of the metrics, by subject."""
    found = graphs.describe(step.function, state.weights, skips_gradients=step.is_stock)
    trained = handles_of([*state.weights.values(), *state.optimizers.variables.values()])
    charted = handles_of(each.sums for each in step.norms.values())
    updates = [value for handle, value in found.writes.items() if handle in trained]
    counts = [value for handle, value in found.writes.items() if handle not in trained | charted]
    metrics = _flattened(step.metrics)
    results = sorted(map(_describe_result, metrics))
    shapes = [each.shape.as_list() for each in state.parts.model_weights().values()]
    return {
        provenance.LOSS: found.outputs[0],
        provenance.UPDATE: of_parts(sorted(updates)),
        provenance.METRICS: of_parts(sorted(counts), results, sorted(map(_plain_name, metrics))),
        "the shape of one of the model's weights": of_parts(sorted(shapes)),
    }


def of_aggregation(task: Task) -> str:
    """Returns a digest of the Python that folds logs into scores. Call it before that has run."""
    methods = ["aggregate_logs", "reduce_aggregated_logs"]
    return python_code.read_methods(task, methods, except_of=[Task]).digest()


def of_evaluation(step: Any, parts: ModelParts, metrics: Iterable[Any]) -> str:
    """Returns a digest of a traced evaluation step, and of its metrics."""
    results = sorted(map(_describe_result, _flattened(metrics)))
    return of_parts(graphs.describe(step, parts.variables).whole, results)


def _flattened(metrics: Iterable[Any]) -> list[Any]:
    """Keras 3 wraps the metrics that `compile` was given in one."""
    return [inner for each in metrics for inner in getattr(each, "metrics", None) or [each]]


def _plain_name(metric: Any) -> str:
    """Keras numbers the names that it makes up, and a notebook's numbers go on rising."""
    return re.sub(r"_\d+", "", metric.name)


def _is_a_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_a_setting, value))
    return isinstance(value, int | float | str | enum.Enum) and not isinstance(value, bool)


def _describe_result(metric: Any) -> str:
    """A graph shows how a metric is updated, but not what `result` makes of that."""
    stock = [each for each in type(metric).__mro__ if keras_compat.is_stock_class(each)]
    parameters = attributes.parameters_of(type(metric))
    settings = {
        name: value
        for name, value in vars(metric).items()
        if name[0] != "_" and name != "name" and _is_a_setting(value)
        if name in parameters or isinstance(value, float | str)  # Any other may be a count.
    }
    own = python_code.read_methods(metric, ["result"], except_of=stock)
    return of_parts(
        stock[0].__name__ if stock else "", sorted(map(_as_text, settings.values())), own.text
    )


def _as_text(value: Any) -> str:
    """Keras wraps a list in a class of its own."""
    return repr(list(value) if isinstance(value, list | tuple) else value)
