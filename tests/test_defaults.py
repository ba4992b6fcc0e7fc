"""With default settings a result is right, or the launch is refused with the remedy."""

import re
from pathlib import Path

import gin
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.engine.evaluation import eval_progress
from controller.loop.orbit_adapters import check_split_name
from controller.support.layout import Name
from tasks.tabular import Table
from tests import toy, trainers
from tests.fitting import by_us
from tests.helpers import ROOT, served

X = np.random.RandomState(0).normal(size=(24, 4)).astype("float32")


def train(task, steps=1, **settings):
    settings = {"train_steps": steps, "batch_size": 8, "jit_compile": False} | settings
    return controller.train(controller.Experiment(task=task, **settings), "run")


def test_no_split_takes_a_name_that_the_manual_lists_in_a_run():
    listing = (ROOT / "docs/run-directory.md").read_text().split("```")[1]
    columns = (line[:36] for line in listing.strip().splitlines())
    names = {
        name.partition("/")[0] for line in columns for name in re.split(r"[,\s]+", line) if name
    }
    assert set(Name) <= names
    for name in {*names, "Fits"} - {"validation"}:
        with pytest.raises(controller.ConfigError):
            check_split_name(name)


class TwoHeads(controller.Task):
    def __init__(self, k, pack):
        self.k, self.pack = k, pack

    def build_model(self):
        inputs = self.k.Input((4,))
        return self.k.Model(inputs, self.pack([self.k.layers.Dense(1)(inputs) for _ in "ab"]))

    def build_inputs(self, split, context):
        return controller.data.from_arrays(X, self.pack([X[:, :1], X[:, 1:2] + 5]))

    def build_losses(self, labels, outputs):
        return tf.add_n(
            tf.nest.flatten(tf.nest.map_structure(tf.math.squared_difference, labels, outputs))
        )

    def build_metrics(self, training):
        return [self.k.metrics.MeanAbsoluteError(name="mae")]


@pytest.mark.launches
@pytest.mark.parametrize(
    ("k", "pack", "names"),
    [
        (keras, tuple, ["output_0", "output_1"]),
        (tf_keras, lambda parts: dict(zip("ab", parts, strict=True)), "ab"),
    ],
)
def test_a_stock_metric_gives_a_figure_for_each_head(k, pack, names):
    train(TwoHeads(k, pack))
    run = train(TwoHeads(k, pack), 2)
    outputs, scores = tf.nest.flatten(run.load_model("latest")(X)), run.history("validation")
    for name, labels, found in zip(names, [X[:, :1], X[:, 1:2] + 5], outputs, strict=True):
        assert scores[f"{name}_mae"].iloc[-1] == pytest.approx(np.abs(labels - found).mean())
    assert "mae" not in scores and f"{names[0]}_mae" in run.history()


class Echo(controller.Task):
    TOKENS = np.array([[1, 2, 3, 4, 0, 0], [4, 3, 0, 0, 0, 0]] * 8)

    def __init__(self, k, finish):
        self.k, self.finish = k, finish

    def build_model(self):
        return self.k.Sequential(
            [self.k.layers.Embedding(5, 4, mask_zero=True), self.k.layers.Dense(5)]
        )

    def build_inputs(self, split, context):
        return controller.data.from_arrays(self.TOKENS, self.TOKENS)

    def build_losses(self, labels, outputs):
        return self.finish(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs))

    @tf.function
    def validation_step(self, inputs, model):
        return super().validation_step(inputs, model)


@pytest.mark.launches
@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_mask_applies_to_a_plain_loss_unless_the_task_has_reduced_it(k, is_reduced):
    task = Echo(k, lambda losses: tf.reduce_sum(losses, axis=1) if is_reduced else losses)
    outcome = trainers.train(task, steps=0)
    logits = outcome.model(Echo.TOKENS).numpy()
    losses = keras.losses.sparse_categorical_crossentropy(Echo.TOKENS, logits, True).numpy()
    expected = losses.sum(axis=1).mean() if is_reduced else losses[Echo.TOKENS > 0].mean()
    assert outcome.scores["loss"] == pytest.approx(expected, abs=1e-5) and not outcome.err


def stateful(self):
    layers = keras.layers.Reshape((4, 1)), keras.layers.GRU(2, stateful=True)
    return keras.Sequential([keras.Input((4,), batch_size=4), *layers])


