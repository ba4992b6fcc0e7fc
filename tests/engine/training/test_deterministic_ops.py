"""What a launch says of a step under op determinism on a GPU. Only graphs are read."""

from pathlib import Path

import gin
import keras
import pytest
import tensorflow as tf
import tf_keras

from controller.compat import graphs, tf_private
from controller.engine.training import deterministic_ops, device_loop
from controller.errors import ConfigError
from tests import toy
from tests.engine.step.test_multi_step import Words
from tests.engine.training.test_accelerators import as_if_on_a_gpu, train_on_gpu
from tests.helpers import assert_close
from tests.trainers import train

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="No GPU kernels to read.")


@pytest.fixture(autouse=True)
def determinism_is_left_off():
    yield
    tf_private.disable_determinism()


def gradient_through(function):
    def step(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = function(images)
        return tape.gradient(outputs, images)

    return step


def check(step):
    spec = tf.TensorSpec([2, 4, 4, 1])
    deterministic_ops.check(tf.function(step, autograph=False).get_concrete_function(spec))


def nearest(images):
    return tf.image.resize(images, [8, 8], "nearest")


def counts(images, dtype=tf.int32):
    return tf.math.bincount(tf.cast(images, tf.int32), dtype=dtype)


def test_each_refused_op_is_named_wherever_it_is():
    norm = tf_keras.layers.BatchNormalization(trainable=False)
    norm.build([None, 4, 4, 1])
    gradient = gradient_through(lambda images: nearest(norm(images, training=True)))
    with pytest.raises(ConfigError, match=r"(?s)Bincount.*FusedBatchNormGradV3.*NeighborGrad"):
        check(lambda images: (gradient(images), tf.function(counts)(images)))


def test_an_op_that_no_gpu_would_refuse_is_let_through():
    norm = tf_keras.layers.BatchNormalization()
    norm.build([None, 4, 4, 1])

    def step(images):
        counts(images)  # Nothing uses it.
        with tf.device("cpu:0"):
            on_host = counts(images)
        learning = gradient_through(lambda each: norm(each, training=True))
        return on_host, counts(images, tf.float64), nearest(images), learning(images)

    check(step)


@gin.configurable
class Upsampling(toy.Toy):
    def build_model(self):
        layers = keras.layers
        image = [layers.Dense(4), layers.Reshape([2, 2, 1]), layers.Lambda(nearest)]
        return keras.Sequential([*image, layers.Flatten(), layers.Dense(2)])


def test_the_refusal_comes_before_anything_is_written(launch):
    same = ("Experiment.task = @Upsampling()", "Experiment.deterministic = True")
    assert "ResizeNearestNeighborGrad" in as_if_on_a_gpu(launch)(*same, expect=2).err
    assert not Path("run").exists()


@pytest.mark.launches
@pytest.mark.parametrize("optimizer", ["adam", keras.optimizers.Adagrad])
def test_our_own_part_of_a_step_never_waits_for_the_host(monkeypatch, optimizer):
    traced, trace = [], device_loop._traced

    def noting(*arguments):
        traced.append(trace(*arguments))
        return traced[-1]

    monkeypatch.setattr(device_loop, "_traced", noting)
    solver = {"optimizer": optimizer, "ema_decay": 0.9, "use_gradient_clipping": True}
    usual = train(Words(eval_splits=()), 5, solver)
    ours = train_on_gpu(Words(eval_splits=()), 5, solver, deterministic=True, max_bad_steps=1)
    ops = graphs.ops_in(traced[-1])
    assert not ops & deterministic_ops._REFUSED.keys()
    assert not [op for op in ops if "Scatter" in op or "PyFunc" in op] and not ours.err
    assert_close(ours.final, usual.final)


def test_a_scatter_of_the_users_is_said_to_be_slow(caplog):
    table = tf.Variable([0.0])
    check(lambda _: table.scatter_add(tf.IndexedSlices([1.0], [0])))
    assert "hands the step's ResourceScatterAdd to the host" in caplog.text
