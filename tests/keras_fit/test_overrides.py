"""Models with a `fit`, `evaluate` or `predict` of their own. `make test-hub` has real KerasHub."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.fingerprints import graphs
from controller.keras_fit.overrides import given_data, methods
from tests.fitting import (
    assert_as_in_keras,
    assert_resumes,
    by_us,
    forget_this_process,
    network,
    table,
)

X, Y = table()
TEXTS = [f"{word} zebra{number}" for number, word in enumerate(["good", "bad"] * 5)]
LABELS = np.array([1, 0] * 5)
both_libraries = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


def with_methods(k=keras, **own):
    """Returns a `network` whose class has these methods. Each takes `super()` after `self`."""

    def as_method(function):
        return lambda self, *args, **kwargs: function(self, super(kind, self), *args, **kwargs)

    kind = type("Own", (k.Sequential,), {name: as_method(each) for name, each in own.items()})
    return of_class(kind, k)


def of_class(kind, k=keras):
    plain = network(k)
    model = kind([k.Input((4,)), *plain.layers])
    model.compile(plain.optimizer, plain.loss)
    return model


def outputs_in(path):
    return np.array([json.loads(line)["outputs"] for line in Path(path).read_text().splitlines()])


class Pipeline(keras.Model):
    """It is written as KerasHub's PipelineModel is."""

    def __init__(self, *args, **kwargs):
        Pipeline.__bases__ = (keras.Model,)
        super().__init__(*args, **kwargs)

    def batches(self, *arrays, batch_size):
        rows = tf.data.Dataset.from_tensor_slices(keras.utils.pack_x_y_sample_weight(*arrays))
        return rows.batch(batch_size or 32).map(self.preprocess_samples).prefetch(1)

    def fit(self, x, y, batch_size=None, validation_data=None, **kwargs):
        train = self.batches(x, y, batch_size=batch_size)
        validation = self.batches(*validation_data, batch_size=batch_size)
        return super().fit(x=train, y=None, batch_size=None, validation_data=validation, **kwargs)

    def evaluate(self, x, y, batch_size=None, **kwargs):
        if kwargs.get("_use_cached_eval_dataset"):
            return super().evaluate(x=x, y=y, batch_size=batch_size, **kwargs)
        return super().evaluate(self.batches(x, y, batch_size=batch_size), **kwargs)

    def predict(self, x, batch_size=None, **kwargs):
        return super().predict(self.batches(x, batch_size=batch_size), **kwargs)


class TextClassifier(Pipeline):
    def __init__(self):
        counts = keras.Input((3,))
        super().__init__(counts, keras.layers.Dense(2, "softmax")(counts))
        self.preprocessor = keras.layers.TextVectorization(
            vocabulary=["good", "bad"], output_mode="count"
        )
        self.compile(keras.optimizers.SGD(0.5, 0.9), "sparse_categorical_crossentropy")

    def preprocess_samples(self, x, y=None):
        return keras.utils.pack_x_y_sample_weight(tf.cast(self.preprocessor(x), tf.float32), y)


def test_a_model_like_keras_hubs_trains_resumes_predicts_and_exports_on_raw_text():
    returned = []

    def program(fit):
        keras.utils.set_random_seed(0)
        model = TextClassifier()
        validation = TEXTS[:3], LABELS[:3]
        history = fit(model, TEXTS, LABELS, 4, epochs=2, validation_data=validation)
        returned[:] = model, history
        return model, history

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))
    model, history = returned
    texts = ["bad bad news", "good"] * 20
    expected = model.predict(texts, verbose=0)
    np.testing.assert_array_equal(history.run.predict(texts), expected)
    exported = tf.saved_model.load(history.run.export())
    np.testing.assert_allclose(exported.serve(tf.constant(texts)), expected, atol=1e-6)
    rows = outputs_in(history.run.predict("validation"))
    np.testing.assert_allclose(rows, model.predict(TEXTS[:3], verbose=0), atol=1e-6)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"zebra" in path.read_bytes()]


