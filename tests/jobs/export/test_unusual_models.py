"""Models, steps and signatures that the proof must neither refuse nor give a wrong score."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.errors import ConfigError
from controller.hooks.evaluation import EvalHook
from controller.jobs.export import signature_checks
from tests import kinds
from tests.jobs.export.exported import examples, fitted, mlp, note_of

pytestmark = pytest.mark.launches

FEATURES = [tf.TensorSpec([None, 4])]


class Classifier(controller.Task):
    def build_model(self):
        return mlp(keras)

    def build_inputs(self, split, context):
        return controller.data.from_arrays(*examples(4))

    def build_losses(self, labels, outputs):
        return kinds.cross_entropy(labels, outputs)


class AroundDense(keras.Model):
    """Calls `function(dense, features)`."""

    def __init__(self, function):
        super().__init__()
        self.dense = keras.layers.Dense(3)
        self.function = function

    def call(self, features):
        return self.function(self.dense, features)


def built(model):
    """Builds an `AroundDense` without calling it."""
    model.dense.build((None, 4))
    model.built = True
    return model


def run_of(task, **settings):
    settings |= {"train_steps": 2, "batch_size": 8, "jit_compile": False}
    return controller.train(controller.Experiment(task=task, **settings), "run")


def fit(model, *data, **options):
    return controller.fit(model, *data, model_dir="run", verbose=0, **options).run


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_confident_model_of_probabilities_is_scored(activation):
    x, y = examples(4)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation)])
    model.set_weights([-15 * np.eye(4, 3), np.zeros(3)])
    loss = "categorical_crossentropy" if activation == "softmax" else "binary_crossentropy"
    model.compile("sgd", loss, jit_compile=False)
    data = (x, np.eye(3)[y])
    path = fit(model, *data, validation_data=data).export()

    exported = tf.saved_model.load(path)
    given = exported.serve(x).numpy()
    if activation == "softmax":
        expected = -np.log(given[np.arange(len(y)), y]).mean()
    else:
        expected = keras.losses.binary_crossentropy(data[1], given).numpy().mean()
    assert note_of(path)["scores"]["loss"] == pytest.approx(expected, rel=1e-3)


def test_an_evaluate_that_changes_the_features_gives_the_checkpoint_its_score():
    class Scaling(keras.Sequential):
        def evaluate(self, x, y, **options):
            options.pop("_use_cached_eval_dataset", None)
            return super().evaluate(x / 255, y, **options)

    x, y = examples(4)
    model = Scaling([keras.Input((4,)), keras.layers.Dense(3)])
    note = note_of(fitted(keras, model, (x, y), validation=(x * 255, y)).export())
    loss = kinds.cross_entropy(y, model(x)).numpy().mean()
    assert note["checkpoint_scores"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert note["scores"] is None and "own evaluate" in note["why_unscored"]


@pytest.mark.parametrize("metrics", [None, ["mae"]])
def test_a_loss_that_the_model_computes_itself_is_not_the_exports(metrics):
    class Reconstructs(keras.layers.Dense):
        def call(self, features):
            outputs = super().call(features)
            self.add_loss(tf.reduce_mean((outputs - features) ** 2))
            return outputs

    x, _ = examples(4)
    model = keras.Sequential([keras.Input((4,)), Reconstructs(4)])
    model.compile("sgd", metrics=metrics, jit_compile=False)
    run = fit(model, x, x, validation_data=(x, x))
    assert list(note_of(run.export())["scores"] or ()) == (metrics or [])
    with pytest.raises(ConfigError, match="What quantising costs cannot be"):
        run.export(format="litert_int8")


def test_a_model_that_seldom_draws_another_output_is_not_refused():
    def with_rare_noise(dense, features):
        outputs = dense(features)
        is_rare = features[:, :1] == examples(4)[0][-1, 0]
        return outputs + tf.where(is_rare, tf.random.normal(tf.shape(outputs)), 0)

    run = fitted(keras, AroundDense(with_rare_noise), examples(4))
    assert note_of(run.export())["why_unscored"] == "the model's outputs are random"


def test_a_model_whose_code_names_a_16_bit_type_keeps_its_precision():
    class Gate(keras.layers.Layer):
        def call(self, features):
            return features * tf.cast(features > 0, tf.bfloat16)

    policy = "mixed_bfloat16"
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Gate(dtype=policy)])
    note = note_of(fitted(keras, model, examples(4)).export())
    assert note["scores"] == pytest.approx(note["checkpoint_scores"], rel=1e-2)


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_a_keras_file_is_written_while_the_global_policy_is_mixed(k):
    class Block(k.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = k.layers.Dense(5)

        def build(self, shape):
            self.dense.build(shape)

        def call(self, features):
            return self.dense(features)

    k.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        model = mlp(k, k.layers.Normalization(mean=0.123, variance=0.37), Block())
        note = note_of(fitted(k, model, examples(4)).export(format="keras"))
        assert k.mixed_precision.global_policy().name == "mixed_bfloat16"
    finally:
        k.mixed_precision.set_global_policy("float32")
    assert note["examples"] == 22 and note["largest_difference"] < 1e-5


def test_a_signature_may_serve_a_model_whose_outputs_are_too_nested_to_save():
    class Nested(Classifier):
        def build_model(self):
            return AroundDense(lambda dense, x: (dense(x), {"extras": [x, x]}))

        def build_losses(self, labels, outputs):
            return kinds.cross_entropy(labels, outputs[0])

        def serving_signature(self, model):
            return tf.function(lambda x: model(x)[0], FEATURES)

    note = note_of(run_of(Nested()).export())
    assert note["scores"] == pytest.approx(note["checkpoint_scores"])


def test_an_output_that_is_none_is_left_out():
    class WithNone(Classifier):
        def build_model(self):
            return AroundDense(lambda dense, x: {"logits": dense(x), "attention": None})

        def build_losses(self, labels, outputs):
            return kinds.cross_entropy(labels, outputs["logits"])

    note = note_of(run_of(WithNone()).export())
    assert [output["name"] for output in note["outputs"]] == ["logits"] and note["scores"]


def test_a_signature_may_serve_a_model_that_only_runs_eagerly():
    class InNumpy(Classifier):
        def build_model(self):
            return built(AroundDense(lambda dense, x: dense(np.tanh(x.numpy()))))

        def serving_signature(self, model):
            return tf.function(lambda x: model.dense(tf.tanh(x)), FEATURES)

    path = run_of(InNumpy(), eager=True).export()
    assert list(tf.saved_model.load(path).signatures) == ["serve", "serving_default"]


def test_only_a_signature_without_side_effects_is_tried():
    calls = []

    class TrainsOnDevice(Classifier):
        def serving_signature(self, model):
            def train(x):
                return model.weights[-1].assign_add(x[0, :3] * [1, 2, 3])

            def save(path):
                tf.io.write_file(path, "weights")
                return path

            return {
                "serve": tf.function(lambda x: model(x), FEATURES),
                "train": tf.function(train, FEATURES),
                "save": tf.function(save, [tf.TensorSpec([], tf.string)]),
            }

    with pytest.MonkeyPatch.context() as patch:
        arguments_for = signature_checks._arguments_for
        patch.setattr(
            signature_checks, "_arguments_for", lambda *a: calls.append(a) or arguments_for(*a)
        )
        note = note_of(run_of(TrainsOnDevice()).export())
    assert note["scores"] == pytest.approx(note["checkpoint_scores"])
    assert len(calls) == 1


def test_the_note_quotes_no_error_of_the_models():
    def refuses(dense, features):
        raise ValueError("a secret")

    class CallsParts(Classifier):
        def build_model(self):
            return built(AroundDense(refuses))

        def train_step(self, inputs, model, optimizer):
            return super().train_step(inputs, model.dense, optimizer)

        def validation_step(self, inputs, model):
            return super().validation_step(inputs, model.dense)

    note = note_of(run_of(CallsParts()).export(format="trained_weights"))
    assert "features alone" in note["why_unscored"] and "secret" not in json.dumps(note)


def test_trained_weights_take_a_model_that_counts_its_calls():
    class Counts(keras.layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)

        def call(self, features):
            self.calls.assign_add(1.0)
            return features

    run = fitted(keras, mlp(keras, Counts()), examples(4))
    assert note_of(run.export(format="trained_weights"))["scores"]


def test_int8_quantises_only_the_weights_if_no_training_example_is_left():
    x, y = examples(4)
    model = mlp(keras)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)
    run = fit(model, ((x, y) for _ in range(3)), validation_data=(x, y))
    assert note_of(run.export(format="litert_int8"))["quantised"] == "weights"


def test_a_validation_split_that_never_ends_needs_eval_steps():
    class Endless(Classifier):
        def build_inputs(self, split, context):
            return tf.data.Dataset.from_tensors(examples(4)).repeat()

    run_of(Endless(), hooks=[EvalHook(eval_steps=1)])
    without_steps = controller.Experiment(task=Endless(), train_steps=2, batch_size=8)
    with pytest.raises(ConfigError, match="never ends"):
        controller.Run("run", without_steps).export()
