"""Watching, stopping and restarting do not change the result."""

import json
import shutil
from pathlib import Path

import gin
import keras
import pytest
import tensorflow as tf

import controller
from tests import toy
from tests.helpers import (
    AS_BY_DEFAULT,
    assert_identical,
    contents,
    events,
    flip_a_byte,
    history,
    rows,
    saved,
    steps,
    tensors,
)

EVERY_10 = ("CheckpointHook.every_steps = 10", "CheckpointHook.keep_best = 0")
OFTEN = (*EVERY_10, "SummaryHook.every_steps = 3", "EvalHook.every_steps = 4")


UNDER_XLA = {
    "keras": (AS_BY_DEFAULT, "Toy.library = 'keras'", "Toy.feed = 'source'"),
    "tf_keras": (AS_BY_DEFAULT, "Toy.library = 'tf_keras'", "Toy.feed = 'dataset'"),
}
WATCHED = ("SummaryHook.every_steps = 10", "EvalHook.every_steps = 13")


@pytest.mark.parametrize("task", UNDER_XLA.values(), ids=UNDER_XLA)
def test_30_steps_equal_13_plus_17(launch, trained, task):
    assert trained(*task, *WATCHED, model_dir="straight").err == ""
    launch(*task, *WATCHED, *toy.stop_at(13), expect=143)
    assert (saved(), steps(), steps("validation")) == ([13], [10], [])
    launch(*task, *WATCHED, "Controller.steps_per_loop = 3", "CheckpointHook.every_steps = 4")
    assert_identical(tensors(), tensors("straight"))
    for split in ("train", "validation"):
        assert history(split) == history(split, "straight")


def test_other_cadences_and_no_evaluation_give_the_same_weights(launch, trained):
    trained(*UNDER_XLA["keras"], *WATCHED, model_dir="straight")
    launch(*UNDER_XLA["keras"], "SummaryHook.every_steps = 1", mode="train")
    assert_identical(tensors(), tensors("straight"))


@pytest.mark.parametrize(
    ("library", "seed"), [("keras", "seed_generator/state"), ("tf_keras", "generator/state")]
)
def test_keys_are_attribute_paths(trained, library, seed):
    trained(*UNDER_XLA[library], *WATCHED)
    assert tensors(under="model/").keys() == {
        *(
            f"model/{layer}/{w}"
            for layer in ("blocks/0", "heads/class")
            for w in ("kernel", "bias")
        ),
        *(f"model/blocks/1/{w}" for w in ("beta", "gamma", "moving_mean", "moving_variance")),
        f"model/blocks/2/{seed}",
    }


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_gan_shares_one_count_and_resumes_exactly(launch, library):
    gan = ("Experiment.task = @Gan()", f"Gan.library = {library!r}")
    assert launch(*gan, model_dir="straight").err == ""
    launch(*gan, *toy.stop_at(13), expect=143)
    launch(*gan)
    found = tensors()
    assert_identical(found, tensors("straight"))
    assert found["optimizer/generator/iterations"] == found["optimizer/critic/iterations"] == 30


@gin.configurable
class Noisy(toy.Toy):
    """Draws noise in evaluation too, as a variational autoencoder does."""

    def __init__(self, stateful=False):
        super().__init__()
        self._stateful = stateful
        if stateful:
            draw = tf.function(lambda: tf.random.normal([2]), autograph=False)
            self._traced_beforehand = draw.get_concrete_function()
        self.seeds = keras.random.SeedGenerator(3)

    def build_losses(self, labels, outputs):
        if self._stateful:
            noise = self._traced_beforehand()
        else:
            noise = keras.random.normal([2], seed=self.seeds) + tf.random.normal([2])
        return super().build_losses(labels, outputs + noise)


@pytest.mark.usefixtures("each_way_of_scoring")
def test_evaluation_that_draws_noise_leaves_training_alone(launch, trained):
    launch("Experiment.task = @Noisy()", "EvalHook.every_steps = 4")
    trained("Experiment.task = @Noisy()", mode="train", model_dir="unwatched")
    assert_identical(tensors(), tensors("unwatched"))


def test_what_cannot_resume_exactly_warns_once_and_still_trains(launch):
    bindings = *toy.BARE, "Experiment.task = @Noisy()", "Noisy.stateful = True"
    warnings = launch(*bindings, *toy.stop_at(13), expect=143).err
    assert warnings.count("warning:") == 1
    assert "RandomStandardNormal" in warnings and "To resume exactly" in warnings
    launch(*bindings)
    assert saved() == [13, 30]