@both_libraries
def test_own_fit_and_evaluate_run_as_in_keras(k):
    calls = []

    class Own(k.Sequential):
        def fit(self, x, y, scale, *, seed, **kwargs):
            calls.append((scale, seed, sorted(kwargs.keys() - {"verbose"})))
            first = super().fit(x * scale, y, shuffle=False, **kwargs)
            second = super().fit(x, y, shuffle=False)
            return first, second

        def evaluate(self, x, y, **kwargs):
            calls.append((len(x), kwargs["batch_size"]))
            logs = super().evaluate(x, y, **kwargs)
            loss = super().evaluate(x, y, **kwargs | {"return_dict": False})
            return {"loss": logs["loss"] + 1, "twice": 2 * loss, "sum": float(x.sum())}

    def program(fit):
        model = of_class(Own, k)
        first, second = fit(model, X, Y, 3, seed=7, batch_size=8, epochs=2, validation_split=0.2)
        assert type(model) is Own and model.history is second
        return model, first

    assert "val_twice" in assert_as_in_keras(program)[1]
    in_keras = [(3, 7, ["batch_size", "epochs", "validation_split"]), (5, 8), (5, 8)]
    assert calls == 2 * in_keras


@pytest.mark.parametrize(("k", "way"), [(keras, "sets a flag"), (tf_keras, "scores other data")])
def test_an_evaluate_that_our_traced_step_cannot_serve(k, way):
    class Own(k.Sequential):
        factor = 1.0

        def test_step(self, data):
            return super().test_step((data[0] * self.factor, data[1]))

        def evaluate(self, x, y, **kwargs):
            if way == "scores other data":
                return super().evaluate(x.astype(float), y, return_dict=True, verbose=0)
            self.factor = 2.0
            logs = super().evaluate(x, y, **kwargs)
            self.factor = 1.0
            return logs

    def program(fit):
        model = of_class(Own, k)
        x = X[:5].astype(str).astype(object) if way == "scores other data" else X[:5]
        return model, fit(model, X, Y, shuffle=False, validation_data=(x, Y[:5]))

    assert_as_in_keras(program)


@both_libraries
def test_an_evaluate_that_reaches_keras_scores_rightly_on_replicas(k):
    def evaluate(self, parent, x, y, **kwargs):
        return parent.evaluate(x / 4, y, batch_size=8, return_dict=True, verbose=0)

    def program(fit):
        with tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"]).scope():
            model = with_methods(k, evaluate=evaluate)
        validation = table(10, seed=1)
        history = fit(model, *table(24), 8, epochs=2, shuffle=False, validation_data=validation)
        history.history["afterwards"] = [model.evaluate(*validation)["loss"]]
        return model, history

    assert_as_in_keras(program)


def test_a_callback_that_evaluates_scores_rightly_on_replicas():
    class Scoring(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["mine"] = self.model.evaluate(*table(10, seed=1), batch_size=8, verbose=0)

    def program(fit):
        with tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"]).scope():
            model = network()
        return model, fit(model, *table(24), 8, epochs=2, shuffle=False, callbacks=[Scoring()])

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))


def test_a_loss_scale_optimizer_of_tf_keras_trains():
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam())
    assert by_us(network(tf_keras, optimizer=optimizer), X, Y).history["loss"]


def test_an_own_score_can_be_the_objective_and_an_edit_of_it_is_seen():
    def train(factor):
        def evaluate(self, parent, **kwargs):
            logs = parent.evaluate(**kwargs)
            return logs | {"cost": factor * logs["loss"]}

        model = with_methods(evaluate=evaluate)
        return by_us(model, X, Y, validation_data=(X, Y), best_metric="val_cost", best_mode="min")

    history = train(3)
    assert history.run.evaluate()["validation/cost"] == history.history["val_cost"][-1]
    forget_this_process()
    with pytest.raises(controller.ConfigError, match="a metric of the 'validation' split"):
        train(4)


@both_libraries
def test_predictions_and_the_export_have_what_predict_does_before_and_after(k):
    def predict(self, parent, x):
        return parent.predict(x / 2)[:, :2] * 100

    model = with_methods(k, predict=predict)
    run = by_us(model, X, Y, validation_split=0.2).run
    expected = model.predict(X)
    np.testing.assert_allclose(outputs_in(run.predict("validation")), expected[-5:], rtol=1e-5)
    exported = tf.saved_model.load(run.export())
    np.testing.assert_allclose(exported.serve(X.astype("float32")), expected, rtol=1e-5)


