"""The figures of `inspect`, against a plain GradientTape and NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.jobs.measuring import outputs
from tests.toy import LIBRARIES

RATE, SLOW_RATE = 0.1, 0.02
TOKENS = np.random.RandomState(0).randint(0, 6, size=(16, 3))
TARGETS = np.random.RandomState(1).normal(size=(16, 1)).astype(np.float32)


def network(k, has_batch_norm, decorate=tf.function):
    """Returns a subclassed model with an embedding, a frozen layer and a nested functional one."""

    def dense(units, activation, name, deviation=0.5, **options):
        initializer = k.initializers.RandomNormal(0, deviation, seed=len(name))
        return k.layers.Dense(
            units, activation, kernel_initializer=initializer, name=name, **options
        )

    class Network(k.Model):
        def __init__(self):
            super().__init__()
            initializer = k.initializers.RandomNormal(0, 1, seed=1)
            self.embed = k.layers.Embedding(6, 4, embeddings_initializer=initializer, name="embed")
            self.frozen = dense(5, "tanh", "frozen", deviation=1.0, trainable=False)
            inputs = k.Input((5,))
            hidden = dense(7, "relu", "rectified")(inputs)
            if has_batch_norm:
                hidden = k.layers.BatchNormalization(name="norm")(hidden)
            self.inner = k.Model(inputs, hidden)
            self.head = dense(1, None, "head")

        @decorate
        def features(self, tokens):
            return self.frozen(tf.reduce_sum(self.embed(tokens), axis=1))

        def call(self, tokens, training=False):
            return self.head(self.inner(self.features(tokens), training=training))

    model = Network()
    model(TOKENS)
    return model


def plain_network(k, has_batch_norm):
    return network(k, has_batch_norm, decorate=lambda method: method)


def loss_of(model):
    return tf.reduce_mean((model(TOKENS, training=True) - TARGETS) ** 2)


class Referenced(controller.Task):
    eval_splits = ()

    def __init__(self, k, has_batch_norm):
        self.k, self.has_batch_norm = k, has_batch_norm

    def build_model(self):
        return network(self.k, self.has_batch_norm)

    def build_inputs(self, split, context):
        return tf.data.Dataset.from_tensors((TOKENS, TARGETS))

    def build_optimizer(self, model):
        return self.k.optimizers.SGD(RATE)

    def build_losses(self, labels, predictions):
        return (predictions - labels) ** 2


def with_two_optimizers(k):
    """Returns a compiled model whose own `train_step` gives the head another rate."""

    class Wrapper(k.Model):
        def __init__(self):
            super().__init__()
            self.net = network(k, has_batch_norm=True)
            self.of_head = k.optimizers.SGD(SLOW_RATE)

        def call(self, tokens, training=False):
            return self.net(tokens, training=training)

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(batch[0], training=True) - batch[1]) ** 2)
            head = self.net.head.trainable_variables
            body = self.net.embed.trainable_variables + self.net.inner.trainable_variables
            of_head, of_body = tape.gradient(loss, [head, body])
            self.of_head.apply_gradients(zip(of_head, head, strict=True))
            self.optimizer.apply_gradients(zip(of_body, body, strict=True))
            return {"loss": loss}

    model = Wrapper()
    model.compile(k.optimizers.SGD(RATE))
    return model


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(tf.convert_to_tensor(each))) for each in arrays))


def expected_in_step_two(model, head_rate):
    """Takes two steps of SGD by hand, and returns the second's figures by the layer's name."""
    trained = [model.embed, *model.inner.layers[1:], model.head]
    for _ in range(2):
        features = model.features(TOKENS).numpy()
        figures = {"frozen": {"update_norm": 0, "saturated_share": np.mean(abs(features) > 0.98)}}
        rectified = trained[1](features).numpy()
        with tf.GradientTape() as tape:
            loss = loss_of(model)
        by_layer = tape.gradient(loss, [layer.trainable_variables for layer in trained])
        for layer, gradients in zip(trained, by_layer, strict=True):
            rate = head_rate if layer is model.head else RATE
            weights = layer.trainable_variables
            figures[layer.name] = {
                "weight_norm": norm(weights),
                "gradient_norm": norm(gradients),
                "update_norm": rate * norm(gradients),
                "update_ratio": rate * norm(gradients) / norm(weights),
            }
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.assign_sub(rate * tf.convert_to_tensor(gradient))
        figures["rectified"]["zero_share"] = np.mean(rectified == 0)
        figures["rectified"]["output_rms"] = np.sqrt(np.mean(rectified**2))
    return figures


def assert_as_expected(experiment, reference, head_rate=RATE):
    frame = controller.train(experiment, "run").inspect(1, 2)
    assert frame.attrs["is_proven"]
    assert "no_gradient" not in [finding["kind"] for finding in frame.attrs["findings"]]
    measured = frame.loc[2].set_index("name")
    for name, figures in expected_in_step_two(reference, head_rate).items():
        assert dict(measured.loc[name, list(figures)]) == pytest.approx(figures, rel=1e-4), name
    assert np.isnan(measured.loc["frozen", "gradient_norm"])


@pytest.mark.parametrize(
    ("library", "accumulation_steps", "options"),
    [
        ("keras", 2, {"strategy": "mirrored", "num_virtual_cpus": 2}),
        ("tf_keras", 1, {}),
        ("keras", 1, {"eager": True}),
    ],
    ids=["microbatches", "tf_keras", "eager"],
)
def test_a_tasks_figures(library, accumulation_steps, options):
    k = LIBRARIES[library]
    has_batch_norm = accumulation_steps == 1  # It would see each microbatch by itself.
    solver = controller.Solver(
        accumulation_steps=accumulation_steps,
    )
    experiment = controller.Experiment(
        task=Referenced(k, has_batch_norm), solver=solver, train_steps=3, batch_size=16, **options
    )
    assert_as_expected(experiment, plain_network(k, has_batch_norm))


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_figures_of_a_models_own_step_with_two_optimizers(library):
    k = LIBRARIES[library]
    data = tf.data.Dataset.from_tensors((TOKENS, TARGETS))
    task = controller.KerasTask(lambda: with_two_optimizers(k), data)
    experiment = controller.Experiment(task=task, train_steps=3, batch_size=16)
    assert_as_expected(experiment, plain_network(k, has_batch_norm=True), head_rate=SLOW_RATE)


def test_nothing_is_sent_from_a_function_that_xla_compiles():
    received = []

    def double(values):
        outputs.send(received.append, values)
        return 2 * values

    assert tf.function(double, jit_compile=True)(tf.ones([])) == 2
    assert received == []
    assert tf.function(double)(tf.ones([])) == 2
    assert received == [1]