def writing_to_a_table(self, inputs, model, optimizer):
    with tf.init_scope():
        self.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    self.seen.insert(inputs[1], inputs[1])
    return controller.Task.train_step(self, inputs, model, optimizer)


def unscaled(self, inputs, model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(self.build_losses(inputs[1], model(inputs[0])))
    optimizer.apply(tape.gradient(loss, model.trainable_variables))
    return {"loss": loss}


def weighted_in_a_branch(self, inputs, model):
    def step():
        return controller.Task.validation_step(self, (*inputs, inputs[1]), model)["loss"]

    return {"loss": tf.cond(tf.size(inputs[1]) > 0, step, lambda: 0.0)}


REFUSED = {
    "have broadcast": (
        {
            "build_model": lambda self: keras.Sequential([keras.layers.Dense(1)]),
            "build_losses": lambda self, labels, outputs: tf.cast(labels, tf.float32) - outputs,
        },
        {},
    ),
    "named 'loss'": (
        {"build_metrics": lambda self, training: [keras.metrics.SparseCategoricalAccuracy("loss")]},
        {},
    ),
    "stateful RNN": (
        {"build_model": stateful},
        {"solver": controller.Solver(accumulation_steps=2)},
    ),
    "mutable lookup table": ({"train_step": writing_to_a_table}, {}),
    "scale_loss": ({"train_step": unscaled}, {"precision": "float16"}),
    "depend on the batch size": ({"validation_step": weighted_in_a_branch}, {}),
}


@pytest.mark.launches
@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_give_a_wrong_result_is_refused_before_anything_is_written(cause):
    methods, settings = REFUSED[cause]
    with pytest.raises(controller.ConfigError, match=cause):
        train(type("Mistaken", (toy.Toy,), methods)(stochastic=False), **settings)
    assert not Path("run").exists()


@pytest.mark.launches
def test_a_loss_on_shifted_outputs_needs_weights_of_its_own():
    with pytest.raises(controller.ConfigError, match="padding would count"):
        train(Echo(keras, lambda losses: losses[:, 1:]))


def regression():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.launches
@pytest.mark.parametrize("fix", [None, "one order", "cache"])
def test_a_split_of_a_shuffle_is_refused_if_each_epoch_deals_it_anew(fix):
    rows = tf.data.Dataset.from_tensor_slices((X, X[:, :1]))
    rows = rows.shuffle(24, seed=1, reshuffle_each_iteration=fix != "one order")
    rows = rows.cache() if fix == "cache" else rows
    data = {"x": rows.skip(8).shuffle(9).batch(4), "validation_data": rows.take(8).batch(4)}
    if fix:
        assert by_us(regression(), **data).epoch == [0]
    else:
        with pytest.raises(controller.ConfigError, match="reshuffle_each_iteration=False"):
            by_us(regression(), **data)


@pytest.mark.launches
def test_a_split_by_two_filters_that_draw_is_refused():
    rows = tf.data.Dataset.from_tensor_slices((X, X[:, :1]))
    training = rows.filter(lambda x, y: tf.random.uniform([], seed=1) < 0.7)
    validation = rows.filter(lambda x, y: tf.random.uniform([], seed=1) >= 0.7)
    with pytest.raises(controller.ConfigError, match="filters with random draws"):
        by_us(regression(), training.batch(4), validation_data=validation.batch(4))


@pytest.mark.launches
@pytest.mark.parametrize("split", ["by place", "by value", "from a cache"])
def test_a_fixed_split_may_be_thinned_at_random(split):
    def thinned(part):
        return part.filter(lambda x, y: tf.random.uniform([]) < 0.99)

    rows = tf.data.Dataset.from_tensor_slices((X, X[:, :1]))
    if split == "by place":
        parts = map(thinned, [rows.skip(4), rows.take(4)])
    elif split == "by value":
        middle = float(np.median(X[:, 0]))
        sides = [rows.filter(lambda x, y: y[0] < middle), rows.filter(lambda x, y: y[0] >= middle)]
        parts = map(thinned, sides)
    else:
        pool = thinned(rows).cache()
        list(pool)
        parts = [pool.skip(4), pool.take(4)]
    training, validation = (part.batch(4) for part in parts)
    assert by_us(regression(), training, validation_data=validation).history["val_loss"]


def test_an_evaluation_that_never_ends_is_refused_or_ends_at_the_limit(launch, monkeypatch):
    @gin.configurable
    class Endless(toy.Toy):
        def __init__(self, is_hidden):
            super().__init__(stochastic=False)
            self.is_hidden = is_hidden

        def build_inputs(self, split, context):
            batches = tf.data.Dataset.from_tensors(toy.examples(2, 0))
            if self.is_hidden:
                return tf.data.Dataset.range(1).flat_map(lambda _: batches.repeat())
            return batches.repeat().filter(lambda x, y: True)

    monkeypatch.setattr(eval_progress, "MAX_BATCHES", 50)
    task = "Experiment.task = @Endless()"
    assert "eval_steps" in launch(task, "Endless.is_hidden = False", expect=2).err
    assert not Path("run").exists()
    message = launch(task, "Endless.is_hidden = True", expect=2).err
    assert "not ended after 50 batches" in message and "EvalHook.eval_steps" in message
    launch(task, "Endless.is_hidden = True", "EvalHook.eval_steps = 60")


@pytest.mark.launches
def test_with_accumulation_the_model_never_sees_more_than_a_microbatch():
    sizes = []

    class Noting(keras.layers.Layer):
        def call(self, x):
            noted = tf.numpy_function(lambda x: sizes.append(len(x)) or x, [x], x.dtype)
            return tf.ensure_shape(noted, x.shape)

    class Accumulating(toy.Toy):
        def build_model(self):
            return keras.Sequential([Noting(), keras.layers.Dense(2)])

    solver = controller.Solver(accumulation_steps=4)
    train(Accumulating(train_size=64, eval_size=64), batch_size=64, solver=solver)
    assert max(sizes) == 16


def subclassed(k):
    class Pooling(k.Model):
        def __init__(self):
            super().__init__()
            self.convolution = k.layers.Conv1D(1, 2)

        def call(self, x):
            return tf.reduce_mean(self.convolution(x), axis=1)

    return Pooling()


def with_an_open_input(k):
    layers = k.layers.Conv1D(1, 2), k.layers.GlobalAveragePooling1D()
    return k.Sequential([k.Input((None, 1)), *layers])


def with_no_input(k):
    return k.Sequential([k.layers.Conv1D(1, 2), k.layers.GlobalAveragePooling1D()])


@pytest.mark.launches
@pytest.mark.parametrize(
    ("k", "make"),
    [
        (tf_keras, with_an_open_input),
        (keras, with_no_input),
        (tf_keras, with_no_input),
        (keras, subclassed),
    ],
)
def test_an_export_takes_every_length_that_the_model_takes(k, make):
    (model := make(k)).compile("sgd", "mse")
    export = by_us(model, X[..., None], X[:, :1]).run.export()
    longer = X[:2].reshape(1, 8, 1)
    np.testing.assert_allclose(served(export, longer), model(longer), atol=1e-6)


def test_copies_of_a_row_fall_on_one_side_of_a_tables_split():
    draws = np.random.RandomState(0)
    rows = pd.DataFrame({"a": draws.normal(size=60), "b": draws.normal(size=60)})
    rows["coin"] = draws.choice(["heads", "tails"], 60)
    pd.concat([rows] * 5).sample(frac=1, random_state=0).to_csv("table.csv", index=False)
    table = Table("table.csv", "coin")
    splits = [table.rows(split) for split in ("train", "validation", "test")]
    values = [set(table.features["a"][each]) for each in splits]
    assert sum(map(len, values)) == 60 and [each.sum() for each in splits] == [210, 45, 45]
    assert len(table.source("train")) == 210


@pytest.mark.launches
def test_a_loss_with_as_many_classes_as_there_are_positions_is_not_masked():
    class Pooled(Echo):
        def build_model(self):
            return keras.Sequential([keras.layers.Embedding(5, 6, mask_zero=True)])

        def build_losses(self, labels, outputs):
            return tf.reduce_sum(outputs, axis=1) ** 2

    outcome = trainers.train(Pooled(keras, None), steps=0)
    expected = np.mean(np.sum(outcome.model(Echo.TOKENS), axis=1) ** 2)
    assert outcome.scores["loss"] == pytest.approx(expected, rel=1e-5)


def test_natural_repeats_in_a_table_are_shared_out():
    draws = np.random.RandomState(0)
    cities = [f"c{number}" for number in draws.randint(150, size=6000)]
    pd.DataFrame({"city": cities, "y": draws.randint(2, size=6000)}).to_csv("table.csv")
    table = Table("table.csv", "y")
    seen = [set(table.features["city"][table.rows(split)]) for split in ("validation", "train")]
    assert seen[0] <= seen[1]
