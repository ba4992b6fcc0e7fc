"""Exports to LiteRT and ONNX, run as their users would, against Keras's own outputs and scores."""

import importlib.util
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import controller
from controller.errors import ConfigError
from controller.jobs.export.converters import litert_int8
from tests import kinds
from tests.jobs.export.exported import examples, fitted, mlp, note_of

pytestmark = pytest.mark.launches


def run_file(path, **inputs):
    """Returns the lone output. It gives one example at a time, which every export takes."""
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        return session.run(None, inputs)[0]
    runner = Interpreter(path).get_signature_runner()
    count = len(next(iter(inputs.values())))
    rows = [runner(**{name: x[[row]] for name, x in inputs.items()}) for row in range(count)]
    return np.concatenate([row["outputs"] for row in rows])


def cnn(k):
    layers = k.layers.Conv2D(4, 3), k.layers.BatchNormalization(), k.layers.ReLU()
    head = k.layers.MaxPooling2D(), k.layers.Flatten(), k.layers.Dropout(0.1), k.layers.Dense(3)
    return kinds.stack(k, (6, 6, 1), *layers, *head), examples(6, 6, 1)


def lstm(k):
    layers = k.layers.Embedding(9, 4, mask_zero=True), k.layers.LSTM(20), k.layers.Dense(3)
    return kinds.stack(k, (None,), *layers, dtype="int64"), (kinds.padded_tokens(), kinds.classes())


def transformer(k):
    kind = kinds.transformer(k, random=True)
    return kind.model, kind.data


@pytest.mark.parametrize(
    ("make", "k"), [(cnn, keras), (cnn, tf_keras), (lstm, keras), (transformer, keras)]
)
def test_each_export_gives_and_reports_what_the_model_does(make, k):
    k.utils.set_random_seed(0)
    model, (x, y) = make(k)
    run = fitted(k, model, (x, y))
    outputs = np.asarray(model(x))
    scores = model.evaluate(x, y, batch_size=8, verbose=0, return_dict=True)

    for name, tolerance in [("litert", 1e-5), ("onnx", 1e-5), ("litert_int8", 0.3)]:
        path = run.export(format=name, accept_changes=name == "litert_int8")
        found = run_file(path, features=x)
        np.testing.assert_allclose(found, outputs, atol=tolerance)
        note = note_of(path)
        assert note["checkpoint_scores"] == pytest.approx(scores, abs=1e-5)
        assert note["largest_difference"] == pytest.approx(abs(found - outputs).max(), abs=1e-5)
        if name != "litert_int8":
            assert note["scores"] == pytest.approx(scores, abs=1e-5)
        elif make is not transformer:  # Its padding does not count.
            loss = kinds.cross_entropy(y, found).numpy().mean()
            accuracy = (found.argmax(axis=-1) == y).mean()
            assert note["scores"] == pytest.approx({"loss": loss, "accuracy": accuracy}, abs=1e-6)
        assert note["bytes"] == Path(path).stat().st_size
        assert [each["name"] for each in note["inputs"] + note["outputs"]] == [
            "features",
            "outputs",
        ]
    assert note["largest_difference"] > 1e-6  # It has been quantised.


def test_a_model_that_its_first_batch_has_built_takes_any_batch_size():
    run = fitted(
        keras, keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(3)]), examples(4)
    )
    for name in ("litert", "onnx"):
        note = note_of(run.export(format=name))
        assert note["inputs"][0]["shape"] == [None, 4] and note["latency_ms"] > 0


def test_inputs_and_outputs_are_named_for_their_keys():
    inputs = {"Left eye": keras.Input((4,)), "2nd": keras.Input((4,))}
    joined = inputs["Left eye"] - 2 * inputs["2nd"]
    outputs = {"b": keras.layers.Dense(1)(joined), "a": keras.layers.Dense(2)(joined)}
    model = keras.Model(inputs, outputs)
    model.compile("sgd", "mse")
    x = {"Left eye": examples(4)[0], "2nd": examples(4, seed=1)[0]}
    y = {"a": examples(3)[0][:, :2], "b": examples(3)[0][:, :1]}
    run = controller.fit(model, x, y, validation_data=(x, y), model_dir="run", verbose=0).run
    feed = {"left_eye": x["Left eye"], "x2nd": x["2nd"]}

    by_litert = Interpreter(run.export(format="litert")).get_signature_runner()(**feed)
    by_onnx = onnxruntime.InferenceSession(run.export(format="onnx")).run(["a", "b"], feed)
    for name, from_onnx in zip("ab", by_onnx, strict=True):
        np.testing.assert_allclose(by_litert[name], model(x)[name], atol=1e-5)
        np.testing.assert_allclose(from_onnx, model(x)[name], atol=1e-5)


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_an_op_that_a_converter_lacks_is_named_with_its_layer(k):
    odd = k.layers.Lambda(lambda x: tf.math.bessel_i0e(x), name="bessel")
    run = fitted(k, mlp(k, odd), examples(4))
    for name, converter in [("litert", "LiteRT"), ("onnx", "ONNX")]:
        lack = rf"{converter} lacks the op BesselI0e in the layer 'bessel' \(Lambda\)"
        with pytest.raises(ConfigError, match=lack):
            run.export(format=name)
    assert not Path("run/export").exists()


