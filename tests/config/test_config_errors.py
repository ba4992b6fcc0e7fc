"""Mistakes exit 2 with their file, line and remedy, and write nothing."""

import codecs
import subprocess
import sys
from pathlib import Path

import gin
import pytest
import tensorflow as tf

import controller
from controller.cli import main
from tests import toy
from tests.helpers import ROOT, TOY, saved

BASE = f"include '{TOY}'\n"


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("Experiment.seed 3", "Name.parameter = value"),
        ("Experiment.hooks = [@Stop(),", "not closed"),
        ("Experiment.seed =", "value is missing"),
        ("Solver.optimizer = adam", "Solver.optimizer = 'adam'"),
        ("DATA_DIR = /data/set", "DATA_DIR = '/data/set'"),
        ("Solver.optimizer = \u2018adam\u2019", "plain quote"),
        ("CheckpointHook.background = false", "Write False"),
        ("Experiment.train_steps = 10,000", "10_000"),
        ("Experiment.train_steps = 10 * 100", "no arithmetic"),
        ("include other.gin", "include 'other.gin'"),
        ("include 'digit.gin'", "Did you mean digits.gin"),
        ("include 'bad.gin'", "bad.gin -> bad.gin"),
        ("import no_such_module", "no module 'no_such_module'"),
        ("CheckpointHok.every_steps = 1", "Did you mean CheckpointHook"),
        ("CheckpointHook.every_step = 1", "Did you mean every_steps"),
        ("Diary.every_sec = 1", "Did you mean every_secs"),
        ("Experiment.task = @Beside()", "Add the line: import beside"),
        ("Solver.training_number_of_steps = 5", "Use Experiment.train_steps"),
        ("Experiment.train_steps = %STEPS", "%STEPS has no value"),
        ("A = [%A]", "in terms of itself"),
        ("Experiment.train_steps = '100'", "whole number"),
        ("Experiment.train_steps = 2.5", "whole number"),
        ("Experiment.batch_size = True", "whole number"),
        ("Controller.steps_per_loop = 0", "at least 1"),
        ("CheckpointHook.max_to_keep = 0", "write None"),
        ("EvalHook.max_time_share = 20", "at most 1"),
        ("SummaryHook.at_steps = [1, -2]", "at least 0"),
        ("Solver.optimizer = 'Adam'", "Did you mean adam"),
        ("Experiment.task = 'Toy'", "@MyTask()"),
        ("Experiment.hooks = ['Stop']", "[@MyHook()]"),
        ("Experiment.best_metric = 'validation/accuracy'", "Experiment.best_mode"),
        ("Experiment.best_metric = 'val/loss'", "validation/accuracy, validation/loss"),
        ("WarmStart.checkpoint = 'nowhere'", "has no checkpoint"),
    ],
)
def test_a_bad_line(launch, line, remedy):
    Path("beside.py").write_text("class Beside:\n    pass\n")
    Path("bad.gin").write_text(f"{BASE}\n{line}\n")
    message = launch(gin_file="bad.gin", expect=2).err
    assert message.startswith("error: bad.gin:3: ") and remedy in message
    assert line in message and message.count("\n") <= 3
    assert not Path("run").exists()


def test_a_bad_macro_is_traced_to_its_definition(launch):
    message = launch("N = -1", "Experiment.train_steps = %N", expect=2).err
    assert "--gin_bindings #1" in message


def test_bad_files(launch):
    assert "no gin file 'absent.gin'" in launch(gin_file="absent.gin", expect=2).err
    Path("big.gin").write_text("#" * (2**20 + 1))
    assert "over 1 MiB" in launch(gin_file="big.gin", expect=2).err
    Path("a.gin").write_text("include 'b.gin'")
    Path("b.gin").write_text("include 'a.gin'")
    assert "a.gin -> b.gin -> a.gin" in launch(gin_file="a.gin", expect=2).err
    Path("empty.gin").touch()
    assert "Experiment.task = ..." in launch(gin_file="empty.gin", expect=2).err
    assert "Scripted.scores = ..." in launch("Experiment.task = @Scripted()", expect=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"mode": "evaluate"}, "must be one of"),
        ({"gin_fiel": "x"}, "Did you mean: gin_file"),
        ({"gin_file": None, "model_dir": None}, "--gin_file=digits.gin"),
        ({"checkpoint": "best"}, "--checkpoint goes with"),
        ({"mode": "export", "checkpoint": "all"}, "best, latest or a step"),
        ({"mode": "eval"}, "has no checkpoint"),
        ({"mode": "status"}, "There is no run"),
        ({"model_dir": TOY / "run"}, "is a file"),
    ],
)
def test_bad_flags(launch, flags, words):
    assert words in launch(expect=2, **flags).err
    assert not any(Path().iterdir())


@gin.configurable
class Faulty(toy.Toy):
    def __init__(self, fault):
        super().__init__(feed="dataset")
        self._fault = fault

    def build_inputs(self, split, context):
        dataset = super().build_inputs(split, context)
        if self._fault == "endless" and split != "train":
            return dataset.repeat()
        if self._fault == "broken evaluation" and split != "train":
            return dataset.map(lambda x, y: (tf.debugging.check_numerics(x / 0, "in my map"), y))
        if self._fault == "unbatched":
            return dataset.unbatch()
        return {"arrays": toy.examples(4, 0), "no labels": dataset.map(lambda x, y: x)}.get(
            self._fault, dataset
        )

    def build_losses(self, labels, outputs):
        losses = super().build_losses(labels, outputs)
        if self._fault == "bug":
            raise KeyError("the user's own")
        return tf.reduce_mean(losses) if self._fault == "scalar" else losses


