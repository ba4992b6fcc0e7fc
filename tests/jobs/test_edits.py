"""A program is edited and run again, on a finished run and on an unfinished one.

To cover another kind of edit, add an entry to EDITS or to NO_EDITS.
"""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tf_keras

import controller
from controller.display import summary
from controller.records import status
from tests.fitting import Crash, CrashAfter, forget_this_process
from tests.helpers import ROOT, assert_identical, contents, history, tensors

pytestmark = pytest.mark.launches

PROGRAM = (ROOT / "tests/edited_program.py").read_text()
SAVED_AT = 8  # The newest checkpoint of the unfinished run.


@dataclasses.dataclass(frozen=True)
class Edit:
    """Replaces `old` with `new` in the program's text.

    Attributes:
      named: What a refusal, or the timeline, must say.
      trains_otherwise: Whether the steps that are left give other weights.
      scores_otherwise: Whether earlier scores must stop competing.
      refused_by: The ways of training in which even an unfinished run cannot go on.
    """

    old: str
    new: str
    named: str | None = None
    trains_otherwise: bool = True
    scores_otherwise: bool = False
    refused_by: tuple[str, ...] = ()


RETURN_DATA = "return training, validation"
EDITS = {
    "the loss": Edit("tf.square(error)", "tf.abs(error)", "The loss", scores_otherwise=True),
    "a constant in the loss": Edit(
        "labels - outputs", "labels - 1.5 * outputs", "The loss", scores_otherwise=True
    ),
    "a penalty": Edit(
        "Dense(1)", "Dense(1, kernel_regularizer='l2')", "The loss", scores_otherwise=True
    ),
    "a metric": Edit(
        "MeanAbsoluteError",
        "MeanSquaredError",
        "metric",
        trains_otherwise=False,
        scores_otherwise=True,
    ),
    "an activation": Edit('"tanh"', '"relu"', "model", scores_otherwise=True),
    "a width": Edit("Dense(6", "Dense(7", "shape", refused_by=("train_with_fit", "train_as_task")),
    "a dropout rate": Edit("Dropout(0.1)", "Dropout(0.5)", "computes in training"),
    "an initializer": Edit("glorot_uniform", "he_normal", "begins with", trains_otherwise=False),
    "a frozen layer": Edit("Dense(6,", "Dense(6, trainable=False,", "The training step"),
    "the learning rate": Edit("SGD(0.05", "SGD(0.005", "learning_rate"),
    "an optimizer's setting": Edit("momentum=0.5", "momentum=0.9", "training step"),
    "gradient clipping": Edit("SGD(0.05", "SGD(0.05, clipvalue=0.01", "training step"),
    "the seed": Edit("SEED = 1", "SEED = 2", "seed", trains_otherwise=False),
    "the batch size": Edit("BATCH_SIZE = 8", "BATCH_SIZE = 4", "'train' data"),
    "one training label": Edit(RETURN_DATA, f"y[5] += 3; {RETURN_DATA}", "labels have changed"),
    "one training feature": Edit(
        RETURN_DATA, f"x[5, 1] = 9; {RETURN_DATA}", "features have changed"
    ),
    "one validation label": Edit(
        RETURN_DATA,
        f"y[40] += 3; {RETURN_DATA}",
        "'validation' data has changed",
        trains_otherwise=False,
        scores_otherwise=True,
    ),
    "fewer examples": Edit("(x[:32], y[:32])", "(x[2:32], y[2:32])", "it had 32 examples"),
    "a pipeline's map": Edit("x / 2, y", "x / 3, y", "code that prepares", scores_otherwise=True),
    "a hook's argument": Edit("Nudge(0.5", "Nudge(0.1", "Nudge has changed"),
    "a hook's code": Edit("bias * self.factor", "bias + self.factor", "Nudge has changed"),
    "a hook less": Edit(", Nudge(0.5, every_steps=3)", "", "Nudge is gone"),
    "validation on trained rows": Edit(
        "(x[:32], y[:32]), (x[32:], y[32:])",
        "(x[16:], y[16:]), (x[:16], y[:16])",
        "seed",
        refused_by=("train_with_fit", "train_as_task"),
    ),
}
# A refusal names every change, so one launch shows several edits to parts that are judged apart.
# Any edit that is not listed here has a launch of its own.
REFUSED_TOGETHER = [
    ("the loss", "one training label", "a hook's argument"),
    ("a constant in the loss", "one training feature", "a hook's code"),
    ("a penalty", "fewer examples", "a hook less"),
    ("a metric", "the learning rate", "the seed"),
    ("a dropout rate", "one validation label"),
    ("a frozen layer", "a pipeline's map"),
    ("an optimizer's setting", "an initializer"),
    ("gradient clipping", "the batch size"),
]
# These are all made at once, in this order.
NO_EDITS = {
    "a comment": Edit("def loss(", "# The mean squared error.\ndef loss("),
    "a print": Edit("    error = labels", "    print('tracing')\n    error = labels"),
    "a renamed variable": Edit("error = labels - outputs", "gap = labels - outputs; error = gap"),
    "a renamed function": Edit("prepare", "halve"),
    "a renamed Task": Edit("Regression", "Line"),
    "a named layer": Edit("Dense(6,", "Dense(6, name='hidden',"),
    "an activation by its function": Edit('"tanh"', "k.activations.tanh"),
    "another formula": Edit("tf.square(error)", "error**2"),
    "another cadence": Edit("CheckpointHook(every_steps=4)", "CheckpointHook(every_steps=2)"),
    "a hook that only watches": Edit(", Nudge(0.5", ", Report(every_steps=2), Nudge(0.5"),
    "a print in a hook": Edit("self.factor)\n", "self.factor)\n        print(bias)\n"),
    "a copy of the arrays": Edit(RETURN_DATA, "return training, tuple(map(np.copy, validation))"),
}