def test_a_type_that_a_converter_lacks_is_named():
    model = mlp(keras, keras.layers.Dense(4, dtype="float64", name="wide"))
    with pytest.raises(ConfigError, match="for float64 in the layer 'wide'"):
        fitted(keras, model, examples(4)).export(format="litert")


def test_int8_is_calibrated_on_all_of_sorted_training_data(monkeypatch):
    monkeypatch.setattr(litert_int8, "CALIBRATION_EXAMPLES", 32)
    x, y = examples(4, count=128)
    x[:64] /= 100  # The first examples alone would give ranges that clip the others.
    keras.utils.set_random_seed(0)
    model = mlp(keras)
    path = fitted(keras, model, (x, y), shuffle=False).export(format="litert_int8")
    assert note_of(path)["quantised"] == "weights and activations"
    assert np.abs(run_file(path, features=x) - model(x)).mean() < 0.02


def test_int8_leaves_the_activations_alone_if_no_range_suits_them():
    x, y = examples(4, count=64)
    x[0, 3] = 1e5  # This stretches the input's range, so that all else rounds to zero.
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.set_weights([np.eye(4, 3), np.zeros(3)])
    run = fitted(keras, model, (x, y), validation=(x[1:], y[1:]))
    note = note_of(run.export(format="litert_int8"))
    assert note["quantised"] == "weights" and note["scores"]["accuracy"] > 0.9


def test_int8_that_loses_much_of_the_score_is_refused():
    x, y = examples(400, count=64)
    x[:, -1] = 0
    kernel = np.eye(400, 3)
    kernel[-1] = 1e5  # This stretches the weights' range, so that all others round to zero.
    model = keras.Sequential([keras.Input((400,)), keras.layers.Dense(3)])
    model.set_weights([kernel, np.zeros(3)])
    run = fitted(keras, model, (x, y))
    with pytest.raises(ConfigError, match=r"takes validation/accuracy from .* more than 5%"):
        run.export(format="litert_int8")
    assert not Path("run/export").exists()

    note = note_of(run.export(format="litert_int8", accept_changes=True))
    assert note["scores"]["accuracy"] < 0.6 and "Quantising" in note["accepted_changes"][0]


def test_a_model_whose_own_predict_scales_its_input_is_refused():
    class Scaling(keras.Sequential):
        def predict(self, x, **options):
            return super().predict(x / 255, **options)

    run = fitted(keras, Scaling([keras.Input((4,)), keras.layers.Dense(3)]), examples(4))
    with pytest.raises(ConfigError, match=r"Scaling\.predict gives other results"):
        run.export(format="litert")


def test_int8_needs_a_validation_split():
    run = fitted(keras, mlp(keras), examples(4), validation=None)
    with pytest.raises(ConfigError, match="cannot be measured, since the run has no validation"):
        run.export(format="litert_int8")


def test_a_stateful_rnn_is_exported_from_a_state_of_zeros():
    kind = kinds.stateful_rnn(keras, random=False)
    kind.model.compile("sgd", "mse")
    data = kinds.batches(kind.data)
    run = controller.fit(kind.model, data, validation_data=data, model_dir="run", verbose=0).run
    for name in ("saved_model", "keras", "litert"):
        note = note_of(run.export(format=name))
        assert note["scores"] == pytest.approx(note["checkpoint_scores"], abs=1e-5)
    with pytest.raises(ConfigError, match="ONNX has no variables"):
        run.export(format="onnx")


def test_without_the_extra_onnx_says_how_to_install_it(trained, launch, monkeypatch):
    trained()
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "tf2onnx" else find_spec(name)
    )
    assert "pip install '.[onnx]'" in launch(mode="export", export_format="onnx", expect=2).err
