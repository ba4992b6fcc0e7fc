"""Marked rows, names and secrets are planted in runs. Nothing that is handed over has them."""

import json
import re
import shutil
import stat
import zipfile
from pathlib import Path

import gin
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import controller
from controller.policy import space
from controller.support import secrets
from tests import toy
from tests.fitting import Crash, CrashAfter, by_us, forget_this_process
from tests.helpers import assert_identical, contents, flip_a_byte, tensors

NO_XLA = "Experiment.jit_compile = False"
ROWS = np.random.RandomState(7).normal(size=(40, 4)).astype("float32")
LABELS = (ROWS[:, 0] > 0).astype("int64")


def every_byte(folder="."):
    found = list(contents(folder).values())
    for path in Path(folder).rglob("*.keras"):
        with zipfile.ZipFile(path) as archive:
            found += map(archive.read, archive.namelist())
    return b"\n".join(found)


def count_rows(folder="."):
    found = every_byte(folder)
    return sum(row.tobytes() in found for row in ROWS)


def sliced():
    return tf.data.Dataset.from_tensor_slices((ROWS, LABELS))


def endless():
    while True:
        yield ROWS[:8], LABELS[:8]


def classifier():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


PIPELINES = {
    "shuffle": lambda: sliced().shuffle(40, seed=1).batch(8).prefetch(2),
    "cache": lambda: sliced().cache().batch(8),
}
INPUTS = {
    "arrays": lambda: {"x": ROWS, "y": LABELS},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 3},
    **{name: lambda make=make: {"x": make()} for name, make in PIPELINES.items()},
}


@pytest.mark.launches
@pytest.mark.parametrize("kind", INPUTS)
def test_a_finished_fit_and_its_exports_hold_no_row(kind):
    history = by_us(classifier(), **INPUTS[kind](), epochs=2, validation_data=(ROWS, LABELS))
    history.run.export()
    history.run.export(format="keras")
    assert count_rows() == 0


class Marked(toy.Toy):
    """The smallest Task that can read the marked rows."""

    def __init__(self, pipeline):
        super().__init__(eval_splits=())
        self._pipeline = pipeline

    def build_model(self):
        return keras.Sequential([keras.layers.Dense(2, use_bias=False)])

    def build_inputs(self, split, context):
        return self._pipeline()

    def build_metrics(self, training):
        return []


def train(pipeline, steps, model_dir="run", crash_at=()):
    hooks = [controller.CheckpointHook(every_steps=3), CrashAfter(at_steps=crash_at)]
    solver = controller.Solver(optimizer="sgd", learning_policy="constant")
    settings = {"train_steps": steps, "batch_size": 8, "jit_compile": False, "solver": solver}
    return controller.train(
        controller.Experiment(task=Marked(pipeline), hooks=hooks, **settings), model_dir
    )


@pytest.mark.launches
@pytest.mark.parametrize("kind", PIPELINES)
def test_only_an_unfinished_run_holds_rows_in_a_folder_of_the_owners(kind):
    with pytest.raises(Crash):
        train(PIPELINES[kind], 12, crash_at=[8])
    assert count_rows("run") == count_rows("run/positions") > 0
    shutil.copytree("run", "others", ignore=shutil.ignore_patterns("positions"))
    assert count_rows("others") == 0
    private = [Path("run/positions"), *contents("run/positions")]
    assert not any(each.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for each in private)
    train(PIPELINES[kind], 12).export()
    assert count_rows("run") == 0 and not Path("run/positions").exists()


RESUMED = {
    **PIPELINES,
    "a cached shuffle": lambda: sliced().shuffle(9, seed=1).cache().shuffle(5, seed=2).batch(8),
    "seeds for each epoch": lambda: tf.data.Dataset.zip(
        sliced().batch(8), tf.data.Dataset.random(1, rerandomize_each_iteration=True)
    ).map(lambda batch, seed: (batch[0] * tf.cast(seed % 7, tf.float32), batch[1])),
    "its own repeat": lambda: sliced().shuffle(9, seed=1).repeat().batch(8),
    "an unknown length": lambda: sliced().filter(lambda x, y: x[1] < 1).shuffle(9).batch(8),
}