class Pooling(toy.Toy):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def build_losses(self, labels, outputs):
        images = tf.reshape(tf.range(25.0), [1, 5, 5, 1])
        pooled, *_ = tf.nn.fractional_max_pool(images, [1, 1.5, 1.5, 1], seed=self.seed)
        return super().build_losses(labels, outputs) * tf.reduce_mean(pooled)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_fractional_pooling_is_recorded_as_inexact_if_it_has_no_seed(seed, eager):
    experiment = controller.Experiment(task=Pooling(seed), train_steps=1, batch_size=8, eager=eager)
    controller.train(experiment, "run")
    records = "".join(path.read_text() for path in Path("run").rglob("*timeline*"))
    assert ("unseeded FractionalMaxPool" in records) == (seed == 0)


def test_hook_state_comes_back_even_from_after_the_checkpoint(launch):
    def run(*bindings, **flags):
        common = ("Diary.every_steps = 4", "EvalHook.every_steps = 10", *EVERY_10)
        launch(*toy.BARE, "SummaryHook.every_steps = 10", *common, *bindings, **flags)
        diary = json.loads(Path(flags.get("model_dir", "run"), "diary.json").read_text())
        return diary["calls"], diary["evaluations"], diary["training_loss"]

    with pytest.raises(ZeroDivisionError):
        run("Experiment.hooks = [@Crash(), @Diary()]", "Crash.at_steps = [13]")
    hooks = "Experiment.hooks = [@Diary()]"
    assert run(hooks) == run(hooks, model_dir="straight") == run(hooks)


def test_curves_do_not_double_back_after_a_crash(launch, trained):
    with pytest.raises(ZeroDivisionError):
        launch(*toy.BARE, *OFTEN, "Experiment.hooks = [@Crash()]", "Crash.at_steps = [19]")
    assert (saved(), steps()[-1]) == ([10], 18)
    for torn in (Path("run/train/metrics.jsonl"), *Path("run/train").glob("events.*")):
        torn.write_bytes(torn.read_bytes()[:-9])
    launch(*toy.BARE, *OFTEN)
    trained(*toy.BARE, *OFTEN, model_dir="straight")
    for split in ("train", "validation"):
        assert history(split) == history(split, "straight")
        assert events("loss", split) == steps(split)
    report = json.loads(launch(mode="status", json=True).out)
    assert (report["launches"], report["steps_redone"]) == (2, 9)


def test_changes_are_shown_kept_and_take_effect(launch, trained):
    trained(*toy.BARE)
    before = Path("run/config.gin").read_text()
    result = launch(
        *toy.BARE,
        "Experiment.train_steps = 40",
        "Solver.base_learning_rate = 0.5",
        "SummaryHook.every_steps = 7",
    )
    assert "Solver.base_learning_rate: 0.01 -> 0.5" in result.out
    assert "SummaryHook.every_steps: None -> 7" in result.out
    assert Path("run/configs/1.gin").read_text() == before
    assert steps() == [30, 35, 40]
    assert rows()[-1]["metrics"]["learning_rate"] == 0.5


@gin.configurable
class Halving(toy.Toy):
    optimizer = None

    def __init__(self, rate=0.5, library="keras"):
        super().__init__(library)
        self._rate = rate

    def build_optimizer(self, model):
        Halving.optimizer = self.library.optimizers.SGD(self._rate)
        return Halving.optimizer


@gin.configurable
class Halve(controller.Hook):
    def __call__(self, state):
        Halving.optimizer.learning_rate = float(Halving.optimizer.learning_rate) / 2


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_rate_that_a_hook_set_comes_back_unless_a_new_one_is_configured(launch, library):
    task = ("Experiment.task = @Halving()", f"Halving.library = {library!r}", *toy.NO_RATE)
    task += ("Toy.stochastic = False", "Toy.eval_splits = ()")
    launch(*task, "Experiment.hooks = [@Halve()]", "Halve.at_steps = [5]")
    launch(*task, "Experiment.train_steps = 31")
    launch(*task, "Experiment.train_steps = 32", "Halving.rate = 0.125")
    assert [row["metrics"]["learning_rate"] for row in rows()] == [0.25, 0.25, 0.125]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("Toy.width = 7", "model/blocks/0/kernel has shape (4, 7), but (4, 6)"),
        ("Toy.stochastic = False", "does not fit"),
        ("Solver.optimizer = 'sgd'", "optimizer/velocities/of/model/blocks/0/bias"),
    ],
)
def test_a_checkpoint_that_no_longer_fits_is_not_damage(launch, trained, change, words):
    trained()
    before = contents()
    assert words in launch(change, "Experiment.train_steps = 40", expect=2).err
    assert contents() == before