@gin.configurable
class Unfinished(controller.Task):
    build_model, build_inputs = toy.Toy.build_model, toy.Toy.build_inputs


@gin.configurable
class DictOutputs(toy.Toy):
    def build_model(self):
        features = self.library.Input([4])
        return self.library.Model(features, {"class": self.library.layers.Dense(2)(features)})

    def build_losses(self, labels, outputs):
        return super().build_losses(labels, outputs["class"])


@gin.configurable
class MapsWithoutSeed(toy.Toy):
    def build_inputs(self, split, context):
        return super().build_inputs(split, context).map(lambda x, y: (x, y))


@gin.configurable
class Regression(toy.Toy):
    def __init__(self, squeezes, feed):
        super().__init__(feed=feed)
        self._squeezes = squeezes

    def build_model(self):
        return self.library.layers.Dense(1)

    def build_losses(self, labels, outputs):
        return (tf.cast(labels, tf.float32) - (outputs[:, 0] if self._squeezes else outputs)) ** 2


@pytest.mark.parametrize("feed", ["source", "dataset"])
def test_a_loss_that_broadcasts_over_the_batch_is_refused(launch, feed):
    task = ("Experiment.task = @Regression()", f"Regression.feed = {feed!r}")
    assert "[batch, batch]" in launch(*toy.BARE, *task, "Regression.squeezes = False", expect=2).err
    assert not Path("run").exists()
    launch(*toy.BARE, *task, "Regression.squeezes = True")


def faulty(fault):
    return ["Experiment.task = @Faulty()", f"Faulty.fault = {fault!r}"]


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Toy.train_size = 0"], "'train' data set is empty"),
        (["Toy.train_size = 0", "Toy.feed = 'dataset'"], "'train' data set is empty"),
        (["Toy.eval_size = 0", "Toy.feed = 'dataset'"], "'validation' data set is empty"),
        (["Toy.eval_splits = ['train']"], "already uses the name"),
        (["Toy.eval_splits = []", "EarlyStoppingHook.patience = 2"], "needs an evaluation split"),
        (["Experiment.task = @Unfinished()"], "build_losses(self, labels, outputs)"),
        (["Experiment.task = @DictOutputs()"], "outputs are a dict of 'class'"),
        (["Experiment.task = @DictOutputs()", "Toy.library = 'tf_keras'"], "a dict of 'class'"),
        (["Experiment.task = @MapsWithoutSeed()"], "must take (features, labels, seed)"),
        (faulty("endless"), "never ends"),
        (faulty("arrays"), "from_arrays(x, y)"),
        (faulty("no labels"), "(features, labels)"),
        (faulty("unbatched"), ".batch(context.batch_size)"),
        (faulty("scalar"), "a loss for each example"),
    ],
)
def test_a_bad_task(launch, bindings, words):
    assert words in launch(*toy.BARE, *bindings, expect=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [("bug", KeyError, "build_losses"), ("broken evaluation", tf.errors.OpError, "in my map")],
)
def test_the_users_own_errors_keep_their_traceback_and_come_first(launch, fault, error, words):
    with pytest.raises(error, match=words):
        launch(*toy.BARE, *faulty(fault))
    assert not Path("run").exists()


def test_a_failed_import_inside_the_users_module_keeps_its_traceback(launch):
    Path("mine.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        launch("import mine")


def test_unused_bindings_get_a_warning(launch):
    warnings = launch(*toy.BARE, "Diary.every_steps = 1", "DATADIR = 'x'", "odd/Toy.width = 3").err
    for name in ("Diary.every_steps", "DATADIR", "odd/Toy.width"):
        assert f"nothing has used {name}" in warnings
    assert warnings.count("warning") == 3


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_files_as_people_write_them(launch, monkeypatch, tmp_path, encode):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = Path("données [1]")
    folder.mkdir()
    (folder / "mine.py").write_text(
        "import gin\ngin.constant('EVERY', 4)".replace("EVERY", f"N{id(encode)}")
    )
    (folder / "part.gin").write_bytes(b"# caf\xe9\nCheckpointHook.max_to_keep = 10_000")
    text = (
        f"# été\n{BASE}include 'part.gin'\ninclude 'parts/adam_cosine.gin'\nimport mine\n"
        f"\t\tExperiment.train_steps\t=\t1e1\n  CheckpointHook.every_steps = %N{id(encode)}"
    )
    (folder / "main.gin").write_bytes(encode(text))
    assert launch(gin_file="~/données [1]/main.gin", model_dir="~/été").err == ""
    assert saved("été") == [4, 8, 10]


@pytest.mark.launches
def test_binding_aliases_keep_their_order():
    steps = [
        f"--{flag}=Experiment.train_steps = {n}"
        for n, flag in enumerate(["gin_params", "gin_bindings", "gin_param"])
    ]
    assert main.run([f"--gin_file={TOY}", *steps]) == 0
    assert saved("runs/toy") == [2]


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--model_dir=run", "--mode=status"], ["--gin_file=x"]]
)
def test_quick_answers_never_import_tensorflow(trained, arguments):
    trained()
    command = [sys.executable, "-X", "importtime", ROOT / "launch.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (2 if arguments == ["--gin_file=x"] else 0)
    assert "controller.cli" in result.stderr and "tensorflow" not in result.stderr