@pytest.mark.launches
@pytest.mark.parametrize("kind", RESUMED)
def test_a_run_resumes_and_is_extended_exactly_without_its_position(kind, capsys):
    train(RESUMED[kind], 25, "unbroken")
    with pytest.raises(Crash):
        train(RESUMED[kind], 18, crash_at=[13])
    shutil.rmtree("run/positions")
    train(RESUMED[kind], 18)
    capsys.readouterr()
    train(RESUMED[kind], 18)
    assert "Reading" not in capsys.readouterr().out
    train(RESUMED[kind], 25)
    assert_identical(tensors(), tensors("unbroken"))
    if kind in PIPELINES:  # Whole epochs are passed over.
        assert re.findall(r"Reading (\d+) batches", capsys.readouterr().out) == ["3"]


@pytest.mark.launches
def test_a_damaged_position_is_passed_over_for_the_one_before(capsys):
    train(PIPELINES["shuffle"], 18, "unbroken")
    with pytest.raises(Crash):
        train(PIPELINES["shuffle"], 18, crash_at=[13])
    flip_a_byte("run/positions/12/ckpt-12.data-00000-of-00001")
    train(PIPELINES["shuffle"], 18)
    assert "Passing over the position" in capsys.readouterr().err
    assert_identical(tensors(), tensors("unbroken"))


@pytest.mark.launches
def test_the_probe_holds_no_text_and_still_notices_an_edit():
    texts = tf.constant([f"PERSON{n} has {'a cold' if n % 2 else 'no cold'}" for n in range(16)])

    def train_on_text(activation):
        forget_this_process()
        words = keras.layers.TextVectorization(vocabulary=["has", "a", "no", "cold"])
        layers = keras.layers.Embedding(6, 3), keras.layers.GlobalAveragePooling1D()
        head = keras.layers.Dense(1, activation)
        model = keras.Sequential([keras.Input((), dtype="string"), words, *layers, head])
        model.compile("sgd", "mse")
        by_us(model, texts, np.arange(16) % 2)

    train_on_text("tanh")
    assert b"PERSON" not in every_byte()
    shutil.rmtree("run/fits")
    with pytest.raises(controller.ConfigError, match="an output that was"):
        train_on_text("sigmoid")


def test_a_tables_run_and_export_list_its_categories_and_no_person(launch):
    draws = np.random.RandomState(0)
    table = {
        "visitor": [f"PERSON{n // 2}" for n in range(240)],
        "contact": [f"PERSON{n % 6}@example.com" for n in range(240)],
        "Patient ID": [f"PERSON{n % 12}" for n in range(240)],
        "town": draws.choice(["Oslo", "Rome"], 240),
        "age": draws.normal(size=240),
        "sick": draws.choice(["yes", "no"], 240),
    }
    pd.DataFrame(table).to_csv("table.csv", index=False)
    settings = "DATA_FILE = 'table.csv'", "TARGET = 'sick'", "Experiment.train_steps = 2", NO_XLA
    assert "Patient ID, contact, visitor" in launch(*settings, gin_file="tabular.gin").out
    launch(mode="export", gin_file=None)
    assert b"PERSON" not in every_byte("run") and b"Oslo" in every_byte("run/export")


@gin.configurable
class Notify(controller.Hook):
    def __init__(self, api_token=None, database=None, headers=None, password="PLANTED-DEFAULT"):
        super().__init__()
        Path("given.json").write_text(json.dumps([api_token, database, password]))


WITH_SECRETS = (
    "SHARED = 'PLANTED-TOKEN'",
    "Notify.api_token = %SHARED",
    "Notify.database = 'postgresql://bob:PLANTED-PASSWORD@db.invalid/x'",
    "HEADER = 'PLANTED-HEADER'",
    "Notify.headers = {'Authorization': %HEADER, 'Accept': 'text/csv'}",
)


