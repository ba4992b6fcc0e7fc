"""An export is run on the validation split before it is published."""

import dataclasses

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras.src.backend.tensorflow import rnn

import controller
from controller.compat import graphs
from controller.errors import ConfigError
from controller.jobs.export import agreement, formats, saved_model
from tests import kinds
from tests.helpers import rows
from tests.jobs.export.exported import examples, fitted, mlp, note_of

pytestmark = pytest.mark.launches


def write(scored, path):
    """This module is a format whose converter gets the sign of one class wrong."""
    right = saved_model.write(scored, path)
    return dataclasses.replace(right, call=lambda x: [right.call(x)[0] * [1, 1, -1]])


@gin.configurable
class NamedClasses(controller.Task):
    def build_model(self):
        return mlp(keras)

    def build_inputs(self, split, context):
        source = controller.data.from_arrays(*examples(4))
        return dataclasses.replace(source, class_names=["cat", "dog", "\x1b[2Jyak"])

    def build_losses(self, labels, outputs):
        return kinds.cross_entropy(labels, outputs)


class ScalesInItsStep(NamedClasses):
    def validation_step(self, inputs, model):
        return super().validation_step((inputs[0] / 255, inputs[1]), model)


class ServesProbabilities(NamedClasses):
    def serving_signature(self, model):
        def serve(text):
            return tf.nn.softmax(model(tf.strings.to_number(text)))

        return tf.function(serve, [tf.TensorSpec([None, 4], tf.string)])


def run_of(task):
    experiment = controller.Experiment(task=task, train_steps=3, batch_size=8, jit_compile=False)
    return controller.train(experiment, "run")


def test_the_closing_lines_and_the_note_give_the_proof(launch):
    launch("Experiment.task = @NamedClasses()")
    printed = launch("Experiment.task = @NamedClasses()", mode="export", checkpoint="latest").out
    loss = rows("validation")[-1]["metrics"]["loss"]
    note = note_of("run/export/30")
    assert note["scores"]["loss"] == pytest.approx(loss)
    assert note["checkpoint_scores"]["loss"] == pytest.approx(loss)
    assert note["examples"] == 22 and note["latency_ms"] > 0 and note["bytes"] > 1000
    assert note["inputs"] == [{"name": "features", "dtype": "float32", "shape": [None, 4]}]
    assert note["class_names"] == ["cat", "dog", "\x1b[2Jyak"]
    assert printed.count(f"validation/loss {loss:.4g}") == 2
    assert "ms for one example" in printed and "'dog'" in printed and "\x1b" not in printed


