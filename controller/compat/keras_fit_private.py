"""Holds the uses of either Keras's private API that `controller.fit` alone needs."""

import contextlib
from unittest import mock

import keras
import tensorflow as tf
import tf_keras
from tf_keras.src.distribute.worker_training_state import WorkerTrainingState

from controller.types import Callback, Metric, Model, Optimizer, Variable


def steps_per_execution(model: Model) -> int:
    """Returns how many steps the model was compiled to take between two calls of a callback."""
    if isinstance(model, tf_keras.Model):
        return int(model._steps_per_execution.numpy())
    return int(model.steps_per_execution)


def metrics_of_compile(model: Model) -> list[Metric]:
    """Returns the metrics that `compile` holds, which `metrics` lists only after a first step."""
    if isinstance(model, tf_keras.Model):
        container = model.compiled_metrics
        held = [getattr(model.compiled_loss, "_total_loss_mean", None)]
    else:
        container = getattr(model, "_compile_metrics", None)
        held = []
    if container is not None:
        held += tf.nest.flatten([container._user_metrics, container._user_weighted_metrics])
    return [each for each in held if isinstance(each, keras.Metric | tf_keras.metrics.Metric)]


def epoch_of_backup(callback: Callback, model: Model, steps_per_epoch: int) -> int | None:
    """Has a BackupAndRestore load its backup, and returns the epoch that Keras would begin with."""
    callback.set_model(model)
    callback.on_train_begin({})
    if isinstance(model, keras.Model):
        epoch = model._initial_epoch
        forget_epoch_of_backup(model)
        return epoch
    epoch, _ = model._maybe_load_initial_counters_from_ckpt(steps_per_epoch, 0)
    model._training_state = None
    return int(epoch)


def forget_epoch_of_backup(model: Model) -> None:
    """Keeps a later `Model.fit` of Keras 3 from beginning at the epoch of a loaded backup."""
    if isinstance(model, keras.Model):
        model._initial_epoch = None


def backup_ignored(callback: Callback) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which a BackupAndRestore begins without loading anything."""
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return mock.patch.object(callback, "_load_model")
    return mock.patch.object(WorkerTrainingState, "restore")


def has_swapped_in_averages(callback: Callback) -> bool:
    """Returns whether a SwapEMAWeights has left the moving averages in the model."""
    return callback._ema_weights_in_model


def moving_averages(optimizer: Optimizer) -> list[tuple[Variable, Variable]]:
    """Returns each weight that a built optimizer of Keras 3 averages, with its average."""
    if not getattr(optimizer, "use_ema", False):
        return []
    pairs = zip(
        optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
    )
    return [(weight, average) for weight, average in pairs if average is not None]