def test_a_secret_is_nowhere_and_must_be_given_again(launch, trained):
    tracker = f"MLflowHook.tracking_uri = 'sqlite:///{Path.cwd()}/kept/mlflow.db'"
    Path("kept").mkdir()
    hooks, flags = "Experiment.hooks = [@Notify(), @MLflowHook()]", {"model_dir": "kept/a"}
    printed = [launch(hooks, tracker, *WITH_SECRETS, **flags), trained(model_dir="kept/b")]
    printed.append(launch(hooks, *WITH_SECRETS, mode="plan"))
    flags["gin_file"] = None
    printed += [launch(mode=mode, **flags) for mode in ("status", "export")]
    printed.append(launch(mode="compare", model_dir="kept", gin_file=None))

    longer = "Experiment.train_steps = 35"
    printed.append(refusal := launch(longer, *WITH_SECRETS[2:], expect=2, **flags))
    assert "SHARED = ..." in refusal.err and "Notify.database" not in refusal.err
    printed.append(launch(longer, *WITH_SECRETS, **flags))
    assert Path("given.json").read_text().count("PLANTED") == 3
    printed.append(launch("Notify.api_token = PLANTED-UNQUOTED", expect=2, **flags))

    assert b"PLANTED" not in every_byte("kept") and "PLANTED" not in repr(printed)
    assert b"db.invalid" in Path("kept/mlflow.db").read_bytes()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Client.apiKey", "abc", "<secret>"),
        ("HF_TOKEN", "abc", "<secret>"),
        ("Client.key", "9f8e7d6c5b4a39281706", "<secret>"),
        ("Client.option", "hf_" + "a" * 34, "<secret>"),
        ("Data.url", "https://a:p@ss@host/x?sig=1&b=2", "https://<secret>@host/x?sig=<secret>&b=2"),
        ("Data.dsn", "host=db password=abc user=a", "host=db password=<secret> user=a"),
        ("Data.url", "https://host:80/a@b", "https://host:80/a@b"),
        ("Data.url", "ssh://git@host/x", "ssh://git@host/x"),
        ("PGPASSWORD", 91827364, "<secret>"),
        ("Client.auth", ("bob", "abc"), ("<secret>", "<secret>")),
        ("Store.account", "Name=a;AccountKey=abc==;x=1", "Name=a;AccountKey=<secret>;x=1"),
        ("Text.newline_token", "<nl>", "<nl>"),
        ("Data.cache_key", "imagenet-2012-train", "imagenet-2012-train"),
        ("Data.folder", "corpora/sk-wikipedia-2023-cleaned", "corpora/sk-wikipedia-2023-cleaned"),
        ("Text.pad_token", "[PAD]", "[PAD]"),
        ("Text.max_tokens", 9, 9),
        ("Data.label_key", "image/class/label", "image/class/label"),
        ("Client.password_file", "~/.password", "~/.password"),
    ],
)
def test_what_is_taken_for_a_secret(name, value, expected):
    assert secrets.masked(name, value) == expected


def test_a_sweep_refuses_a_space_with_a_secret():
    with pytest.raises(controller.ConfigError, match="a sweep stores its space"):
        space.checked({"Data.url": ["postgres://bob:PLANTED@db.invalid/a"]})


def test_control_codes_in_a_table_are_shown_escaped(launch):
    classes = ["\x1b]0;title\x07", "\x1b[2Jb"]
    pd.DataFrame({"x": range(20), "y": classes * 10}).to_csv("table.csv", index=False)
    settings = "DATA_FILE = 'table.csv'", "TARGET = 'y'", "Experiment.train_steps = 1", NO_XLA
    shown = launch(*settings, gin_file="tabular.gin").out
    assert "\x1b" not in shown and r"\x1b]0;title\x07" in shown
    with pytest.raises(controller.ConfigError) as refusal:
        controller.data.from_image_folder("no\x1b[2Jfolder", 4)
    assert "\x1b" not in str(refusal.value)