@dataclasses.dataclass(frozen=True)
class Way:
    """How the program trains: by which of its functions, and with which Keras."""

    function: str
    library: str

    def __str__(self):
        return f"{self.function}-{self.library}"

    def load(self, folder, *edits):
        text = PROGRAM.replace("import keras as k", f"import {self.library} as k")
        for edit in edits:
            assert edit.old in text
            text = text.replace(edit.old, edit.new)
        path = Path(folder, "program.py")
        path.write_text(text)
        return runpy.run_path(str(path))

    def train(self, program, model_dir, *more_hooks):
        forget_this_process()
        return program[self.function](str(model_dir), more_hooks)


@pytest.fixture(scope="module")
def runs_of(tmp_path_factory):
    """Gives a folder with the unedited program's runs. Tests copy them, and so move them."""
    folders = {}

    def get(way):
        if way not in folders:
            folder = tmp_path_factory.mktemp("unedited")
            way.train(way.load(folder), folder / "finished")
            with pytest.raises(Crash):
                crash = CrashAfter(at_steps=[SAVED_AT + 1])
                way.train(way.load(folder), folder / "unfinished", crash)
            folders[way] = folder
        return folders[way]

    return get


FUNCTIONS = ("train_as_task", "train_with_fit")
LIBRARIES = ("keras", "tf_keras")
EACH_WAY = pytest.mark.parametrize(
    "way", [Way(function, library) for function in FUNCTIONS for library in LIBRARIES], ids=str
)


def cases(groups):
    """Each group of edits meets one Keras in a Task, and the other in `fit`."""
    params = []
    for place, function in enumerate(FUNCTIONS):
        for number, names in enumerate(groups):
            way = Way(function, LIBRARIES[(place + number) % 2])
            edits = [EDITS[name] for name in names]
            params.append(pytest.param(edits, way, id=f"{', '.join(names)}-{way}"))
    return pytest.mark.parametrize(("edits", "way"), params)


def each_alone(except_for=()):
    """Returns a group for each edit that is in none of the given groups."""
    return [(name,) for name in EDITS if not any(name in group for group in except_for)]


def weights(run):
    return tensors(run, under=("model/",))


def are_equal(first, second):
    floats = [key for key, value in first.items() if value.dtype.kind == "f"]
    return all(np.array_equal(first[key], second[key]) for key in floats)


def assert_refused(edits, way):
    before = contents()
    with pytest.raises(controller.ConfigError) as refusal:
        way.train(way.load(".", *edits), "run")
    for edit in edits:
        assert edit.named in refusal.value.message
    assert refusal.value.message.count("learning_rate was") <= 1
    assert "model_dir" in refusal.value.message or "directory" in refusal.value.message
    assert contents() == before


def changes_on_the_timeline():
    entries = map(json.loads, Path("run/timeline.jsonl").read_text().splitlines())
    return [
        (entry["step"], "\n".join(entry["changes"])) for entry in entries if entry.get("changes")
    ]


@cases([*REFUSED_TOGETHER, *each_alone(except_for=REFUSED_TOGETHER)])
def test_a_finished_run_refuses_each_edit_by_name(edits, way, runs_of):
    shutil.copytree(runs_of(way) / "finished", "run")
    assert_refused(edits, way)


