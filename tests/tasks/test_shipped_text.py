"""The tabular and language model experiments."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import controller
from tasks.tabular import Table
from tests.helpers import events, rows

NO_XLA = "Experiment.jit_compile = False"  # Compiling takes longer than a short run does.


def houses(count, seed):
    draws = np.random.RandomState(seed)
    area, town = (
        draws.uniform(20, 200, count).round(1),
        draws.choice(["Oslo", "None", "=Å, b"], count),
    )
    price = 1000 * area + 90_000 * (town == "Oslo")
    table = {"area (m²)": area, "town/city": town, "age": draws.choice([1.0, 30.0, np.nan], count)}
    return pd.DataFrame(
        table | {"price": price.round(), "band": np.where(price > 140_000, "high", "low")}
    )


@pytest.mark.parametrize(("target", "other"), [("price", "band"), ("band", "price")])
def test_from_a_csv_file_to_predictions_for_a_new_one(launch, target, other):
    houses(400, 0).to_csv("houses.csv")
    new = houses(30, 1)
    new.drop(columns=["price", "band"]).iloc[:, ::-1].to_csv("new.csv", index=False, sep=";")
    settings = (
        "DATA_FILE = 'houses.csv'",
        f"TARGET = {target!r}",
        f"Table.ignored_columns = {other!r}",
        NO_XLA,
    )
    assert (
        launch(*settings, "Experiment.train_steps = '20 epochs'", gin_file="tabular.gin").err == ""
    )
    launch(mode="predict", split="new.csv", output="out.csv", gin_file=None)
    found = pd.read_csv("out.csv")["outputs/prediction"]
    is_right = found == new[target] if target == "band" else abs(found - new[target]) < 15_000
    assert is_right.mean() > 0.85 and controller.Run("run").test_scores
    columns = {name: tf.constant(new[name], tf.float32) for name in ("area (m²)", "age")}
    served = tf.saved_model.load(controller.Run("run").export())
    outputs = served.serve(columns | {"town/city": tf.constant(list(new["town/city"]))})
    assert list(
        outputs["prediction"].numpy().astype(str if target == "band" else float)
    ) == pytest.approx(list(found))


def test_the_bundled_table(launch):
    launch("Experiment.train_steps = '5 epochs'", gin_file="tabular.gin")
    assert controller.Run("run").test_scores["test/accuracy"] > 0.9
    table = Table()
    shares = [table.labels[table.rows(split)].mean() for split in ("train", "validation", "test")]
    assert shares == pytest.approx([212 / 569] * 3, abs=0.01)


def test_an_ambiguous_table_exits_2(launch):
    Path("a.csv").write_text("size;y\n" + "950;a\n1.200;b\n" * 6)
    settings = "DATA_FILE = 'a.csv'", "TARGET = 'y'"
    assert "Table.decimal" in launch(*settings, gin_file="tabular.gin", expect=2).err


def test_the_language_model_scores_each_held_out_byte_once(launch):
    text = "".join(f"naïve {number % 7}\n" for number in range(150))
    Path("a.txt").write_text("\ufeff" + text, "utf-8", newline="\r\n")
    small = "Transformer.width = 16", "Transformer.depth = 1", "LanguageModelTask.context = 8"
    short = (
        "Experiment.train_steps = 160",
        "Solver.warmup_steps = 5",
        "EvalHook.every_steps = '50%'",
    )
    settings = "DATA_FILE = 'a.txt'", "TextSamples.length = 5", *small, *short, NO_XLA
    assert launch(*settings, gin_file="language_model.gin").err == ""
    model, tokens = controller.Run("run").load_model(), list(text.encode()[-67:])
    inputs = [10, *tokens[:-1]]
    logits = np.concatenate([model(np.array([inputs[n : n + 8]]))[0] for n in range(0, 67, 8)])
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(67), tokens]
    assert rows("test")[0]["metrics"]["perplexity"] == pytest.approx(
        np.exp(losses.mean()), rel=1e-4
    )
    assert losses.mean() < 1.5 and events("sample") == [80, 160]
    served = tf.saved_model.load(controller.Run("run").export())
    np.testing.assert_allclose(served.serve(np.int32([inputs[:3]]))[0], logits[:3], atol=1e-4)


def test_predictions_name_their_rows_and_equal_rows_stay_in_their_splits(launch):
    lines = [f"{'abc'[n % 3]},{'xy'[n % 2]},{1 if n % 3 else -1}\n" for n in range(90)]
    Path("a.csv").write_text("p,q,y\nb,x,\n" + "".join(lines))
    settings = "DATA_FILE = 'a.csv'", "TARGET = 'y'", NO_XLA
    launch(*settings, "Experiment.train_steps = 40", gin_file="tabular.gin")
    with open("a.csv", "a") as file:
        file.write(lines[0])
    out = launch(*settings, "Experiment.train_steps = 41", gin_file="tabular.gin").out
    assert "'train' data has changed" in out and "'validation'" not in out and "'test'" not in out
    Path("new").mkdir()
    Path("new/b.csv").write_text("p,q,y\na,x,-1\n,,\nb,y,1\n")
    launch(mode="predict", split="new/b.csv", output="out.csv", gin_file=None)
    found = pd.read_csv("out.csv")
    assert list(found["source"]) == ["row 2 of new/b.csv", "row 4 of new/b.csv"]
    assert list(found["outputs/prediction"]) == [-1, 1]
    assert controller.Run("run").evaluate(split="new/b.csv")["new/b.csv/accuracy"] == 1
    Path("mine.csv").write_text("index,inputs,outputs\n")
    launch(mode="predict", split="test", output="mine.csv", gin_file=None, expect=2)
