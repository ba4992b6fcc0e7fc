"""Best checkpoints, early stopping, evaluation from the directory, export and warm start."""

import json
import os
import sys
from pathlib import Path

import gin
import numpy as np
import pytest
import tensorflow as tf

import controller
from tests import forked, toy
from tests.helpers import assert_identical, flip_a_byte, rows, saved, steps, tensors

EACH_STEP = ("EvalHook.every_steps = 1", "CheckpointHook.max_to_keep = 1")
BEST_AT_2 = (*toy.scripted([0, 5, 1, 3]), *EACH_STEP, "SummaryHook.every_steps = 5")
OVERFIT = (
    "Toy.train_size = 6",
    "Toy.width = 64",
    "Toy.stochastic = False",
    "CheckpointHook.every_steps = 3",
    "EvalHook.every_steps = 2",
    "CheckpointHook.max_to_keep = 1",
)
SCORE_AN_EXPORT = """
import sys
sys.modules["controller"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
data = np.load("data.npz")
(logits,) = model.signatures["serving_default"](tf.constant(data["x"])).values()
print(float(tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(data["y"], logits))))
"""


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_the_best_survives_overfitting_and_its_export_reproduces_the_score(launch, library):
    launch(*OVERFIT, f"Toy.library = {library!r}")
    best = min(rows("validation"), key=lambda row: row["metrics"]["loss"])
    assert best["step"] < 30
    assert saved() == [best["step"], 30]

    launch(mode="export", gin_file=None)
    features, labels = toy.examples(23, seed=len("validation"))
    np.savez("data.npz", x=features, y=labels)
    Path("score.py").write_text(SCORE_AN_EXPORT)
    scorer = forked.Launch([f"run/export/{best['step']}"], script="score.py")
    assert scorer.wait(240) == 0, scorer.output()
    score = scorer.output().splitlines()[-1]
    assert float(score) == pytest.approx(best["metrics"]["loss"], rel=1e-5)


@gin.configurable
class Keyed(toy.Toy):
    def __init__(self, library="keras", unused_keys=()):
        super().__init__(library)
        self._unused_keys = unused_keys

    def build_model(self):
        library = self.library

        class Weighs(library.Model):
            def __init__(self):
                super().__init__()
                self.head = library.layers.Dense(2)

            def call(self, features):
                return self.head(features["Price"] + 2 * features["in years"]["age"])

        return Weighs()

    def build_inputs(self, split, context):
        rows, labels = toy.examples(16, seed=0)
        features = {"Price": rows, "in years": {"age": -rows}}
        return controller.data.from_arrays(
            features | dict.fromkeys(self._unused_keys, rows), labels
        )


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_an_export_takes_a_dict_of_features_by_name(launch, library):
    launch(*toy.BARE, "Experiment.task = @Keyed()", f"Keyed.library = {library!r}")
    assert (
        "takes Price, in_years_age"
        in launch(mode="export", checkpoint="ckpt-30", gin_file=None).out
    )
    exported = tf.saved_model.load("run/export/30")
    signatures = exported.signatures
    price, age = tf.ones([1, 4]), tf.fill([1, 4], 3.0)
    kernel, bias = (tensors()[f"model/head/{name}"] for name in ("kernel", "bias"))
    for outputs in (
        signatures["by_name"](in_years_age=age, Price=price),
        signatures["serving_default"](features=price, features_1=age),
    ):
        np.testing.assert_allclose(outputs["output_0"][0], 7 * kernel.sum(0) + bias, rtol=1e-5)


