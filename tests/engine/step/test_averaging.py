"""Moving averages of the weights, and means of checkpoints, against NumPy."""

import gin
import numpy as np
import pytest
import tensorflow as tf

import controller
from tests import toy
from tests.helpers import AS_BY_DEFAULT, assert_close, assert_identical, history, rows, tensors
from tests.trainers import (
    PLAIN,
    UNSCORED,
    toy_logits,
)

EACH_STEP = (
    "Experiment.train_steps = 12",
    "CheckpointHook.every_steps = 1",
    "CheckpointHook.at_steps = [0]",
    "CheckpointHook.max_to_keep = None",
    "EvalHook.every_steps = 4",
)
EMA = "Solver.ema_decay = 0.5"


def weights(run="run", step=None, under="model/"):
    found = tensors(run, step, under)
    return {
        k[k.index("model/") :]: v for k, v in found.items() if "model/" in k and v.dtype.kind == "f"
    }


def reference(run, first, last, decay):
    averages = weights(run, first)
    for count, step in enumerate(range(first + 1, last + 1), 1):
        kept, now = min(decay, (1 + count) / (10 + count)), weights(run, step)
        averages = {
            key: kept * np.float64(old) + (1 - kept) * now[key] for key, old in averages.items()
        }
    return averages


FEATURES, LABELS = toy.examples(23, len("validation"))


def loss(named):
    scores = toy_logits(named, FEATURES)
    return np.mean(np.log(np.exp(scores).sum(1)) - scores[np.arange(23), LABELS])


@pytest.mark.parametrize(
    ("library", "how"),
    [
        ("keras", [AS_BY_DEFAULT]),
        ("tf_keras", ["Toy.feed = 'dataset'", "Experiment.num_virtual_cpus = 2"]),
    ],
)
def test_the_averages_are_numpys_and_training_is_unchanged(launch, library, how):
    same = *EACH_STEP, f"Toy.library = {library!r}", *how
    launch(*same, UNSCORED, model_dir="plain")
    assert launch(*same, EMA, "Solver.log_gradient_norm = True").err == ""
    assert_identical(tensors(), tensors("plain"))
    assert_close(weights(under="ema/"), expected := reference("plain", 0, 12, 0.5))
    assert rows("validation")[-1]["metrics"]["loss"] == pytest.approx(loss(expected), abs=1e-5)


@gin.configurable
class LooksAtTheModel(controller.Hook):
    def on_evaluation(self, state):
        np.save(f"{state.model_dir}/seen", state.model(FEATURES))


AVERAGED = *EACH_STEP, EMA, "Experiment.hooks = [@LooksAtTheModel()]"


def test_every_reader_gets_the_averages(launch, trained):
    trained(*AVERAGED)
    run, averages = controller.Run("run"), reference("run", 0, 12, 0.5)
    assert run.evaluate(12)["validation/loss"] == pytest.approx(loss(averages), abs=1e-5)
    served = tf.saved_model.load(run.export(12))
    for found in (run.load_model(12)(FEATURES), served.serve(FEATURES), np.load("run/seen.npy")):
        np.testing.assert_allclose(found, toy_logits(averages, FEATURES), atol=1e-5)
    one_step = *EACH_STEP, UNSCORED, "Experiment.train_steps = 1"
    warm = launch(*one_step, "WarmStart.checkpoint = 'run/ckpt-12'", model_dir="warm")
    assert_close(weights("warm", 0), averages)
    launch(*EACH_STEP, EMA, mode="train", model_dir="pair")
    assert launch(mode="continuous_eval", model_dir="pair", gin_file=None).err == "" == warm.err
    assert history("validation", "pair")[-1] == history("validation")[-1]


def test_it_can_be_switched_on_and_off_between_launches(launch):
    same = *EACH_STEP, "Toy.stochastic = False"
    launch(*same, "Experiment.train_steps = 5")
    assert "starts here" in launch(*same, EMA, "Experiment.train_steps = 8").out
    launch(*same, EMA)
    assert_close(weights(under="ema/"), reference("run", 5, 12, 0.5))
    launch(*same, "Experiment.train_steps = 13")
    scores = controller.Run("run").evaluate("all")
    for step, under in ((12, "ema/"), (13, "model/")):
        expected = loss(weights(step=step, under=under))
        assert scores[step]["validation/loss"] == pytest.approx(expected, abs=1e-5)


@gin.configurable
class AsksKerasForEma(toy.Toy):
    def build_optimizer(self, model):
        return self.library.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.4)


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_use_ema_maps_onto_it(launch, library):
    task = "Experiment.task = @AsksKerasForEma()", f"Toy.library = {library!r}", *toy.NO_RATE
    launch(*EACH_STEP, *task, *PLAIN)
    assert_close(weights(under="ema/"), reference("run", 0, 12, 0.4))


@pytest.mark.parametrize(("under", "wanted"), [("model/", "best:2"), ("ema/", "latest:3")])
def test_the_mean_of_several_checkpoints(launch, trained, under, wanted):
    trained(*AVERAGED if under == "ema/" else EACH_STEP)
    run = controller.Run("run")
    best = run.history("validation")["loss"].nsmallest(2).index
    chosen = best if wanted == "best:2" else [10, 11, 12]
    each = [weights(step=step, under=under) for step in chosen]
    mean = {key: np.mean([one[key] for one in each], axis=0) for key in each[0]}
    assert run.evaluate(wanted)["validation/loss"] == pytest.approx(loss(mean), abs=1e-5)
    served = tf.saved_model.load(path := run.export(wanted))
    np.testing.assert_allclose(served.serve(FEATURES), toy_logits(mean, FEATURES), atol=1e-5)
    assert path.endswith(f"mean-of-{len(each)}-{min(chosen)}-{max(chosen)}")
    assert "keep_best" in launch(mode="eval", checkpoint="best:9", expect=2).err
    assert "best:3" in launch(mode="eval", checkpoint="best:0", expect=2).err


def test_a_mean_of_the_best_says_when_some_were_pruned(launch):
    launch(
        *toy.scripted([9, 1, 2, 7, 8]),
        "Experiment.train_steps = 4",
        "EvalHook.every_steps = 1",
        "CheckpointHook.max_to_keep = 1",
    )
    result = launch(mode="eval", checkpoint="best:2", gin_file=None)
    assert "1 step (2) that did not stay" in result.err and "mean of ckpt-1, ckpt-4" in result.out