def test_an_export_with_other_outputs_is_refused_and_replaces_nothing(monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "wrong", formats.ExportFormat(__name__))
    x, y = examples(4)
    model = mlp(keras)
    run = fitted(keras, model, (x, y))
    good = note_of(run.export(output="model"))
    with pytest.raises(ConfigError, match="other outputs than the model for 22 of 22 examples"):
        run.export(format="wrong", output="model")
    with pytest.raises(ConfigError, match="holds a model that was scored"):
        run.export(format="wrong", output="model", accept_changes=True)
    assert note_of("model") == good

    wrong = note_of(run.export(format="wrong", output="other", accept_changes=True))
    loss = kinds.cross_entropy(y, model(x) * [1, 1, -1]).numpy().mean()
    assert wrong["scores"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_step_that_changes_the_features_gives_no_score_to_an_export_that_does_not():
    note = note_of(run_of(ScalesInItsStep()).export())
    assert note["scores"] is None and "features as they are" in note["why_unscored"]
    assert note["examples"] == 22


def test_an_export_with_its_own_signature_is_scored_by_the_model_within_it():
    path = run_of(ServesProbabilities()).export()
    note = note_of(path)
    assert note["scores"] == pytest.approx(note["checkpoint_scores"])
    assert note["inputs"][0]["dtype"] == "string"
    exported = tf.saved_model.load(path)
    probabilities = exported.signatures["serving_default"](tf.fill([1, 4], "1"))
    assert np.sum(list(probabilities.values())) == pytest.approx(1)


def test_a_step_with_a_tf_function_of_its_own_is_scored_and_left_as_it_was():
    class Traced(keras.Sequential):
        @tf.function
        def test_step(self, data):
            return super().test_step(data)

    x, y = examples(4)
    model = Traced([keras.Input((4,)), keras.layers.Dense(3, activity_regularizer="l2")])
    run = fitted(keras, model, (x, y))
    note = note_of(run.export())
    expected = model.evaluate(x, y, batch_size=8, verbose=0, return_dict=True)
    assert note["scores"] == pytest.approx(expected, abs=1e-5)


def test_a_saved_model_that_calls_python_is_refused():
    def in_numpy(x):
        return tf.ensure_shape(tf.py_function(lambda x: x * 2, [x], tf.float32), x.shape)

    model = mlp(keras, keras.layers.Lambda(in_numpy, (5,), name="python"))
    with pytest.raises(ConfigError, match=r"cannot hold the Python .* in the layer 'python'"):
        fitted(keras, model, examples(4)).export()


@pytest.mark.parametrize(("k", "policy"), [(keras, "mixed_bfloat16"), (tf_keras, "mixed_float16")])
def test_a_run_of_mixed_precision_exports_in_float32(k, policy):
    def make():
        return mlp(k, k.layers.Normalization(mean=[0.5] * 5, variance=[4.0] * 5))

    x, y = examples(4)
    plain = make()
    k.mixed_precision.set_global_policy(policy)
    try:
        mixed = make()
    finally:
        k.mixed_precision.set_global_policy("float32")
    run = fitted(k, mixed, (x, y))
    plain.set_weights(mixed.get_weights())
    assert abs(plain(x) - tf.cast(mixed(x), tf.float32)).numpy().max() > 1e-5

    exported = tf.saved_model.load(run.export())
    np.testing.assert_allclose(exported.serve(x), plain(x), atol=1e-6)
    loaded = k.models.load_model(run.export(format="keras"))
    np.testing.assert_allclose(loaded(x), plain(x), atol=1e-6)
    for name in ("litert", "onnx"):
        loss = kinds.cross_entropy(y, plain(x)).numpy().mean()
        assert note_of(run.export(format=name))["scores"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert mixed(x).dtype != tf.float32


def test_a_recurrent_model_exports_without_cudnn_where_keras_sees_a_gpu(monkeypatch):
    x, y = examples(3, 2)
    model = kinds.stack(keras, (3, 2), keras.layers.Bidirectional(keras.layers.LSTM(2)))
    model.add(keras.layers.Dense(3))
    run = fitted(keras, model, (x, y), validation=None)
    expected = model(x)
    write_saved_model = saved_model.write

    def write_as_on_a_gpu(scored, path):
        # Until now the checkpoint has been tried on the CPU, which is all that there is.
        monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
        return write_saved_model(scored, path)

    monkeypatch.setattr(saved_model, "write", write_as_on_a_gpu)
    exported = tf.saved_model.load(run.export())
    np.testing.assert_allclose(exported.serve(x), expected, atol=1e-6)
    assert "CudnnRNNV3" in graphs.ops_in(tf.function(model).get_concrete_function(x))


@pytest.mark.parametrize(
    ("found", "is_same"),
    [
        ([[100.05, 0.0], [np.nan, 1.0]], True),
        ([[100.0, 0.2], [np.nan, 1.0]], False),
        ([[100.0, 0.0], [0.0, 1.0]], False),
        ([[100.0, 0.0], [np.nan, np.inf]], False),
        ([[100.0, 0.0]], False),
    ],
)
def test_floats_agree_within_a_share_of_the_largest(found, is_same):
    expected = np.array([[100.0, 0.0], [np.nan, 1.0]])
    assert agreement.are_same([expected], [np.array(found)]) == is_same


def test_a_masked_logit_hides_no_difference_in_the_others():
    expected = [np.array([[1.0, -1e9]])]
    assert agreement.are_same(expected, [np.array([[1.0, -1e9 + 64]])])
    assert not agreement.are_same(expected, [np.array([[2.0, -1e9]])])


@pytest.mark.parametrize(("flipped", "holds"), [(2, True), (3, False)])
def test_one_example_in_a_thousand_may_be_a_tie(flipped, holds):
    compared = agreement.Agreement()
    compared.add([np.zeros(2000, int)], [(np.arange(2000) < flipped).astype(int)], count=2000)
    assert compared.holds == holds
