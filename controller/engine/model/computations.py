"""Digests of what a Task's training step and its metrics compute."""

import enum
import re
import sys
from collections.abc import Iterable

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
from controller.types import ConcreteFunction, Metric

SHAPES = "the shape of one of the model's weights"


def describe_platform(parts: ModelParts) -> str:
    """Returns all that makes one program trace to another graph."""
    library = keras if keras_compat.is_keras3(parts.model) else tf_keras
    copies = (tf_private.copies_of(variable) for variable in parts.variables.values())
    replicas = max(map(len, copies), default=1)
    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    python = ".".join(map(str, sys.version_info[:2]))
    return (
        f"Epicycle {controller.__version__}, Python {python}, TensorFlow {tf.__version__}, "
        f"Keras {library.__version__}, {replicas} {device}"
    )


def of_training(step: TrainStep, state: TrainingState, logged: Iterable[str]) -> dict[str, str]:
    """Returns a digest of the loss, of the update, and of the metrics, by subject.

    Args:
      logged: The names of the scalars that the step returns.
    """
    computation = graphs.describe(step.function, state.weights, skips_gradients=step.is_stock)
    trained = handles_of([*state.weights.values(), *state.optimizers.variables.values()])
    not_of_metrics = trained | handles_of(norm.sums for norm in step.norms.values())
    writes = computation.writes.items()
    updates = sorted(value for handle, value in writes if handle in trained)
    metric_updates = sorted(value for handle, value in writes if handle not in not_of_metrics)

    metrics = single_metrics(step.metrics)
    results = sorted(map(_describe_result, metrics))
    names = sorted(map(plain_name, [*logged, *(metric.name for metric in metrics)]))
    return {
        provenance.LOSS: computation.outputs[0],
        provenance.UPDATE: of_parts(updates),
        provenance.METRICS: of_parts(metric_updates, results, names),
        SHAPES: of_shapes(state.parts),
    }


def of_shapes(parts: ModelParts) -> str:
    """Returns a digest of the shapes of the model's weights."""
    return of_parts(sorted(weight.shape.as_list() for weight in parts.model_weights().values()))


def of_aggregation(task: Task) -> str:
    """Returns a digest of the Python that folds logs into scores. Call it before that has run."""
    methods = ["aggregate_logs", "reduce_aggregated_logs"]
    return python_code.read_methods(task, methods, except_of=[Task]).digest()


def of_evaluation(step: ConcreteFunction, parts: ModelParts, metrics: Iterable[Metric]) -> str:
    """Returns a digest of a traced evaluation step, and of its metrics."""
    results = sorted(map(_describe_result, single_metrics(metrics)))
    return of_parts(graphs.describe(step, parts.variables).whole, results)


def single_metrics(metrics: Iterable[Metric]) -> list[Metric]:
    """Returns the single metrics, since Keras 3 wraps those that `compile` was given in one."""
    flat: list[Metric] = []
    for metric in metrics:
        flat.extend(getattr(metric, "metrics", None) or [metric])
    return flat


def plain_name(name: str) -> str:
    """Returns a name without Keras's numbering, which goes on rising in a notebook."""
    return re.sub(r"_\d+", "", name)


def _describe_result(metric: Metric) -> str:
    """Returns a digest of what `result` computes. A graph shows only how a metric is updated."""
    stock_classes = [cls for cls in type(metric).__mro__ if keras_compat.is_stock_class(cls)]
    stock_name = next((cls.__name__ for cls in stock_classes if "result" in vars(cls)), "")
    settings = sorted(map(_as_text, _settings_of(metric)))
    own_code = python_code.read_methods(metric, ["result"], except_of=stock_classes)
    return of_parts(stock_name, settings, own_code.text)


def _settings_of(metric: Metric) -> list[object]:
    """Returns the values of the public attributes that configure a metric."""
    parameters = attributes.parameters_of(type(metric))
    settings = []
    for name, value in vars(metric).items():
        if name.startswith("_") or name == "name" or not _is_plain_value(value):
            continue
        if name in parameters or isinstance(value, float | str):  # Any other may be a count.
            settings.append(value)
    return settings


def _is_plain_value(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain_value, value))
    return isinstance(value, int | float | str | enum.Enum) and not isinstance(value, bool)


def _as_text(value: object) -> str:
    """Returns a `repr` that does not show the class in which Keras wraps a list."""
    return repr(list(value) if isinstance(value, list | tuple) else value)
