"""A model that is compiled with `run_eagerly` trains as in Keras's own eager `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.errors import ConfigError
from tests import fitting
from tests.fitting import by_us, network, table

both_libraries = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


def untraceable_model(k, scale=1.0, optimizer="nadam"):
    """Returns an unbuilt model whose layer, step, loss and metric all need real tensors."""

    class Damping(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def build(self, shape):
            self.gain = self.add_weight(shape=(), name="gain", initializer="zeros")
            self.gain.assign(2.0)

        def call(self, features, training=False):
            self.calls += bool(training)
            return features * self.gain / (1 + np.abs(features.numpy()).max())

    class Model(k.Model):
        def __init__(self):
            super().__init__()
            self.damping = Damping()
            self.head = k.layers.Dense(3, "softmax")

        def build(self, shape):
            self.built = True

        def call(self, features, training=False):
            return self.head(self.damping(features, training=training))

        def train_step(self, data):
            features, labels = data
            return super().train_step((features * (1 + self.damping.calls % 2), labels))

    def loss(labels, outputs):
        weight = scale + float(np.mean(labels.numpy()))
        return k.losses.sparse_categorical_crossentropy(labels, outputs) * weight

    def largest(labels, outputs):
        return outputs.numpy().max()

    k.utils.set_random_seed(1)
    model = Model()
    model.compile(optimizer, loss, metrics=[largest], run_eagerly=True)
    return model


@both_libraries
def test_an_untraceable_model_trains_as_in_keras_and_resumes(k):
    def program(fit):
        model = untraceable_model(k)
        options = {"batch_size": 8, "epochs": 2, "shuffle": False}
        history = fit(model, *table(), validation_data=table(10, seed=1), **options)
        assert model.damping.calls == 6
        return model, history

    unbroken = fitting.assert_as_in_keras(program)
    fitting.forget_this_process()
    fitting.assert_resumes(program, 2, saves=1, unbroken=unbroken)


@both_libraries
def test_sparse_inputs_train_as_in_keras(k):
    x, y = table()
    sparse = tf.sparse.from_dense(np.maximum(x, 0).astype(np.float32))

    def program(fit):
        k.utils.set_random_seed(1)
        model = k.Sequential([k.Input((4,), sparse=True), k.layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=True)
        return model, fit(model, tf.data.Dataset.from_tensor_slices((sparse, y)).batch(8))

    fitting.assert_as_in_keras(program)


@both_libraries
def test_dropout_resumes_exactly(k):
    def program(fit):
        model = network(k, dropout=0.3, run_eagerly=True)
        return model, fit(model, *table(), batch_size=8, epochs=2)

    fitting.assert_resumes(program, 5)


def test_a_finished_run_is_scored_and_an_edit_is_noticed():
    def launch(scale):
        fitting.forget_this_process()
        model = untraceable_model(keras, scale, "sgd")
        return by_us(model, *table(), validation_data=table(10, seed=1))

    history = launch(1.0)
    scores = history.run.evaluate()
    assert scores["validation/loss"] == pytest.approx(history.history["val_loss"][-1])
    assert launch(1.0).history == history.history
    with pytest.raises(ConfigError, match="The loss has changed"):
        launch(2.0)


def test_a_keras_task_runs_eagerly_and_says_why_it_cannot_be_traced():
    task = controller.KerasTask(lambda: untraceable_model(tf_keras), table(), table(10, seed=1))
    experiment = controller.Experiment(task=task, train_steps=3, batch_size=8)
    run = controller.train(experiment, "run")
    assert "validation/largest" in run.evaluate()
    built = experiment.build_loader().built
    explained = pytest.raises(ConfigError, match=r"has to trace it.*no attribute 'numpy'")
    with explained, built.tracer.explaining_export():
        tf.function(built.model).get_concrete_function(tf.TensorSpec([None, 4]))


def test_run_functions_eagerly_counts_too():
    def program(fit):
        model = network(metrics=[lambda labels, outputs: outputs.numpy().max()])
        return model, fit(model, *table(), batch_size=8, shuffle=False)

    tf.config.run_functions_eagerly(True)
    try:
        fitting.assert_as_in_keras(program)
    finally:
        tf.config.run_functions_eagerly(False)


class Halving(controller.Hook):
    def __call__(self, state):
        state.set_rate_multiplier(0.5)


@both_libraries
def test_a_hook_scales_a_schedule_as_in_a_graph(k):
    def outcome(is_eager):
        def program(fit):
            optimizer = k.optimizers.SGD(k.optimizers.schedules.CosineDecay(0.1, 6), 0.9)
            model = network(k, optimizer=optimizer, run_eagerly=is_eager)
            options = {"hooks": [Halving(at_steps=[2])], "model_dir": f"eager-{is_eager}"}
            return model, fit(model, *table(), batch_size=8, epochs=2, **options)

        return fitting.outcome(program, by_us)

    fitting.assert_same(outcome(True), outcome(False), 1e-6)
