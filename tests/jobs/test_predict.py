"""Predictions, against the model called by hand."""

import csv
import os
from pathlib import Path

import gin
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import controller
from controller.engine.evaluation.predictor import Predictor
from controller.errors import ConfigError
from tests import toy
from tests.data.test_file_sources import write_classes

FEATURES, LABELS = toy.examples(23, len("validation"))
READERS = {
    "jsonl": lambda path: pd.read_json(path, lines=True),
    "csv": pd.read_csv,
    "parquet": pd.read_parquet,
}


@gin.configurable
class WithNewData(toy.Toy):
    def build_inputs(self, split, context):
        new = tf.data.Dataset.from_tensor_slices(FEATURES).batch(context.batch_size)
        broken = new.map(
            lambda rows: tf.ensure_shape(
                tf.py_function(_fail_if_short, [rows], tf.float32), rows.shape
            )
        )
        known = {
            "new": new,
            "wrapped": new.map(lambda x: (x,)),
            "endless": new.repeat(),
            "broken": broken,
        }
        return known[split] if split in known else super().build_inputs(split, context)


@gin.configurable
class WithNamedPredictions(WithNewData):
    def build_predictions(self, outputs):
        is_first = tf.argmax(outputs, axis=1) == 0
        return {"name": tf.where(is_first, "first", "other"), "logits": outputs}


@pytest.mark.parametrize("eager", [False, True])
def test_a_task_may_choose_what_is_written(launch, eager):
    launch(*toy.BARE, "Experiment.task = @WithNamedPredictions()", f"Experiment.eager = {eager}")
    logits = controller.Run("run").load_model()(FEATURES).numpy()
    for split in ("validation", "new"):
        launch(mode="predict", split=split, output="rows.csv", gin_file=None)
        table = pd.read_csv("rows.csv")
        assert list(table["outputs/name"] == "first") == list(logits.argmax(axis=1) == 0)
        np.testing.assert_allclose(table["outputs/logits/1"], logits[:, 1], atol=1e-5)
        assert ("loss" in table) == (split == "validation")


def _fail_if_short(rows):
    if len(rows) < 8:
        raise TimeoutError("the share is away")
    return rows


@pytest.mark.parametrize(
    ("extension", "feed"), zip(READERS, ["source", "dataset", "generator"], strict=True)
)
def test_a_row_an_example_with_its_own_loss(launch, extension, feed):
    launch(*toy.BARE, f"Toy.feed = {feed!r}")
    for _ in range(2):  # It replaces its own file.
        launch(mode="predict", split="validation", output=f"out/a.{extension}", gin_file=None)
    table, logits = (
        READERS[extension](f"out/a.{extension}"),
        controller.Run("run").load_model()(FEATURES),
    )
    outputs = (
        table[["outputs/0", "outputs/1"]] if extension == "csv" else np.stack(table["outputs"])
    )
    assert list(table["index"]) == list(range(23)) and os.listdir("out") == [f"a.{extension}"]
    np.testing.assert_allclose(outputs, logits, atol=1e-6)
    expected = np.log(np.exp(logits).sum(1)) - logits.numpy()[np.arange(23), LABELS]
    np.testing.assert_allclose(table["loss"], expected, atol=1e-6)


def test_without_labels_and_when_it_cannot(launch):
    launch(*toy.BARE, "Experiment.task = @WithNewData()", "CheckpointHook.every_steps = 10")
    run = controller.Run("run")
    for split in ("new", "wrapped"):
        table = READERS["jsonl"](run.predict(split, "latest:2"))
        assert list(table) == ["index", "outputs"]
        np.testing.assert_allclose(
            np.stack(table["outputs"]), run.load_model("latest:2")(FEATURES), atol=1e-6
        )
    flags = {"mode": "predict", "gin_file": None}
    Path("data.csv").write_text("index,age\n1,2\n")
    assert "holds no predictions" in launch(split="new", output="data.csv", expect=2, **flags).err
    assert ".parquet" in launch(split="new", output="a.xlsx", expect=2, **flags).err
    assert "never ends" in launch(split="endless", expect=2, **flags).err
    assert "needs --split" in launch(expect=2, **flags).err
    launch(split="broken", output="out/a.csv", expect=1, **flags)
    assert os.listdir("out") == []