@cases(each_alone())
def test_an_unfinished_run_goes_on_under_an_edit(edits, way, runs_of):
    (edit,) = edits
    shutil.copytree(runs_of(way) / "unfinished", "run")
    if way.function in edit.refused_by:
        assert_refused(edits, way)
        return
    program = way.load(".", edit)
    run = way.train(program, "run")
    assert run.status == "complete"
    is_as_unedited = are_equal(weights("run"), weights(runs_of(way) / "finished"))
    assert not (is_as_unedited and edit.trains_otherwise)
    if edit.trains_otherwise or edit.scores_otherwise:
        ((step, changes),) = changes_on_the_timeline()
        assert step == SAVED_AT and edit.named in changes
        reminder = summary.change_lines(status.gather("run"))[0]
        assert f"at step {SAVED_AT}" in reminder and edit.named in reminder

    # Keras is the reference for the last score: today's model, loss and data.
    model = program["make_model"]()
    model.set_weights(run.load_model("latest").get_weights())
    model.compile(loss=program["loss"], metrics=program["make_metrics"](), run_eagerly=True)
    expected = model.evaluate(program["batches"](program["load"]()[1]), verbose=0)
    scores = history("validation")
    assert [scores[-1][1]["loss"], scores[-1][1]["error"]] == pytest.approx(expected, abs=1e-5)
    competing = [row for row in scores if row[0] > SAVED_AT or not edit.scores_otherwise]
    assert run.best_step == min(competing, key=lambda row: row[1]["loss"])[0]


@EACH_WAY
def test_a_finished_run_is_returned_after_what_is_no_edit(way, runs_of, capsys):
    shutil.copytree(runs_of(way) / "finished", "run")
    capsys.readouterr()
    assert way.train(way.load(".", *NO_EDITS.values()), "run").status == "complete"
    assert_identical(weights("run"), weights(runs_of(way) / "finished"))
    assert not capsys.readouterr().err


@EACH_WAY
def test_an_unfinished_run_ends_on_the_same_bits_after_what_is_no_edit(way, runs_of, capsys):
    shutil.copytree(runs_of(way) / "unfinished", "run")
    capsys.readouterr()
    way.train(way.load(".", *NO_EDITS.values()), "run")
    assert_identical(weights("run"), weights(runs_of(way) / "finished"))
    assert not changes_on_the_timeline() and not capsys.readouterr().err


def test_tf_keras_generators_are_left_as_they_were_and_are_no_edit(capsys):
    backend = tf_keras.backend.experimental
    way = Way("train_with_fit", "tf_keras")
    backend.disable_tf_random_generator()
    Way("train_as_task", "tf_keras").train(way.load("."), "task").evaluate()
    assert not backend.is_tf_random_generator_enabled()
    way.train(way.load("."), "run")
    before = weights("run")
    backend.enable_tf_random_generator()
    capsys.readouterr()
    assert way.train(way.load("."), "run").status == "complete"
    assert backend.is_tf_random_generator_enabled()
    backend.disable_tf_random_generator()
    assert_identical(weights("run"), before)
    assert not capsys.readouterr().err


def test_eval_says_that_the_preparation_of_the_data_was_edited(runs_of, capsys):
    way = Way("train_as_task", "keras")
    shutil.copytree(runs_of(way) / "finished", "run")

    def evaluate(edit):
        task = way.load(".", edit)["Regression"]()
        experiment = controller.Experiment(task=task, train_steps=16, batch_size=8, seed=1)
        capsys.readouterr()
        controller.Run("run", experiment).evaluate()
        return capsys.readouterr().out

    ranked = contents("run/validation"), Path("run/best.json").read_text()
    assert "code that prepares" not in evaluate(NO_EDITS["a renamed function"])
    assert "code that prepares the 'validation' data" in evaluate(EDITS["a pipeline's map"])
    assert (contents("run/validation"), Path("run/best.json").read_text()) == ranked


def test_a_table_that_was_sorted_is_refused_for_its_order(launch):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("aby"))
    bindings = ("DATA_FILE = 'table.csv'", "TARGET = 'y'", "Experiment.train_steps = 1")
    bindings += ("Experiment.jit_compile = False",)
    gin_file = str(ROOT / "gin/tabular.gin")
    table.to_csv("table.csv", index=False)
    launch(*bindings, gin_file=gin_file)
    table.sort_values("a").to_csv("table.csv", index=False)
    assert "'train' data is in another order" in launch(*bindings, gin_file=gin_file, expect=2).err


def test_a_best_metric_that_is_changed_back_beside_another_setting_is_stored(launch, trained):
    trained("Experiment.best_metric = 'validation/accuracy'", "Experiment.best_mode = 'max'")
    launch("Experiment.eval_batch_size = 3")
    assert controller.Run("run").config["Experiment.best_metric"] == "validation/loss"