@pytest.mark.parametrize(
    ("keys", "inputs"),
    [
        (["class", "self", "_id", "1st", "été"], ["1st", "_id", "_t_", "class", "self"]),
        (["price"], None),
    ],
)
def test_no_key_stops_an_export(launch, keys, inputs):
    launch(*toy.BARE, "Experiment.task = @Keyed()", f"Keyed.unused_keys = {keys}")
    warnings = launch(mode="export", gin_file=None).err
    exported = tf.saved_model.load("run/export/30")
    signatures = exported.signatures
    if inputs:
        wanted = {"Price", "in_years_age", *(f"input_{each}" for each in inputs)}
        assert set(signatures["by_name"].structured_input_signature[1]) == wanted
    else:
        assert "too alike" in warnings and set(signatures) == {"serve", "serving_default"}


def test_a_gan_exports_its_own_signature(launch, trained):
    trained("Experiment.task = @Gan()")
    launch(mode="export", gin_file=None)
    exported = tf.saved_model.load("run/export/30")
    served = exported.serve(tf.zeros([5, 4]))
    np.testing.assert_array_equal(served[4], tensors()["model/generator/bias"])


@pytest.mark.parametrize(("mode", "kept"), [("min", [3, 6, 8]), ("max", [2, 5, 8])])
def test_non_finite_scores_are_never_best(launch, mode, kept):
    scores = [0, "nan", 5, 2, "-inf", 9, 1, "inf", 3]
    launch(
        *toy.BARE,
        *toy.scripted(scores, mode),
        *EACH_STEP,
        "CheckpointHook.keep_best = 2",
        "Experiment.train_steps = 8",
    )
    assert saved() == kept
    assert rows("validation")[0]["metrics"]["score"] is None


def test_best_and_patience_survive_restarts(launch):
    scores = [0, 5, 3, 4, 2.95, 4, 4, 1, 2, 2, 2, 2, 2, 2]
    common = (*toy.scripted(scores), *EACH_STEP, "EarlyStoppingHook.min_delta = 0.1")
    launch(*toy.BARE, *common, "EarlyStoppingHook.patience = 3", *toy.stop_at(4), expect=143)
    result = launch(*toy.BARE, *common, "EarlyStoppingHook.patience = 3")
    assert "Stopped early at step 5" in result.out and "patience = 3" in result.out
    assert saved() == [4, 5] and steps() == [5]

    again = launch(
        *toy.BARE, *common, "EarlyStoppingHook.patience = 3", "Experiment.train_steps = 99"
    )
    assert "already stopped early" in again.out and saved() == [4, 5]

    launch(*toy.BARE, *common, "EarlyStoppingHook.patience = 5")
    assert saved() == [7, 12]