def test_each_image_has_its_file(launch):
    write_classes("data", ["ant", "bee"], each=5)
    settings = "DATA_DIR = 'data'", "Experiment.train_steps = 2", "Experiment.jit_compile = False"
    launch(*settings, gin_file="digits.gin")
    run = controller.Run("run")
    found = [
        path
        for split in ("train", "validation")
        for path in READERS["jsonl"](run.predict(split))["source"]
    ]
    assert sorted(found) == sorted(str(path.absolute()) for path in Path("data").glob("*/*"))


TOKENS = np.array([[1, 2, 3], [2, 0, 0], [3, 1, 0]])


@gin.configurable
class PaddedTagger(toy.Toy):
    def build_model(self):
        layers = self.library.layers
        return self.library.Sequential([layers.Embedding(4, 3, mask_zero=True), layers.Dense(4)])

    def build_inputs(self, split, context):
        return controller.data.from_arrays(TOKENS, TOKENS, np.array([1.0, 2, 3]))

    def build_losses(self, labels, outputs):
        return controller.Weighted(super().build_losses(labels, outputs))


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_padding_counts_in_no_examples_loss(launch, library):
    launch(
        *toy.BARE,
        "Experiment.task = @PaddedTagger()",
        f"Toy.library = {library!r}",
        "Experiment.train_steps = 1",
    )
    table = READERS["jsonl"](controller.Run("run").predict("validation"))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
        TOKENS, np.array(list(table["outputs"]))
    )
    expected = np.ma.array(losses, mask=TOKENS == 0).mean(axis=1)
    np.testing.assert_allclose(table["loss"], expected, atol=1e-6)


TEXTS = ["=1+1", "+x", "-2+3", "@a", "\t=b", 'a,"b"\nc', "é"]


@gin.configurable
class WithItsOwnStep(toy.Toy):
    def build_metrics(self, training):
        return []

    def validation_step(self, inputs, model):
        features, _ = inputs
        rows = tf.range(tf.shape(features)[0])
        outputs = {
            "text": tf.gather(TEXTS, rows % 7),
            "some": tf.ragged.range(rows % 3),
            "=x": features[:, 0] / 0,
        }
        return {"loss": tf.reduce_mean(features), "outputs": outputs}


@pytest.mark.parametrize("library", toy.LIBRARIES.values(), ids=toy.LIBRARIES)
def test_a_step_that_changes_the_features_must_return_its_outputs(library):
    class Scaling(toy.Toy):
        def __init__(self, prepare):
            self.prepare = prepare

        def validation_step(self, inputs, model):
            return {"score": tf.reduce_mean(model(self.prepare(inputs[0])))}

    model = library.Sequential([library.Input((4,)), library.layers.Dense(2)])
    spec = (tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64))
    for given in (spec, spec[0]):
        with pytest.raises(ConfigError, match="changes the features"):
            Predictor(Scaling(lambda features: features / 255), model, given, spec)
    found = Predictor(Scaling(tf.identity), model, spec[0], spec).function(FEATURES)
    np.testing.assert_allclose(found["outputs"], model(FEATURES), atol=1e-6)


