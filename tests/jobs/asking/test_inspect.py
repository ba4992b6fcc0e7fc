"""`--mode=inspect`: the faults that it names, and what it reports, writes and refuses."""

import json
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import controller
from controller.display import inspection
from controller.support import files
from tests.fitting import by_us, table
from tests.helpers import contents
from tests.jobs.asking.planted import questioned, report

ADAM = "Solver.optimizer = 'adam'"
TINY_RATE = "Solver.base_learning_rate = 1e-8"
# By name: the bindings, and the kind and the first layer of the finding that must come first.
FAULTS = {
    "a stopped gradient": (questioned(insert="stop"), "no_gradient", 0),
    "a negative bias": (questioned(edits={1: {"bias": -9}}, library="tf_keras"), "dead_units", 1),
    "unscaled inputs": (questioned(activation="tanh", input_scale=255.0), "saturated", 0),
    "many sigmoids": (questioned(activation="sigmoid", depth=6), "vanishing_gradients", 0),
    "large weights": (
        questioned("Solver.base_learning_rate = 1e-12", depth=6, deviation=3.0),
        "exploding_gradients",
        0,
    ),
    "a huge rate": (questioned(ADAM, "Solver.base_learning_rate = 3.0"), "rate_too_high", 0),
    "a tiny rate": (questioned(TINY_RATE), "rate_too_low", 0),
    "the log of zero": (questioned(insert="log"), "not_finite", 1),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_names_the_kind_and_the_layer_of_a_fault(name, launch):
    bindings, kind, layer = FAULTS[name]
    launch(*bindings, expect=int(kind == "not_finite"))
    found = report(launch, "inspect")
    assert not found["is_healthy"]
    first = found["findings"][0]
    assert (first["kind"], first["layers"][0]) == (kind, f"model/layers/{layer}"), found["findings"]
    assert found["is_proven"] == (kind != "not_finite")


@pytest.mark.parametrize("name", ["digits", "tabular"])
def test_a_shipped_experiment_is_healthy(name, launch):
    launch("Experiment.train_steps = 60", gin_file=f"{name}.gin", mode="train")
    assert report(launch, "inspect")["findings"] == []


def test_a_softmax_over_one_unit_is_named():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "softmax")])
    model.compile("sgd", "mse", jit_compile=False)
    run = by_us(model, *table(), batch_size=11, verbose=0).run
    (finding,) = run.inspect().attrs["findings"]
    assert (finding["kind"], finding["layers"]) == ("saturated", ["model/layers/0"])


def test_the_first_step_of_a_small_embedding_is_healthy():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(3, 4), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=False)
    _, classes = table()
    run = by_us(model, classes, classes, verbose=0).run
    assert run.inspect(1).attrs["findings"] == []


def test_it_gives_a_table_and_events_and_changes_nothing_else(trained, capsys):
    trained(*questioned())
    before = contents()
    frame = controller.Run("run").inspect(3, 5)
    assert "Steps 3 to 5: training looks healthy." in capsys.readouterr().out
    assert frame.attrs["is_healthy"] and frame.attrs["proof_step"] == 10
    assert list(frame.index.unique("step")) == [3, 4, 5]
    assert list(frame.loc[3, "name"]) == ["Dense", "Dense", "head", "Sequential"]
    after = contents()
    assert {path: after[path] for path in before} == before

    events = EventAccumulator("run/inspections/3-5", {"tensors": 0}).Reload()
    curve = events.Tensors("gradient_norm/model/layers/0")
    assert [event.step for event in curve] == [3, 4, 5]
    assert (
        events.SummaryMetadata("updates/model/layers/0/kernel").plugin_data.plugin_name
        == "histograms"
    )


def test_it_writes_to_a_bucket(bucket, launch):
    url = f"{bucket.url}/run"
    launch(*questioned("Experiment.train_steps = 2"), model_dir=url)
    out = launch(mode="inspect", gin_file=None, model_dir=url, checkpoint=2).out
    assert re.search(r"(?s)Step 2: training looks healthy.*model/layers/2 \(head\)", out)
    (name,) = files.list_names(f"{url}/inspections/2-2")
    assert "tfevents" in name


def test_a_replay_that_differs_reports_and_writes_nothing(trained, launch):
    trained(*questioned())
    result = launch("Questioned.loss_scale = 2.0", mode="inspect", gin_file=None, expect=1)
    assert "differs from the run at step 10" in result.err
    assert not list(Path("run").rglob("inspections")) and not list(Path("run").glob(".export*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"checkpoint": "15-21"}, "has only reached step 20"),
        ({"checkpoint": "9-3"}, "is after the last"),
        ({"checkpoint": "0"}, "The first step to inspect"),
        ({"checkpoint": "best"}, "a range such as"),
        ({"model_dir": "."}, "There is no run in"),
    ],
)
def test_bad_input_gets_a_short_message(flags, message, trained, launch):
    trained(*questioned())
    error = launch(mode="inspect", gin_file=None, expect=2, **flags).err
    assert message in error and error.count("\n") == 1


def test_a_layers_name_is_escaped():
    name = "<b>\x1b[2J\n"
    figures = dict.fromkeys(["weight_norm", "gradient_norm", "update_norm", "update_ratio"], 0.1)
    figures |= dict.fromkeys(["output_rms", "zero_share", "saturated_share", "non_finite_share"], 0)
    made_up = {
        "first": 1,
        "last": 1,
        "steps_measured": 1,
        "is_proven": False,
        "tensorboard": "x",
        "findings": [{"message": f"No gradient reaches {name}."}],
        "figures": [{"step": 1, "layer": "model", "name": name, **figures}],
    }
    page = inspection.render_html(made_up)
    assert "<polyline" in page and "<b>" not in page and "\x1b" not in page
    assert inspection.render(made_up).count(json.dumps(name)[1:4] + r"\x1b[2J\n") == 2


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_the_unused_pooler_of_a_ready_made_encoder_is_no_fault(is_cut_off):
    from official.nlp.modeling.networks import BertEncoder

    encoder = BertEncoder(9, hidden_size=4, num_layers=1, num_attention_heads=1, inner_dim=4)
    ids = tf_keras.Input((4,), dtype="int32")
    tokens = encoder([ids, tf.ones_like(ids), tf.zeros_like(ids)])[0]
    first = tf.stop_gradient(tokens[:, 0]) if is_cut_off else tokens[:, 0]
    model = tf_keras.Model(ids, tf_keras.layers.Dense(3, "softmax")(first))
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=False)
    features, labels = table()
    run = by_us(model, abs(features).astype("int32"), labels, batch_size=11, verbose=0).run
    kinds = [finding["kind"] for finding in run.inspect().attrs["findings"]]
    assert ("no_gradient" in kinds) == is_cut_off