def test_eval_needs_only_the_directory_and_leaves_best_alone(launch, monkeypatch):
    Path("code").mkdir()
    Path("code/mine.py").write_text(
        "import gin\nfrom tests import toy\n@gin.configurable\nclass Mine(toy.Toy): pass"
    )
    Path("code/mine.gin").write_text(
        "import mine\nExperiment.task = @Mine()\nExperiment.train_steps = 30"
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        launch(
            *toy.BARE,
            "CheckpointHook.every_steps = 10",
            "EvalHook.every_steps = 10",
            gin_file="code/mine.gin",
        )
    del sys.modules["mine"]
    before = rows("validation")
    for number, (wanted, chosen) in enumerate(
        [("all", before), ("20", before[1:2]), ("latest", before[2:])], 1
    ):
        launch(mode="eval", checkpoint=wanted, gin_file=None)
        found = rows("validation", f"run/evaluations/{number}")
        assert [(r["step"], r["metrics"]) for r in found] == [
            (r["step"], r["metrics"]) for r in chosen
        ]
    assert rows("validation") == before
    assert "It has 10, 20, 30" in launch(mode="eval", checkpoint=15, gin_file=None, expect=2).err
    flip_a_byte("run/ckpt-20.data-00000-of-00001")
    assert "is damaged" in launch(mode="export", checkpoint=20, gin_file=None, expect=1).err


def test_without_scores_nothing_is_best(launch, trained):
    trained(*toy.BARE, mode="train")
    assert "none is best" in launch(*toy.BARE, mode="export", checkpoint="best", expect=2).err
    assert "the latest is used" in launch(*toy.BARE, mode="export").out


def test_a_value_that_cannot_be_stored_gets_a_warning(launch):
    Path("odd.py").write_text("import gin, numpy\ngin.bind_parameter('Toy.width', numpy.int64(3))")
    assert "Toy.width cannot be stored" in launch(*toy.BARE, "import odd").err
    assert gin.query_parameter("Toy.width") == 3


def test_status(launch, trained):
    trained(*toy.BARE, *BEST_AT_2)
    report = json.loads(launch(mode="status", json=True, gin_file=None).out)
    assert (report["state"], report["step"], report["best_step"]) == ("complete", 30, 2)
    assert [(each["step"], each["kept_for"]) for each in report["checkpoints"]] == [
        (2, ["best"]),
        (30, ["latest"]),
    ]
    assert report["checkpoints"][0]["scores"]["validation/score"] == 1
    assert all(
        report["seconds"][each] > 0 for each in ("training", "saving", "evaluating", "start-up")
    )
    text = launch(mode="status").out
    assert "Complete at step 30" in text and "█" in text and "steps redone" in text
    shorter = launch("Experiment.train_steps = 20", gin_file=None, expect=2)
    assert "It asks for 20 steps, and the run took 30." in shorter.err


def close_the_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    sys.stdout = os.fdopen(1, "w", closefd=False)


@pytest.mark.parametrize("mode", ["status", "train"])
def test_a_closed_pipe_is_no_failure(trained, spawn, mode):
    trained(*toy.BARE)
    process = spawn(*toy.BARE, mode=mode, before=close_the_pipe)
    assert (process.communicate()[0], process.returncode) == ("", 0)


FROZEN = (*toy.BARE, "Solver.base_learning_rate = 0", "Experiment.train_steps = 1")


def test_warm_start_loads_what_is_chosen_once(launch, trained):
    trained(*toy.BARE, model_dir="donor")
    warm = ("WarmStart.checkpoint = 'donor'", "WarmStart.exclude = ['heads/*/kernel']")
    result = launch(*FROZEN, *warm)
    assert "loaded 3 variables" in result.out and "Left as initialised: 1" in result.out
    found, donor = tensors(under="model/"), tensors("donor", under="model/")
    assert (found.pop("model/heads/class/kernel") != donor.pop("model/heads/class/kernel")).all()
    assert_identical(found, donor)
    assert tensors()["optimizer/iterations"] == 1
    Path("donor").rename("gone")
    assert "Warm start" not in launch(*FROZEN, *warm, "Experiment.train_steps = 2").out


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("Toy.width = 9", "model/blocks/0/kernel has shape (4, 9)"),
        ("WarmStart.include = ['block']", "'block' in WarmStart.include matches none"),
        ("WarmStart.include = 'blocks/[0]'", "matches none"),
        ("WarmStart.exclude = '*'", "would load nothing"),
    ],
)
def test_a_bad_warm_start(launch, trained, binding, words):
    trained(*toy.BARE, model_dir="donor")
    assert (
        words in launch(*toy.BARE, "WarmStart.checkpoint = 'donor/ckpt-30'", binding, expect=2).err
    )
    assert not Path("run").exists()


def test_a_mistyped_metric_prunes_nothing_in_a_trainer_that_does_not_evaluate(launch, trained):
    trained(*toy.BARE, *BEST_AT_2)
    typo = "Experiment.best_metric = 'validation/scor'"
    assert "validation/score" in launch(typo, mode="train", gin_file=None, expect=2).err
    assert saved() == [2, 30]


def test_evaluating_all_passes_over_a_damaged_checkpoint(launch, trained):
    trained(*toy.BARE, "CheckpointHook.every_steps = 10")
    flip_a_byte("run/ckpt-20.index")
    assert "Passing over ckpt-20" in launch(*toy.BARE, mode="eval", checkpoint="all").err
    assert steps("validation", "run/evaluations/1") == [10, 30]