def test_relaunching_a_finished_run(launch, trained):
    trained(*toy.BARE)
    before = rows(), rows("validation"), saved()
    assert "already complete" in launch(*toy.BARE).out
    assert (rows(), rows("validation"), saved()) == before


def test_the_default_directory_never_merges_two_experiments(launch):
    def run(*bindings, expect=0):
        return launch(
            *toy.BARE, "Experiment.train_steps = %STEPS", *bindings, model_dir=None, expect=expect
        )

    run("STEPS = 10")
    run("STEPS = 2e1", "CheckpointHook.max_to_keep = None", "EvalHook.every_steps = 5")
    before = contents("runs")
    refusal = run("STEPS = 30", "Experiment.seed = 1", expect=2).err
    assert "Experiment.seed: 0 -> 1" in refusal and "--model_dir" in refusal
    assert contents("runs") == before
    assert saved("runs/toy")[-1] == 20


@pytest.mark.parametrize(  # test_controller.py does each harm to each file.
    ("suffix", "harm"), [("data-00000-of-00001", flip_a_byte), ("json", Path.unlink)]
)
def test_a_damaged_checkpoint_is_set_aside(launch, trained, suffix, harm):
    trained(*toy.BARE, *EVERY_10)
    expected = tensors()
    harm(Path(f"run/ckpt-30.{suffix}"))
    result = launch(*toy.BARE, *EVERY_10)
    assert "Set ckpt-30 aside" in result.err and "ckpt-20" in result.out
    assert any(Path("run/damaged/ckpt-30.1").iterdir())
    assert_identical(tensors(), expected)


@pytest.mark.parametrize("pattern", ["ckpt-*.index", "ckpt-*.json", "c[kh]*"])
def test_with_no_usable_checkpoint_it_never_starts_again(launch, trained, pattern):
    trained(*toy.BARE, *EVERY_10)
    for path in Path("run").glob(pattern):
        path.unlink()
    before = contents()
    assert "none is usable" in launch(*toy.BARE, expect=1).err
    assert contents() == before


@pytest.mark.parametrize("name", ["ckpt-30.json", "run.json"])
def test_a_newer_format_is_refused_by_name(launch, trained, name):
    trained()
    Path("run", name).write_text('{"format": 99}')
    before = contents()
    assert f"{name} has format version 99" in launch(expect=2).err
    assert contents() == before


def test_a_copy_works_on_its_own_files(launch, trained):
    trained(*toy.BARE, *EVERY_10)
    Path("run/checkpoint").write_text(f'model_checkpoint_path: "{Path("run/ckpt-10").absolute()}"')
    before, copy = contents(), "my été (0.1)+/{x} %d"
    shutil.copytree("run", copy)
    Path(copy, "ckpt-10.notes").write_text("mine")
    launch(
        *toy.BARE,
        *EVERY_10,
        "Experiment.train_steps = 40",
        "CheckpointHook.max_to_keep = 1",
        model_dir=copy,
    )
    assert contents() == before
    assert saved(copy) == [40] and tensors(copy)["step"] == 40
    assert Path(copy, "ckpt-10.notes").exists()


@pytest.mark.parametrize("name", ["lr[0.1]", "a*", "why?"])
def test_a_path_that_tensorflow_cannot_read_back_is_refused(launch, name):
    assert "cannot read checkpoints" in launch(model_dir=name, expect=2).err
    assert not any(Path().iterdir())


def test_an_object_store(launch, trained, tmp_path):
    remote = f"ram://{tmp_path.name}/run"
    cadences = (*OFTEN, "CheckpointHook.max_to_keep = 2")
    with pytest.raises(ZeroDivisionError):
        launch(
            *toy.BARE,
            *cadences,
            "Experiment.hooks = [@Crash()]",
            "Crash.at_steps = 19",
            model_dir=remote,
        )
    launch(*toy.BARE, *cadences, model_dir=remote)
    trained(*toy.BARE, *OFTEN)
    assert_identical(tensors(remote), tensors())
    lines = tf.io.gfile.GFile(f"{remote}/train/metrics.jsonl").read().splitlines()
    assert [json.loads(line)["step"] for line in lines] == steps()
    report = json.loads(launch(mode="status", json=True, model_dir=remote).out)
    assert [each["step"] for each in report["checkpoints"]] == [20, 30]