def test_an_edit_of_a_setting_that_evaluate_reads_is_seen():
    class Own(keras.Sequential):
        calls = 0

        def evaluate(self, **kwargs):
            self.calls += 1
            logs = super().evaluate(**kwargs)
            return logs | {"cost": self.prices[0] * logs["loss"]}

    def train(price):
        forget_this_process()
        model = of_class(Own)
        model.prices = [price]
        return by_us(model, X, Y, validation_data=(X, Y)).history

    assert train(3) == train(3)
    with pytest.raises(controller.ConfigError, match="a metric of the 'validation' split"):
        train(4)


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_split_that_fit_prepared_otherwise_is_predicted_as_predict_would(split):
    def fit(self, parent, x, y, **kwargs):
        return parent.fit(x / 4 + 0.1, y, **kwargs)

    def predict(self, parent, x):
        return parent.predict(x / 4)

    model = with_methods(fit=fit, predict=predict)
    run = by_us(model, X, Y, validation_data=(X, Y)).run
    np.testing.assert_allclose(outputs_in(run.predict(split)), model.predict(X), atol=1e-6)


def test_what_no_checkpoint_or_graph_can_hold_is_refused():
    def fit(self, parent, *args):
        history = parent.fit(*args)
        self.weights[-1].assign([9, 0, 0])
        return history

    def predict(self, parent, x):
        return np.argmax(parent.predict(x), axis=-1)

    run = by_us(with_methods(fit=fit, predict=predict), X, Y).run
    with pytest.raises(controller.ConfigError, match=r"Own\.fit changed the weights after"):
        run.predict(X)
    with pytest.raises(controller.ConfigError, match=r"Own\.predict cannot go into a SavedModel"):
        run.export("latest")
    assert outputs_in(run.predict("train", "latest")).shape == (len(X),)


def test_what_a_pipeline_caches_in_a_table_is_no_change_of_it():
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "")

    @tf.function
    def cached(key):
        found = seen.lookup(key)
        seen.insert(key, "word")
        return found

    traced = cached.get_concrete_function(tf.TensorSpec([], tf.int64))
    at_first = graphs.describe(traced, {}).whole
    traced(tf.constant(1, tf.int64))
    assert graphs.describe(traced, {}).whole == at_first


def test_a_sample_is_taken_from_any_data():
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).prefetch(1).cache()
    mixed = pd.DataFrame(X).astype({0: bool})
    for data in (X, X.tolist(), mixed, tf.sparse.from_dense(X), dataset):
        sample = given_data.sample_of(data)
        assert (sample.shape, sample.dtype) == ((2, 4), tf.float32)
    assert len(list(dataset)) == 3


class OwnLoop(keras.Sequential):
    def fit(self, x, y):
        raise AssertionError("It must be refused before it trains.")


class ReturnsEarly(keras.Sequential):
    def fit(self, x, y):
        return self.train(x, y) if self.name == "another" else None

    def train(self, x, y):
        return super().fit(x, y)


class CallsUs(ReturnsEarly):
    def fit(self, x, y):
        return controller.fit(self, x, y, model_dir="run")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (OwnLoop, r"OwnLoop\.fit does not call super\(\)\.fit"),
        (ReturnsEarly, r"ReturnsEarly\.fit returned without calling super\(\)\.fit"),
        (CallsUs, r"CallsUs\.fit calls controller\.fit"),
    ],
)
def test_a_fit_that_does_not_reach_keras_is_refused(kind, message):
    model = of_class(kind)
    with pytest.raises(controller.ConfigError, match=message):
        by_us(model, X, Y)
    assert type(model) is kind and not Path("run").exists()


def test_a_keras_task_refuses_an_own_fit():
    with pytest.raises(controller.ConfigError, match=r"Train it with controller\.fit"):
        controller.KerasTask(of_class(ReturnsEarly), (X, Y)).build_model()


@both_libraries
def test_an_intercepted_model_saves_as_itself_and_no_other_is_affected(k):
    @k.saving.register_keras_serializable(package="tests")
    class Own(k.Sequential):
        calls = 0

        def predict(self, x):
            type(self).calls += 1
            return super().predict(x, verbose=0)

    model = of_class(Own, k)
    config = k.saving.serialize_keras_object(model)
    with methods.intercepting(model, "predict", lambda x, verbose: type(model)):
        assert model.predict(X) is Own
        assert k.saving.serialize_keras_object(model) == config
        model.save("model.keras")
        assert type(type(model).from_config(model.get_config())) is Own
        assert of_class(Own, k).predict(X).shape == (len(X), 3)
    assert type(model) is type(k.models.load_model("model.keras")) is Own
    assert Own.calls == 2