def test_a_tasks_own_step_with_text_ragged_and_infinite_outputs(launch):
    launch(*toy.BARE, "Experiment.task = @WithItsOwnStep()", "Experiment.eval_batch_size = 21")
    run = controller.Run("run")
    with open(run.predict("validation", output="a.csv"), newline="", encoding="utf-8") as file:
        found = list(csv.DictReader(file))
    assert [row["outputs/text"] for row in found[:7]] == [f"'{t}" for t in TEXTS[:5]] + TEXTS[5:]
    assert [row["outputs/some"] for row in found[:3]] == ["[]", "[0]", "[0, 1]"]
    np.testing.assert_allclose([float(row["loss"]) for row in found], FEATURES.mean(1), atol=1e-6)
    first = READERS["jsonl"](run.predict("validation"))["outputs"][0]
    assert first == {"text": "=1+1", "some": [], "=x": None}
    assert list(
        pd.read_parquet(run.predict("validation", output="a.parquet"))["outputs"][2]["some"]
    ) == [0, 1]


@gin.configurable
class Squaring(toy.Toy):
    def __init__(self, library="keras", habit=""):
        super().__init__(library)
        self.habit, self.tracker = habit, self.library.metrics.Mean()

    def build_model(self):
        k = self.library
        first = {
            "one size": [k.Input((4,), batch_size=8)],
            "in-batch": [k.Input((4,)), k.layers.Lambda(lambda x: tf.reshape(x, [8, 4]), (4,))],
            "stateful": [k.layers.Reshape((4, 1)), k.layers.GRU(2, stateful=True)],
        }
        return k.Sequential([*first.get(self.habit, [k.Input((4,))]), k.layers.Dense(2)])

    def build_inputs(self, split, context):
        examples = tf.data.Dataset.from_tensor_slices(toy.examples(24, len(split)))
        return examples.batch(context.batch_size, drop_remainder=True)

    def build_metrics(self, training):
        return []

    def validation_step(self, inputs, model):
        outputs = model(inputs[0])
        self.tracker.update_state(tf.reduce_mean(outputs**2))
        return {"loss": self.tracker.result(), "outputs": outputs}


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_step_that_returns_a_running_mean_gives_each_examples_loss(launch, library):
    launch(*toy.BARE, "Experiment.task = @Squaring()", f"Squaring.library = {library!r}")
    table = READERS["jsonl"](controller.Run("run").predict("validation"))
    expected = np.square(list(table["outputs"])).mean(axis=1)
    np.testing.assert_allclose(table["loss"], expected, atol=1e-6)


@pytest.mark.launches
@pytest.mark.parametrize("library", toy.LIBRARIES.values(), ids=toy.LIBRARIES)
def test_after_fit_each_example_has_its_own_loss(library):
    model = library.Sequential([library.Input((4,)), library.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    x, y = FEATURES, LABELS.astype("f4")[:, None]
    history = controller.fit(model, x, y, batch_size=8, validation_data=(x, y), model_dir="run")
    table = READERS["jsonl"](history.run.predict("validation"))
    np.testing.assert_allclose(table["loss"], np.square(model(x) - y)[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("habit", "size", "why"),
    [
        ("one size", 8, "the model was built for batches of 8"),
        ("stateful", 1, "a stateful RNN"),
        ("in-batch", 8, "the step fails on a batch of one: ValueError: Cannot reshape"),
    ],
)
def test_a_step_that_needs_its_batch_gives_outputs_and_says_why_no_loss(launch, habit, size, why):
    sizes = (f"Experiment.{name} = {size}" for name in ("batch_size", "eval_batch_size"))
    launch(*toy.BARE, "Experiment.task = @Squaring()", f"Squaring.habit = {habit!r}", *sizes)
    result = launch(mode="predict", split="validation", output="a.jsonl", gin_file=None)
    assert f"no loss, since {why}" in result.err
    table, model = READERS["jsonl"]("a.jsonl"), controller.Run("run").load_model()
    for layer in model.layers:
        if getattr(layer, "stateful", False):
            layer.reset_state()
    batches = toy.examples(24, len("validation"))[0].reshape(-1, size, 4)
    assert "loss" not in table
    np.testing.assert_allclose(list(table["outputs"]), np.vstack([*map(model, batches)]), atol=1e-5)
