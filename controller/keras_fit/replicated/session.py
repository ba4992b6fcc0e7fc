"""Lends a script's strategy and variables to the engine for one call, and then gives them back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.cluster import strategies
from controller.cluster.heartbeat import ending_together
from controller.cluster.replicas import Replicas
from controller.compat import distribute_private, keras_compat, keras_fit_private
from controller.compat.variables import VariableNamer, tf_variable
from controller.engine.multi_worker import NEED_EVERY_WORKER
from controller.errors import ConfigError
from controller.types import Model

_SUM = tf.VariableAggregation.SUM
_SCORING_METHODS = ("evaluate", "test_on_batch")


@contextlib.contextmanager
def replicas_of(model: Model, worker_timeout_secs: float) -> Iterator[Replicas]:
    """Yields the model's replicas. With several workers, a failure in the block ends them all."""
    strategy = model.distribute_strategy
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise ConfigError(
            "A ParameterServerStrategy takes its steps in no fixed order, so no checkpoint could "
            "resume it. Make the model under a MultiWorkerMirroredStrategy."
        )
    with outside_scope(model):
        replicas = strategies.start(strategy, None, worker_timeout_secs)
        # The chief's trainer replaces these, so that no callback waits for the others for ever.
        own_methods = {name: vars(model).get(name) for name in NEED_EVERY_WORKER}
        with (
            ending_together(replicas.heartbeat),
            copies_kept_equal(model),
            contextlib.ExitStack() as cleanup,
        ):
            if replicas.count > 1 and not replicas.heartbeat:
                for name in _SCORING_METHODS:
                    cleanup.enter_context(_scoring_as_in_keras(model, name))
            yield replicas
        if replicas.heartbeat:
            replicas.heartbeat.leave()
            for name, method in own_methods.items():
                vars(model).pop(name, None)
                vars(model).update({name: method} if method else {})


def outside_scope(model: Model) -> contextlib.AbstractContextManager[None]:
    """Leaves a scope that the script is still in, so that the engine's variables are not copied."""
    if model.distribute_strategy.num_replicas_in_sync == 1:
        return contextlib.nullcontext()
    return distribute_private.outside_any_scope()


@contextlib.contextmanager
def copies_kept_equal(model: Model) -> Iterator[None]:
    """Has the model's variables pool their copies whenever they are written, for a while.

    Keras lets each replica keep metrics and statistics of its own. The engine needs all copies
    equal between steps, so that any one can be saved or scored without the other workers.
    """
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync == 1:
        yield
        return
    with contextlib.ExitStack() as cleanup:
        # Any that are made meanwhile must add up as Keras expects too.
        cleanup.callback(_give_back_metrics, model)
        _borrow_metrics(model)
        for variable in _statistics(model):
            cleanup.enter_context(_pooling_on_write(variable, strategy))
        yield


@contextlib.contextmanager
def metrics_given_back(model: Model) -> Iterator[None]:
    """Lets Keras's own `evaluate` run within `copies_kept_equal`.

    With pooled metrics it would count some batches twice, and keep that in its traced step.
    """
    if all(map(distribute_private.pools_on_read, _metric_variables(model))):
        yield
        return
    _give_back_metrics(model)
    try:
        yield
    finally:
        _borrow_metrics(model)


@contextlib.contextmanager
def _scoring_as_in_keras(model: Model, name: str) -> Iterator[None]:
    """Has a callback's call of one of the model's methods run within `metrics_given_back`."""
    method = getattr(model, name)
    on_instance = vars(model).get(name)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        with metrics_given_back(model):
            return method(*args, **kwargs)

    vars(model)[name] = stand_in
    try:
        yield
    finally:
        vars(model).pop(name, None)
        vars(model).update({name: on_instance} if on_instance else {})


@contextlib.contextmanager
def _pooling_on_write(variable: tf.Variable, strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Makes a layer's variable hold, in every copy, the value that Keras would report of it."""
    aggregation = variable.aggregation
    if distribute_private.pools_on_read(variable):
        copies = tf.stack(variable.values)
        is_mean = aggregation == tf.VariableAggregation.MEAN
        _set_copies(variable, tf.reduce_mean(copies, axis=0) if is_mean else copies[0])
        distribute_private.pool_on_write(variable)
        try:
            yield
        finally:
            distribute_private.pool_on_read(variable)
        return
    # Keras 3 reports the first replica's. Another worker's replicas would not get that value.
    is_one_worker = len(variable.values) == strategy.num_replicas_in_sync
    first_only = is_one_worker or not variable.dtype.is_floating
    kinds = tf.VariableAggregation
    _set_copies(variable, variable.values[0].read_value())
    distribute_private.set_aggregation(
        variable, kinds.ONLY_FIRST_REPLICA if first_only else kinds.MEAN
    )
    try:
        yield
    finally:
        distribute_private.set_aggregation(variable, aggregation)


def _statistics(model: Model) -> list[tf.Variable]:
    """Returns the model's variables whose copies would drift apart, other than its seeds."""
    variables = VariableNamer().name("model", model).values()
    mirrored = [each for each in variables if isinstance(each, tf.distribute.DistributedValues)]
    return [
        variable
        for variable in mirrored
        if variable.aggregation != _SUM and not variable.trainable and _may_drift(variable)
    ]


def _may_drift(variable: tf.Variable) -> bool:
    if distribute_private.pools_on_read(variable):
        return True
    is_unpooled = variable.aggregation == tf.VariableAggregation.NONE
    is_seed = keras_compat.is_shared_seed(variable) or "StateVar" in variable.name
    return is_unpooled and not is_seed


def _metric_variables(model: Model) -> list[tf.Variable]:
    """Returns the sums of the model's metrics that have a copy on each replica."""
    metrics = [*model.metrics, *keras_fit_private.metrics_of_compile(model)]
    variables = (tf_variable(each) for metric in metrics for each in metric.variables)
    distinct = {id(variable): variable for variable in variables}.values()
    mirrored = [each for each in distinct if isinstance(each, tf.distribute.DistributedValues)]
    return [variable for variable in mirrored if variable.aggregation == _SUM]


def _borrow_metrics(model: Model) -> None:
    """Gives each copy of a metric the total, and has every write keep it so."""
    for variable in _metric_variables(model):
        if distribute_private.pools_on_read(variable):
            _set_copies(variable, tf.add_n(list(variable.values)))
            distribute_private.pool_on_write(variable)


def _give_back_metrics(model: Model) -> None:
    """Has the metrics sum their copies when they are read. The first copy keeps the total."""
    for variable in _metric_variables(model):
        if not distribute_private.pools_on_read(variable):
            distribute_private.pool_on_read(variable)
            for copy in variable.values[1:]:
                copy.assign(tf.zeros_like(copy))


def _set_copies(variable: tf.Variable, value: tf.Tensor) -> None:
    for copy in variable.values:
        copy.assign(value)
