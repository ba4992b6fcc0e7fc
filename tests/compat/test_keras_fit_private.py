"""The private APIs of Keras and tf.distribute that `controller.fit` relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from controller.compat import distribute_private, keras_fit_private
from tests.fitting import network

BOTH = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


@BOTH
def test_what_a_model_was_compiled_with(k):
    metric = k.metrics.MeanAbsoluteError()
    model = network(k, steps_per_execution=3, metrics=["accuracy"], weighted_metrics=[metric])
    assert keras_fit_private.steps_per_execution(model) == 3
    held = keras_fit_private.metrics_of_compile(model)
    assert held[-1] is metric and len(held) == (1 if k is keras else 2)


@BOTH
def test_a_backup_is_loaded_or_ignored(k):
    model = network(k)
    saved = model.get_weights()[0]
    callback = k.callbacks.BackupAndRestore("backup")
    callback.set_model(model)
    callback.on_train_begin({})
    callback.on_epoch_begin(2, {})
    callback.on_epoch_end(2, {})
    model.weights[0].assign(saved * 0)

    with keras_fit_private.backup_ignored(callback):
        callback.on_train_begin({})
    assert not model.get_weights()[0].any()
    assert keras_fit_private.epoch_of_backup(callback, model, steps_per_epoch=5) == 3
    np.testing.assert_array_equal(model.get_weights()[0], saved)
    if k is keras:
        callback.on_train_begin({})
        keras_fit_private.forget_epoch_of_backup(model)
        assert model._initial_epoch is None


def test_the_averages_that_are_swapped_in():
    model = network(optimizer=keras.optimizers.SGD(use_ema=True))
    model.optimizer.build(model.trainable_variables)
    (kernel, average), _ = keras_fit_private.moving_averages(model.optimizer)
    average.assign(np.ones(kernel.shape))
    callback = keras.callbacks.SwapEMAWeights()
    callback.set_model(model)
    assert not keras_fit_private.has_swapped_in_averages(callback)
    callback.on_test_begin()
    assert keras_fit_private.has_swapped_in_averages(callback)
    np.testing.assert_allclose(kernel, 1, atol=1e-6)


def test_a_distributed_variable_changes_how_it_pools():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    kinds = tf.VariableAggregation
    with strategy.scope():
        total = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=kinds.SUM
        )
        with distribute_private.outside_any_scope():
            assert not isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)
        assert tf.distribute.get_strategy() is strategy

    @tf.autograph.experimental.do_not_convert
    def add_own_number():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        total.assign_add(tf.cast(replica + 1, tf.float32))

    def copies_after_adding():
        strategy.run(add_own_number)
        return [float(copy) for copy in total.values]

    assert distribute_private.pools_on_read(total)
    distribute_private.pool_on_write(total)
    assert copies_after_adding() == [3, 3]
    distribute_private.set_aggregation(total, kinds.ONLY_FIRST_REPLICA)
    assert copies_after_adding() == [4, 4]
    distribute_private.pool_on_read(total)
    assert copies_after_adding() == [5, 6]


def test_the_dataset_behind_a_distributed_one():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    dataset = tf.data.Dataset.range(8).batch(4)
    behind = distribute_private.dataset_behind(strategy.experimental_distribute_dataset(dataset))
    assert [batch.tolist() for batch in behind.as_numpy_iterator()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    from_function = strategy.distribute_datasets_from_function(lambda context: dataset)
    assert distribute_private.dataset_behind(from_function) is None
